"""A store that fails, for tests of what survives it."""

import errno
import io
import itertools
import os
import threading
from contextlib import redirect_stderr, redirect_stdout

from vmmoe_jax.cli import main

ALWAYS = range(10**9)


def os_error(code=errno.EIO):
    return OSError(code, os.strerror(code))


def tensorstore_error(code=errno.EIO):
    """As Orbax raises it when `pread` fails under TensorStore: neither error is an `OSError`."""
    error = Exception("Encountered error while reading array index: (slice(0, 8, 1),). See full TensorStore details")
    status = "RESOURCE_EXHAUSTED" if code in (errno.ENOSPC, errno.EMFILE) else "UNKNOWN"
    error.__cause__ = ValueError(f"{status}: Failed to read from file: {os.strerror(code)} [os_error_code='{code}']")
    return error


def inject(patch, owner, name, where, error, calls=ALWAYS, thread=""):
    """Of the calls that have `where` in an argument, those numbered in `calls` raise. Gives a list of those."""
    healthy, numbers, failed = getattr(owner, name), itertools.count(), []

    def call(*args, **kwargs):
        here = thread in threading.current_thread().name
        if here and any(where in str(argument) for argument in args) and next(numbers) in calls:
            failed.append(args)
            raise error
        return healthy(*args, **kwargs)

    patch.setattr(owner, name, call)
    return failed


def ending(*words):
    """A command's exit status and last message."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
        status = main([*map(str, words)])
    return status, messages.getvalue().rstrip().rpartition("\n")[2]
