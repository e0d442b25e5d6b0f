"""A store's transient failures are retried, end with status 75, and never pass for damage or absence."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from data_prep import files
from data_prep.checksums import checksum, require_intact
from data_prep.errors import Transient, UserError
from data_prep.retries import ATTEMPTS, exit_status, retried
from tests.faults import inject, os_error, tensorstore_error


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("data_prep.retries.FIRST_WAIT", 0)


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status"),
    [
        *((os_error(code), 75) for code in (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ECONNABORTED)),
        (tensorstore_error(errno.ESTALE), 75),
        (RuntimeError("pread() failed: Input/output error; reading vectors"), 75),
        (TimeoutError("Timed out while waiting for async_write_complete barrier."), 75),
        (caused(ValueError("Timed out waiting for array_metadatas base directory"), TimeoutError()), 75),
        (RuntimeError("DEADLINE_EXCEEDED: Barrier timed out"), 75),
        (caused(UserError("a.txt cannot be read"), os_error()), 75),
        (os_error(errno.ENOSPC), 2),
        (tensorstore_error(errno.ENOSPC), 2),
        (FileNotFoundError(errno.ENOENT, "No such file", "Input/output error.txt"), 2),
        (UserError("the loss is not finite"), 2),
        (KeyError("a bug"), 1),
    ],
    ids=str,
)
def test_only_what_a_restart_may_cure_has_status_75(error, status):
    assert exit_status(error) == status


@pytest.mark.parametrize(("code", "attempts"), [(errno.EIO, ATTEMPTS), (errno.ENOSPC, 1)])
def test_nested_retries_do_not_multiply_and_a_full_disk_has_none(monkeypatch, tmp_path, code, attempts):
    failed = inject(monkeypatch, os, "fsync", "", os_error(code))
    with pytest.raises((Transient, OSError), match=os.strerror(code)):
        retried(files.write_atomically)(tmp_path / "file", b"")
    assert len(failed) == attempts


def locked(path):
    with files.sole_writer(path.parent):
        return True


@pytest.mark.parametrize(
    ("owner", "call", "work"),
    [
        (Path, "open", lambda path, _: files.read_record(path, version=1) == {"a": 1}),
        (Path, "replace", lambda path, _: files.write_atomically(path, b"new") or path.read_bytes() == b"new"),
        (Path, "open", require_intact),
        (Path, "stat", require_intact),
        (Path, "iterdir", lambda path, _: files.entries(path.parent) == [path]),
        (fcntl, "flock", lambda path, _: locked(path)),
    ],
    ids=["read", "write", "checksum", "stat", "listing", "lock"],
)
def test_a_short_failure_is_ridden_out_and_a_long_one_is_transient(monkeypatch, tmp_path, owner, call, work):
    files.write_record(path := tmp_path / "record", {"a": 1}, version=1)
    expected = checksum(path)
    with monkeypatch.context() as patch, pytest.raises(Transient, match="Stale file handle"):
        inject(patch, owner, call, "", os_error(errno.ESTALE))
        work(path, expected)
    failed = inject(monkeypatch, owner, call, "", os_error(), range(2))
    assert work(path, expected) and len(failed) == 2


def test_a_held_lock_is_a_mistake_though_filelock_calls_it_a_timeout(tmp_path):
    with files.sole_writer(tmp_path), pytest.raises(UserError, match="another process") as refusal:
        locked(tmp_path / "file")
    assert exit_status(refusal.value) == 2


def test_an_append_that_failed_half_way_leaves_no_broken_line(monkeypatch, tmp_path):
    (path := tmp_path / "log").write_bytes(b"first\n")
    healthy = Path.open

    def torn(self, mode):
        monkeypatch.setattr(Path, "open", healthy)
        file = healthy(self, mode)

        def write(content):
            file.raw.write(content[:3])
            raise os_error()

        file.write = write
        return file

    monkeypatch.setattr(Path, "open", torn)
    files.append(path, b"second\n")
    assert path.read_bytes() == b"first\nsecond\n"
