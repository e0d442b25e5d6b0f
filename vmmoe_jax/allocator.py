"""glibc's malloc, set for a CPU step. Each takes one large block, which would else be mapped and zeroed every time."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def use_one_arena() -> None:
    """Only the main arena can keep a large block. Call it before any thread starts: opening a data set starts many."""
    _call("mallopt", _M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    use_one_arena()
    _call("mallopt", _M_MMAP_MAX, 0)
    _call("mallopt", _M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Hands back what has been kept, as between the stages of an evaluation."""
    _call("malloc_trim", 0)


def _call(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)
