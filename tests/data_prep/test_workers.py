import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import filelock
import pytest

from data_prep import chunks, workers
from data_prep.document import Document
from data_prep.errors import UserError
from data_prep.prepare import prepare
from tests.data_prep.devices import OnGpus
from tests.synthetic import HashEncoder, ListSource, document


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST", 800)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # a worker's spare threads cost more than its work


def source(name="a", count=40):
    return ListSource(
        name, [document([f"Line {line} of {name} {n}." for line in range(5)]) for n in range(count)], name
    )


def files(out):
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}


def children():
    """Of this thread, which is the one that starts the workers."""
    return set(Path("/proc/thread-self/children").read_text().split())


def test_a_worker_for_each_gpu_writes_the_bytes_that_one_process_does(tmp_path):
    @dataclass(frozen=True)
    class Local(Document):
        """No other process can import this."""

    a, b, before = source(), source("b"), children()
    a.items += [a.items[0], document(["Alone."])]
    b.items = [Local(item.passages, "here") for item in b.items]
    prepare([a, b], tmp_path / "one", HashEncoder(), max_concepts=390)
    prepare([a, b], tmp_path / "two", OnGpus(tmp_path, meet=2), max_concepts=390, workers=2)
    assert files(tmp_path / "two") == files(tmp_path / "one")
    assert {note.name for note in tmp_path.glob("gpu-*")} == {"gpu-5", "gpu-7"}
    assert children() <= before


def test_a_small_input_starts_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE", 1000)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert prepare([source()], tmp_path / "data", OnGpus(tmp_path))["concepts"] == 200


def test_by_default_a_gpu_that_does_not_start_is_left_out(tmp_path, monkeypatch, caplog):
    class Slow(ListSource):
        def documents(self):
            for number, item in enumerate(self.items):
                if number == 20:
                    for worker in started:
                        worker.connection.poll(60)
                yield item

    started, real = [], workers.Worker
    monkeypatch.setattr(workers, "Worker", lambda *given: started.append(real(*given)) or started[-1])
    monkeypatch.setattr(workers, "PATIENCE", 0)
    monkeypatch.setattr(logging.getLogger("data_prep"), "propagate", True)
    assert prepare([Slow("a", source().items)], tmp_path / "data", OnGpus(tmp_path, busy="5"))["concepts"] == 200
    assert "without worker 0 (GPU 5)" in caplog.text and "RuntimeError: the device is busy" in caplog.text
    assert (tmp_path / "gpu-7").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), r"worker \d \(GPU [57]\) failed \(signal 9"),
        (partial(HashEncoder(max_tokens=1).encode, ["Too long."]), "^a text is over the budget"),
    ],
)
def test_a_workers_failure_is_reported_with_its_cause(tmp_path, fault, message):
    before = children()
    with pytest.raises(UserError, match=message):
        prepare([source()], tmp_path / "data", OnGpus(tmp_path, fault=fault), workers=2)
    assert children() <= before


SCRIPT = """
import signal, sys, time
from functools import partial
from pathlib import Path
from data_prep import chunks
from data_prep.prepare import prepare
from tests.data_prep.devices import OnGpus
from tests.synthetic import ListSource, document

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
chunks.SMALLEST, folder = 800, Path(sys.argv[1])
items = [document([f"Line {line} of a {n}." for line in range(5)]) for n in range(40)]
encoder = OnGpus(folder, fault=partial(time.sleep, 600), after=1)
prepare([ListSource("a", items, "a")], folder / "data", encoder, workers=2)
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_script_without_a_main_guard_leaves_no_worker_and_loses_no_shard(tmp_path, stop):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, tmp_path / "script.py", tmp_path], env=environment) as script:
        while len(list(tmp_path.glob("fault-*"))) < 2 and script.poll() is None:
            time.sleep(0.02)
        script.send_signal(stop)
    assert script.returncode == -stop
    for lock in tmp_path.glob("data/shards/*/.lock"):  # a worker holds its shard's for as long as it lives
        with filelock.FileLock(lock, timeout=60):
            pass
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/shards/*/shard.json")}
    assert prepare([source()], tmp_path / "data", HashEncoder())["concepts"] == 200
    assert len(done) == 2 and done == {path: path.stat().st_mtime_ns for path in done}


@pytest.mark.parametrize(("count", "message"), [(0, "from 1 to"), (2, "sentence-transformers encoder")])
def test_workers_that_cannot_be_had_are_refused(tmp_path, count, message):
    with pytest.raises(UserError, match=message):
        prepare([source()], tmp_path, HashEncoder(), workers=count)
