"""Gives back the memory of a checkpoint's tensors one by one. A mapped file otherwise stays resident until its last."""

import ctypes
import mmap
from pathlib import Path

MAPS = Path("/proc/self/maps")


class MappedFiles:
    """Where this process has files mapped, on Linux."""

    def __init__(self) -> None:
        lines = [line.split() for line in MAPS.read_bytes().splitlines()] if MAPS.exists() else []
        self._spans = [[int(end, 16) for end in line[0].split(b"-")] for line in lines if line[4] != b"0"]  # inode

    def release(self, address: int, size: int) -> None:
        """Drops the whole pages in this range if they are a file's, from which they would be read again."""
        start, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
        if any(first <= start < end <= last for first, last in self._spans):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
