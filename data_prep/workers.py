"""Hands chunks to worker processes, one for each GPU, so that the text is read once however many there are.

A worker is a fresh interpreter that gets plain documents over a private socket. Unlike one of `multiprocessing`, it
does not import the user's script, and so needs neither a `__main__` guard nor the sources' code.
"""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, cast

from data_prep.chunks import Chunk
from data_prep.concepts import split_document
from data_prep.embedding import Embedder
from data_prep.errors import UserError
from data_prep.progress import Progress
from data_prep.shards import Shard
from data_prep.space import Reloadable

PATIENCE = 5  # seconds of embedding, after which an input is worth the workers' start-up
MOST_WORKERS = 64  # each holds a copy of the encoder
VISIBLE = "CUDA_VISIBLE_DEVICES"

log = logging.getLogger(__name__)


class Workers:
    """By default this process embeds until a worker is ready, so that it never waits for one to start."""

    def __init__(self, embedder: Embedder, count: int | None) -> None:
        """A `count` is started at the first shard, and takes the GPUs in turn."""
        self._embedder, self._is_asked_for = embedder, count is not None
        encoder = embedder.encoder
        self._encoder = encoder if isinstance(encoder, Reloadable) and embedder.split is split_document else None
        if self._encoder is None and (count or 1) > 1:
            raise UserError("several workers need a sentence-transformers encoder, and the built-in splitting")
        gpus = self._encoder.gpus if self._encoder else 0
        names = os.environ[VISIBLE].split(",") if os.environ.get(VISIBLE) else list(map(str, range(gpus)))
        self._devices = [names[number % gpus].strip() if gpus else "" for number in range(count or gpus)]
        self._workers: list[Worker] = []
        self._shards: dict[Path, Future[Shard]] = {}
        self._seconds = 0.0

    def submit(self, folder: Path, chunk: Chunk) -> Future[Shard]:
        """Returns when the chunk is taken. Its shard is there after `join`."""
        if folder in self._shards:  # two sources that are given as held out can have the same text
            return self._shards[folder]
        self._shards[folder] = shard = Future[Shard]()
        if not chunk.is_embedded and (worker := self._free_worker()):
            worker.begin(folder, chunk.plain(), shard)
        else:
            began = time.monotonic()
            shard.set_result(self._embedder.write(folder, chunk))
            self._seconds += time.monotonic() - began
        return shard

    def join(self) -> None:
        while any(worker.shard for worker in self._workers):
            self._listen(timeout=None)

    def close(self) -> None:
        """Each batch and shard is kept as soon as it is done, so a worker has nothing to save."""
        for worker in self._workers:
            worker.kill()

    def _free_worker(self) -> "Worker | None":
        if not self._workers and len(self._devices) > 1 and (self._is_asked_for or self._seconds >= PATIENCE):
            self._start()
        self._listen(timeout=0)
        while self._workers and (self._is_asked_for or any(worker.is_ready for worker in self._workers)):
            if free := next((worker for worker in self._workers if worker.is_ready and not worker.shard), None):
                return free
            self._listen(timeout=None)
        return None

    def _start(self) -> None:
        log.info("Starting %d workers, which share what is left", len(self._devices))
        embedder, load = self._embedder, cast(Reloadable, self._encoder).reload
        for number, device in enumerate(self._devices):
            self._workers.append(worker := Worker(number, device))
            worker.send(load, embedder.encoder.space, embedder.min_concepts, embedder.work)

    def _listen(self, timeout: float | None) -> None:
        """Waits that long for news, and takes all that there is."""
        by_connection: dict[Any, Worker] = {worker.connection: worker for worker in self._workers}
        while by_connection and (talking := wait(list(by_connection), timeout)):
            for connection in talking:
                worker = by_connection[connection]
                try:
                    worker.receive(self._embedder.progress)
                except (UserError, OSError) as error:
                    if worker.is_ready or self._is_asked_for:
                        raise
                    log.warning("Going on without %s, which did not start: %s", worker.name, error)
                    self._workers.remove(by_connection.pop(connection))
                    self._devices.remove(worker.gpu)
                    worker.kill()
            timeout = 0


class Worker:
    """This end of one worker process. `serve` is the other."""

    def __init__(self, number: int, gpu: str) -> None:
        self.gpu, self.name = gpu, f"worker {number}" + (f" (GPU {gpu})" if gpu else "")
        self.is_ready = False
        self.shard: Future[Shard] | None = None  # the one in hand
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {VISIBLE: gpu, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a library prints
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process alone
            )

    def begin(self, folder: Path, chunk: Chunk, shard: Future[Shard]) -> None:
        self.shard = shard
        self.send(folder, chunk)

    def send(self, *message: object) -> None:
        with suppress(ConnectionError):  # `receive` will find out why
            self.connection.send(message)

    def receive(self, progress: Progress) -> None:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            message = (
                "failed",
                f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}",
            )
        match message:
            case "ready":
                self.is_ready = True
            case "progress", method, *arguments:
                getattr(progress, method)(*arguments)
            case "done", shard:
                cast(Future[Shard], self.shard).set_result(shard)
                self.shard = None
            case "refused", error:
                raise error
            case "failed", cause:
                raise UserError(f"{self.name} failed ({cause})")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


class _Relay:
    """Stands in for `Progress`, and passes its calls on."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: self._connection.send(("progress", method, *arguments))


def serve(connection: Connection) -> None:
    """Embeds what arrives. A thread keeps reading, so that the process ends with its parent, however that ends."""
    inbox = queue.SimpleQueue[bytes]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(connection.recv_bytes())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        load, space, min_concepts, work = pickle.loads(inbox.get())
        encoder = load()
        space.require_same(encoder.space, ours="the encoder", theirs="a worker's copy of it")
        embedder = Embedder(encoder, split_document, min_concepts, work, cast(Progress, _Relay(connection)))
        connection.send("ready")
        while True:
            connection.send(("done", embedder.write(*pickle.loads(inbox.get()))))
    except BrokenPipeError:  # the parent is gone
        pass
    except (UserError, OSError) as error:
        connection.send(("refused", error))
    except Exception as error:
        traceback.print_exc()
        connection.send(("failed", f"{type(error).__name__}: {' '.join(str(error).split()):.300}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
