"""Real processes, on loopback."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.faults import ending
from tests.networks import LEAN, assert_trees_close
from tests.runs import contents, final_weights, flip_a_weight, results
from vmmoe_jax.training.logs import Log
from vmmoe_jax.training.run import saved_steps

SETTINGS = ["train.steps=72", "train.checkpoint_every=4", "train.log_every=4"]
# With every expert chosen, another mesh's rounding cannot flip a choice and send the runs apart.
SMOOTH = "model.top_k=4", *LEAN


@pytest.fixture
def start(walks):
    """Starts a job of one or more processes. Any that outlive the test are killed."""
    with ExitStack() as stack:

        def job(out, count, *settings, **options):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
            processes = []
            for index in range(count):
                words = ["train", "tiny", "--data", walks.path, "--out", out, *SETTINGS, *settings]
                if count > 1:
                    words += ["--coordinator", coordinator, "--processes", count, "--process-id", index]
                    words += ["--peer-timeout", 10]
                    options["env"] = {key: os.environ[key] for key in os.environ if key != "JAX_COMPILATION_CACHE_DIR"}
                command = [sys.executable, "-m", "vmmoe_jax", *map(str, words)]
                processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options))
                stack.enter_context(processes[-1])
                stack.callback(processes[-1].kill)
            return processes

        yield job


def endings(processes):
    messages = [process.communicate(timeout=200)[1] for process in processes]
    return [process.returncode for process in processes], "".join(messages)


def stop_after_a_step(processes, folder):
    """SIGTERM to the last process alone must make all of them save at one step and leave."""
    before = saved_steps(folder / "checkpoints")[-1]
    assert any(line.startswith("step ") for line in processes[0].stderr)
    processes[-1].send_signal(signal.SIGTERM)
    statuses, messages = endings(processes)
    step = saved_steps(folder / "checkpoints")[-1]
    assert statuses == [143] * len(processes) and before < step < 72, messages
    assert messages.count(f"saved at step {step}:") == len(processes) and "Traceback" not in messages


def sigterm_after(function):
    return lambda *args: function(*args) or signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_a_run_survives_a_kill_during_a_save_a_flipped_bit_and_two_changes_of_topology(vmmoe, walks, start, tmp_path):
    run, alone = tmp_path / "run", ["train", "tiny", "--data", walks.path, *SETTINGS, *SMOOTH, "--out"]
    leader, peer = start(run, 2, *SMOOTH, "mesh.expert=2")
    assert any(line.startswith("step ") for line in leader.stderr)
    while not (saved_steps(run / "checkpoints") and list(run.glob("checkpoints/*tmp*"))):
        assert leader.poll() is None, leader.stderr.read()
        time.sleep(0.005)
    peer.kill()
    assert endings([leader])[0] != [0]  # an error, and no hang
    assert list(run.with_suffix(".compiled").glob("*-cache"))  # where every host can read it

    with mock.patch.object(Log, "write", sigterm_after(Log.write)):
        status, message = ending(*alone, run)
    assert status == 143 and f"saved at step {saved_steps(run / 'checkpoints')[-1]}:" in message, message
    stop_after_a_step(start(run, 2, *SMOOTH, "mesh.fsdp=2"), run)
    flip_a_weight(run / "checkpoints" / str(saved_steps(run / "checkpoints")[-1]))
    statuses, messages = endings(start(run, 2, *SMOOTH, "mesh.fsdp=2", "train.checkpoint_every=100"))
    assert statuses == [0, 0] and "is damaged" in messages, messages
    assert "This is process 0 of 2" in messages and "This is process 1 of 2" in messages

    vmmoe(*alone, tmp_path / "unbroken", "train.checkpoint_every=100")
    assert_trees_close(final_weights(run), final_weights(tmp_path / "unbroken"), tolerance=2e-3)
    logs = [results(folder) for folder in (run, tmp_path / "unbroken")]
    assert [line["step"] for line in logs[0]] == [line["step"] for line in logs[1]]
    assert logs[0][-1]["loss"] == pytest.approx(logs[1][-1]["loss"], rel=1e-3)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_with_its_checkpoints_whole(start, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    before = contents(run / "checkpoints")
    (process,) = start(run, 1)
    assert any(line.startswith("Training") for line in process.stderr)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (12_000, 12_000))  # room for the log, not for weights
    statuses, messages = endings([process])
    assert statuses == [2] and "could not be saved" in messages and "Traceback" not in messages, messages
    assert saved_steps(run / "checkpoints") == [20, 40] and before.items() <= contents(run / "checkpoints").items()
