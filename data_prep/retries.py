"""Telling a store's passing failures from damage, and trying again. A mounted bucket fails now and then."""

import errno
import functools
import logging
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tenacity

from data_prep.errors import Transient

log = logging.getLogger(__name__)

Arguments, Result = ParamSpec("Arguments"), TypeVar("Result")

ATTEMPTS, FIRST_WAIT = 6, 0.5  # seconds, doubled after each attempt
_CODES = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)


def is_transient(error: BaseException | None) -> bool:
    """ArrayRecord and TensorStore have no `errno`, and quote its meaning."""
    if error is None:
        return False
    if isinstance(error, Transient | TimeoutError):
        return True
    if isinstance(error, OSError) and error.errno:
        return error.errno in _CODES
    return any(os.strerror(code) in str(error) for code in _CODES) or is_transient(error.__cause__)


def retried(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For work that may be repeated. A failure that outlasts the attempts is raised as `Transient`."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: is_transient(error) and not isinstance(error, Transient)),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_WAIT),
            before_sleep=tenacity.before_sleep_log(log, logging.WARNING),
        )
        try:
            return retrying(function, *args, **kwargs)
        except tenacity.RetryError as spent:
            cause = spent.last_attempt.exception()
            raise Transient(f"the storage keeps failing ({cause}): the same command carries on") from cause

    return call
