"""The processes of one job: joining, agreeing and leaving. A single process is a job like any other."""

import atexit
import functools
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from data_prep.checksums import hash64
from data_prep.errors import Transient, UserError
from data_prep.retries import exit_status, is_transient

log = logging.getLogger(__name__)


class Stopped(UserError):
    """The job was told to end, and has saved. The status is the one that a scheduler expects after SIGTERM."""

    status = 128 + signal.SIGTERM


@contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None, *, timeout: int) -> Iterator[None]:
    """Starts `jax.distributed`. With no coordinator JAX asks the cluster, which may mean a cloud's metadata server."""
    jax.config.update("jax_enable_preemption_service", False)  # `stop_requests` does that job, on any cluster
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if str(coordinator).startswith(("127.", "localhost:")) else None,
            heartbeat_timeout_seconds=timeout,
        )
    except ValueError as error:
        raise UserError(f"JAX found no cluster ({error}): give --coordinator, --processes and --process-id") from error
    log.info("This is process %d of %d", jax.process_index(), jax.process_count())  # the launchers' `logs` look for it
    if not is_leader():
        logging.getLogger("vmmoe_jax").setLevel(logging.WARNING)
    stdout = os.dup(1)
    os.dup2(2, 1)  # Gloo greets its peers on stdout, which is for the result
    try:
        yield
    except Stopped:
        raise
    except BaseException as error:
        # JAX's own exit waits for every peer, and they may be waiting for this process inside a step.
        atexit.register(_leave_abruptly, exit_status(error))
        raise
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _leave_abruptly(status: int) -> None:
    time.sleep(2)  # peers that met the same error get to say so before they lose their coordinator
    os._exit(status)


def is_leader() -> bool:
    """The one process that holds the run's lock, and writes its record and metrics."""
    return jax.process_index() == 0


def poll(flags: Sequence[bool]) -> Callable[[], list[bool]]:
    """Starts finding out which flags any process raised. Calling the result waits for the answer."""
    if jax.process_count() == 1:
        return lambda: list(flags)
    one_each, any_raised = _ballot()
    votes = jax.make_array_from_process_local_data(
        one_each, np.tile(np.array(flags, np.int32), (jax.local_device_count(), 1))
    )
    answer = any_raised(votes)
    return lambda: np.asarray(answer).astype(bool).tolist()


def anywhere(flag: bool) -> bool:
    return poll([flag])()[0]


def barrier() -> None:
    anywhere(False)


def same_everywhere(value: object) -> bool:
    """By its `repr`. The processes differ if some bit of its hash is set in one and clear in another."""
    code = hash64(repr(value).encode())
    return sum(poll([code >> place & 1 == bit for place in range(64) for bit in (0, 1)])()) == 64


def together[Result](work: Callable[[], Result]) -> Result:
    """Runs `work`, which holds no collective. If it fails in any process it fails in all, with one status."""
    try:
        result = work()
    except (UserError, OSError) as error:
        _, lasting = poll([True, not is_transient(error)])()
        if not (lasting and is_transient(error)):
            raise
    else:
        failed, lasting = poll([False, False])()
        if not failed:
            return result
    raise (UserError if lasting else Transient)("another process could not use the storage: see its log")


@functools.cache
def _ballot() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    return NamedSharding(mesh, P("devices")), jax.jit(
        lambda votes: votes.max(0), out_shardings=NamedSharding(mesh, P())
    )


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns SIGTERM into an event, so that the run can finish its step and save."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # the only one that may handle signals
        yield requested
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: requested.set())
    try:
        yield requested
    finally:
        signal.signal(signal.SIGTERM, previous)
