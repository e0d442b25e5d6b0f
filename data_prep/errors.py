"""The exception that means "the user can fix this"."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """Bad input or a missing prerequisite. The command line prints the message alone and exits with `status`."""

    status = 2


class Transient(OSError):
    """Nothing is wrong with the command or the files, and a restart may succeed. The status is `EX_TEMPFAIL`."""

    status = 75


class Incomplete(UserError):
    """A late stage failed. `result` has the figures of the earlier ones, and the message as its `error`."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result["error"])
        self.result = result


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import of an optional dependency into one line that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"this needs the '{extra}' extra ({error.name} is missing): pip install '.[{extra}]' in the VMMoE checkout"
        ) from error
