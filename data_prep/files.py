"""The habits that data sets, runs and bundles share: versioned JSON, atomic writes, one writer at a time."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from data_prep.errors import UserError
from data_prep.retries import retried

LOCK = ".lock"
PARTIAL = ".partial"


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vmmoe")


def local_path(given: str | os.PathLike[str]) -> Path:
    """`gs://bucket/run` would become a local folder named `gs:`, which is lost with the machine."""
    if not isinstance(given, str | os.PathLike):
        raise UserError(f"a path is a string or a Path, not {given!r:.60}")
    if re.match(r"[a-z][a-z0-9]+:/", str(path := Path(given))):
        url = str(path).replace(":/", "://", 1)
        raise UserError(f"{url} is not a path on this machine: mount the bucket, as the scripts in launch/ do")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


@retried
def exists(path: Path, kind: Callable[[int], object] = bool) -> bool:
    """`Path.exists`, `is_file` and `glob` take some failures for absence, and more of them in newer Pythons."""
    try:
        return bool(kind(path.stat().st_mode))
    except (FileNotFoundError, NotADirectoryError):
        return False


@retried
def entries(folder: Path) -> list[Path]:
    """Empty if the folder is absent, and never because it could not be listed."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


@retried
def read_bytes(path: Path) -> bytes:
    return path.read_bytes()


def append(path: Path, content: bytes) -> None:
    """Closes the file, since a mounted bucket uploads only then. A retry first cuts off what the failure left."""
    end = None

    @retried
    def attempt() -> None:
        nonlocal end
        with path.open("ab") as file:
            end = file.tell() if end is None else file.truncate(end)
            file.write(content)

    attempt()


@retried
def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a restart after a kill, sees the old file or the whole new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_record(path: Path, record: dict[str, Any], *, version: int) -> None:
    write_atomically(path, (json.dumps({"format": version, **record}, indent=2) + "\n").encode())


def read_record(path: Path, *, version: int, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """What `write_record` wrote, provided that this release knows its format and it has `keys`."""
    return read_versioned(path, version=version, keys=keys)[0]


def read_versioned(path: Path, *, version: int, keys: tuple[str, ...] = ()) -> tuple[dict[str, Any], int]:
    """The same, and the format that it was stored in."""
    try:
        record = json.loads(read_bytes(path))
        stored = record.pop("format")
        if stored > version:
            raise UserError(f"{path} has format {stored}, and this release reads up to {version}: upgrade VMMoE")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or was not written by VMMoE ({error})") from error
    if missing := [key for key in keys if key not in record]:
        raise UserError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return record, stored


def require_vacant(folder: Path, *, what: str) -> None:
    """Refuses to start `what` in a place that holds anything but a killed start's leftovers."""
    if exists(folder) and (
        not exists(folder, stat.S_ISDIR)
        or any(entry.name != LOCK and entry.suffix != PARTIAL for entry in entries(folder))
    ):
        raise UserError(f"{folder} already exists and is not {what}: choose a new or empty folder")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds an operating-system lock on the folder, which a killed process gives up by itself."""
    with _lock(folder):
        yield


@retried
def _lock(folder: Path) -> filelock.AcquireReturnProxy:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:  # a `TimeoutError`, which as the cause would make this transient
        raise UserError(f"another process is writing to {folder}") from None
