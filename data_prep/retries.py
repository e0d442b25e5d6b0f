"""Telling a store's transient failures from damage, and trying again. A mounted bucket fails now and then."""

import errno
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator

import tenacity

from data_prep.errors import Transient, UserError

log = logging.getLogger(__name__)


ATTEMPTS, FIRST_WAIT = 6, 0.5  # seconds, doubled after each attempt
# A FUSE daemon that dies gives ECONNABORTED to the calls under way, and ENOTCONN to later ones.
_CODES = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ECONNABORTED, errno.ETIMEDOUT)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def error_code(error: BaseException | None) -> int | None:
    """The `errno` behind an error. TensorStore, ArrayRecord and JAX's barriers give it only in their text."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno:
            return cause.errno
        if isinstance(cause, TimeoutError):
            return errno.ETIMEDOUT
    text = "\n".join(map(str, _causes(error)))
    if quoted := re.search(r"os_error_code='(\d+)'", text):
        return int(quoted[1])
    if "DEADLINE_EXCEEDED" in text:
        return errno.ETIMEDOUT
    return next((code for code in _CODES if os.strerror(code) in text), None)


def _given_up(error: BaseException | None) -> bool:
    return any(isinstance(cause, Transient) for cause in _causes(error))


def is_transient(error: BaseException | None) -> bool:
    return _given_up(error) or error_code(error) in _CODES


def exit_status(error: BaseException) -> int:
    """75 if a restart may help, 2 if the user must act, and 1 for a bug."""
    if is_transient(error):
        return Transient.status
    if isinstance(error, UserError):
        return error.status
    return UserError.status if isinstance(error, OSError) or error_code(error) in (errno.ENOSPC, errno.EDQUOT) else 1


def first_line(error: BaseException | None) -> str:
    """Of the deepest cause, without the listings that TensorStore appends."""
    *_, root = _causes(error)
    return re.split(r"\n| \[(?:source locations|tensorstore_spec|os_error_code)", str(root))[0][:600] or repr(root)


def retried[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For work that may be repeated. A failure that outlasts the attempts is raised as `Transient`."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: is_transient(error) and not _given_up(error)),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_WAIT),
            before_sleep=_warn,
        )
        try:
            return retrying(function, *args, **kwargs)
        except tenacity.RetryError as spent:
            cause = spent.last_attempt.exception()
            raise Transient(f"the storage keeps failing ({first_line(cause)}): run the same command again") from cause

    return call


def _warn(state: tenacity.RetryCallState) -> None:
    assert state.outcome
    cause = first_line(state.outcome.exception())
    log.warning("the storage failed (%s): trying again in %g s", cause, state.upcoming_sleep)
