"""A run on a store that fails: nothing healthy is set aside or passed over, and the status restarts it."""

import atexit
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from data_prep.errors import Transient, UserError
from data_prep.retries import exit_status
from tests.faults import ALWAYS, ending, inject, os_error, tensorstore_error
from vmmoe_jax.training import checkpoints, cluster
from vmmoe_jax.training.checkpoints import Checkpoints
from vmmoe_jax.training.logs import Log
from vmmoe_jax.training.run import Folder, saved_steps
from vmmoe_jax.training.step import TrainState

NEWEST, HANDLER = "checkpoints/2", ocp.StandardCheckpointHandler
ABSENT = FileNotFoundError("Requested directory for restore does not exist")  # Orbax's words for any failed `stat`


def state(step):
    parts = {"step": np.int32(step), "weights": {"w": np.float32([step, 7])}, "longest_window": np.int32(1)}
    return jax.device_put(TrainState(**dict.fromkeys(TrainState._fields) | parts))


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("data_prep.retries.FIRST_WAIT", 0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with Checkpoints(folder := tmp_path_factory.mktemp("saved")) as store:
        store.save(1, state(1))
        store.save(2, state(2))
    return folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def resume(run):
    """The step that the run resumes from, or the status that it ends with."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), state(0))
    try:
        return f"step {Checkpoints(run).restore(shapes, score=None).step}"
    except (UserError, OSError) as error:
        return f"status {exit_status(error)}"


@pytest.mark.parametrize(
    ("faults", "outcome"),
    [
        ([(HANDLER, "restore", NEWEST, tensorstore_error(), range(3))], "step 2"),
        ([(HANDLER, "restore", NEWEST, ABSENT, [0])], "step 2"),
        ([(Path, "open", NEWEST, os_error(), [0])], "step 2"),
        ([(Path, "open", NEWEST, os_error(), ALWAYS)], "status 75"),
        ([(HANDLER, "restore", NEWEST, tensorstore_error(errno.ESTALE), ALWAYS)], "status 75"),
        ([(os, "stat", f"{NEWEST}/rest", os_error(errno.ENOTCONN), ALWAYS)], "status 75"),
        ([(os, name, "checkpoints", os_error(), ALWAYS) for name in ("listdir", "scandir")], "status 75"),
        ([(os, name, "checkpoints", os_error(errno.EACCES), ALWAYS) for name in ("listdir", "scandir")], "status 2"),
        ([(HANDLER, "restore", NEWEST, tensorstore_error(errno.EACCES), ALWAYS)], "status 2"),
    ],
    ids=[
        *("short EIO", "one unexplained failure", "one EIO in the facts", "EIO in the facts", "ESTALE"),
        *("ENOTCONN that Orbax hides", "EIO in the listing", "listing forbidden", "reading forbidden"),
    ],
)
def test_a_failed_read_neither_sets_a_checkpoint_aside_nor_falls_back(run, monkeypatch, faults, outcome):
    with monkeypatch.context() as patch:
        failed = [inject(patch, *fault) for fault in faults]
        assert resume(run) == outcome
    assert any(failed) and saved_steps(run / "checkpoints") == [1, 2]


@pytest.mark.parametrize(
    ("errors", "outcome", "kept"), [([1], "step 2", [1, 2]), ([1, 2], "status 75", [1, 2]), ([1, 1], "step 1", [1])]
)
def test_wrong_numbers_are_damage_only_if_they_are_read_twice(run, monkeypatch, errors, outcome, kept):
    healthy, errors = HANDLER.restore, iter(errors)

    def restore(*args, **kwargs):
        tree, error = healthy(*args, **kwargs), next(errors, 0)
        return jax.tree.map(lambda array: array + error, tree)

    monkeypatch.setattr(HANDLER, "restore", restore)
    assert (resume(run), saved_steps(run / "checkpoints")) == (outcome, kept)


def in_two_processes(monkeypatch, work):
    """Threads stand in for them. A poll that only one makes, or that differs in size, fails."""
    barrier, votes = threading.Barrier(2, timeout=30), {}

    def poll(flags):
        votes[threading.current_thread().name] = flags
        barrier.wait()
        answer = [any(both) for both in zip(*votes.values(), strict=True)]
        barrier.wait()
        return lambda: answer

    def process(name):
        threading.current_thread().name = name
        return work()

    monkeypatch.setattr(cluster, "poll", poll)
    monkeypatch.setattr(cluster, "is_leader", lambda: threading.current_thread().name == "leader")
    monkeypatch.setattr(checkpoints, "_is_shared", lambda target: True, raising=False)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(process, ["leader", "peer"]))


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ((HANDLER, "restore", NEWEST, ABSENT, [0]), "step 2"),
        ((HANDLER, "restore", NEWEST, tensorstore_error()), "status 75"),
        ((HANDLER, "restore", NEWEST, tensorstore_error(errno.EACCES)), "status 2"),
        ((os, "scandir", "checkpoints", os_error(errno.ENOENT)), "status 75"),
        ((os, "stat", f"{NEWEST}/facts", os_error(errno.ENOENT)), "status 75"),
    ],
    ids=["one unexplained failure", "EIO", "forbidden", "a stale listing", "facts that it alone cannot see"],
)
def test_all_processes_decide_alike_when_one_has_a_fault(run, monkeypatch, fault, outcome):
    with monkeypatch.context() as patch:
        inject(patch, *fault, thread="peer")
        assert in_two_processes(patch, lambda: resume(run)) == [outcome] * 2
    assert saved_steps(run / "checkpoints") == [1, 2]


@pytest.mark.parametrize(
    ("error", "status"),
    [(os_error(), 75), (TimeoutError("async_write_complete"), 75), (ABSENT, 75), (os_error(errno.ENOSPC), 2)],
    ids=["EIO", "time-out", "a failure that Orbax hides", "full disk"],
)
def test_a_failed_save_restarts_unless_the_disk_is_full(run, monkeypatch, error, status):
    inject(monkeypatch, os, "rename", "checkpoints/3", error)
    with pytest.raises((UserError, Transient), match="could not be saved") as failure, Checkpoints(run) as store:
        store.save(3, state(3))
    assert failure.value.status == status and saved_steps(run / "checkpoints") == [1, 2]


@pytest.mark.parametrize(("code", "status"), [(errno.ENOSPC, 2), (errno.EIO, 75)])
def test_a_save_that_fails_in_one_process_is_not_hidden_by_the_barrier_after_it(run, monkeypatch, code, status):
    timeout = jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out")
    timeout.__context__ = tensorstore_error(code)
    inject(monkeypatch, ocp.CheckpointManager, "save", "", timeout)
    with pytest.raises((UserError, Transient), match=os.strerror(code)) as failure, Checkpoints(run) as store:
        store.save(3, state(3))
    assert exit_status(failure.value) == status


def test_metrics_outlast_a_short_failure(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    failed = inject(monkeypatch, Path, "open", "metrics.jsonl", os_error(), [0, 2, 4])  # read, rewrite, append
    log = Log(Folder(tmp_path), resumed_at=1, steps=2, unit="rows", shown=[])
    log.write(2, {"rows_per_second": 1})
    log.close()
    assert len(failed) == 3 and [line["step"] for line in Folder(tmp_path).history()] == [1, 2]


@pytest.mark.parametrize(("error", "status"), [(os_error(), 75), (tensorstore_error(), 75), (os_error(errno.EROFS), 2)])
def test_the_command_and_its_abrupt_exit_give_the_same_status(walks, tmp_path, monkeypatch, error, status):
    exits = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(atexit, "register", lambda function, *args: exits.append((function.__name__, *args)))
    inject(monkeypatch, Path, "stat", "run.json", error)
    found, message = ending("train", "tiny", "--data", walks.path, "--out", tmp_path, "--distributed")
    assert found == status and ("_leave_abruptly", status) in exits and message.startswith("vmmoe train: ")
