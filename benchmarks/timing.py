"""What every benchmark shares: contenders take turns, so that a busy machine slows all of them alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vmmoe_jax.cli.text import table

HERE = Path(__file__).parents[1]


class Finished(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


def race(
    contenders: Mapping[str, Callable[[int], object]],
    *,
    rounds: int,
    warm_up: int = 2,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each contender's median seconds. It is given the round's number, and must wait for its own result."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(warm_up + rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender(number)
            seconds[name].append(time.perf_counter() - start)
    return {name: summary(times[warm_up:]) for name, times in seconds.items()}


def show(speeds: Mapping[str, float]) -> None:
    """Concepts a second, and how many times faster the first contender is than each."""
    first = next(iter(speeds.values()))
    rows = [[name, f"{speed:,.0f}", f"{first / speed:.2f}x"] for name, speed in speeds.items()]
    print(table(["", "concepts/s", "first is"], rows), flush=True)


def peak_resident_bytes() -> int:
    """Of this process alone, on Linux. `getrusage` would also count what its parent held when it started."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def checkouts(other: Path | None) -> dict[str, Path]:
    return {"this": HERE} | ({"other": other.resolve()} if other else {})


def run_python(checkout: Path, arguments: Sequence[str | Path], *, cache: Path, until: str | None = None) -> Finished:
    """A new process on a checkout's code, with JAX's compilation `cache`. It is killed once it has logged `until`."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": str(cache)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"  # as the commands have it
    command, start, log = [sys.executable, *map(str, arguments)], time.perf_counter(), ""
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(
            command, cwd=checkout, env=environment, stdout=output, stderr=subprocess.PIPE, text=True
        ) as child,
    ):
        for line in child.stderr or ():
            log += line
            if until and until in line:
                child.kill()
                break
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if until not in log if until else status:
            raise RuntimeError(f"{' '.join(command)} failed in {checkout}:\n{log}")
        output.seek(0)
        return Finished(seconds, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss, output.read())
