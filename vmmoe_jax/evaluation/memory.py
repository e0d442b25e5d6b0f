"""Evaluation keeps freed memory, so that large arrays cost no page faults. Between its stages it hands that back."""

import ctypes
import platform


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
