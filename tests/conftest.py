"""Settings that must precede JAX's import, and the data set and run that many tests read."""

import contextlib
import gc
import io
import json
import os

import numpy as np
import pytest

# Test programs are tiny, so compiling them is most of the cost. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"

import jax

from tests.synthetic import write_dataset
from vmmoe_jax.cli import main
from vmmoe_jax.training.sharding import device_mesh, one_device_mesh

jax.config.update("jax_num_cpu_devices", 8)  # subprocesses have one
gc.set_threshold(100_000, 20, 100)  # tracing makes many objects, and a full collection walks all of JAX and PyTorch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps compiled programs and encoder notes out of the user's cache. Downloaded models stay where they are."""
    user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{user_cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Tests train the same model again and again. Workers share a parent folder, and so compile it once.
        base = tmp_path_factory.getbasetemp()
        compiled = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
        patch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ.get("JAX_COMPILATION_CACHE_DIR", str(compiled)))
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        yield


@pytest.fixture(scope="session", autouse=True)
def one_device_unless_asked():
    """Eight simulated devices on two cores make a run several times as slow. A `mesh.*` size still gets them all."""

    def mesh_for(config):
        whole, sizes = device_mesh(config), (config.mesh.data, config.mesh.fsdp, config.mesh.expert)
        return one_device_mesh() if sizes == (0, 1, 1) else whole

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vmmoe_jax.training.loop.device_mesh", mesh_for)
        yield


@pytest.fixture(scope="session")
def vmmoe():
    """Runs a command in this process. Gives its JSON, or with `fails=True` its one-line error."""

    def run(*words, fails=False):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([*map(str, words), "--json"])
        assert status == (2 if fails else 0), err.getvalue()
        return err.getvalue().splitlines()[-1] if fails else json.loads(out.getvalue())

    return run


@pytest.fixture(scope="session")
def walks(tmp_path_factory):
    """Two domains of random walks, of 2 to 70 concepts each."""
    rng = np.random.default_rng(0)
    documents = {
        domain: [rng.normal(size=(rng.integers(2, 70), 16)).cumsum(0) + 1 for _ in range(60)] for domain in ("a", "b")
    }
    return write_dataset(tmp_path_factory.mktemp("walks") / "data", documents)


@pytest.fixture(scope="session")
def trained_run(vmmoe, walks, tmp_path_factory):
    """For reading only: copy it to change it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    vmmoe("train", "tiny", "--data", walks.path, "--out", folder)
    return folder
