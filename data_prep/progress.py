"""Tells the user how much disk and time embedding will take, and how far it is."""

import logging
import shutil
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger(__name__)


class Progress:
    """Silent until there is something to embed. The total is extrapolated from the text that has been split so far."""

    def __init__(self, out: Path, *, size: int, width: int, limit: int | None, parts: int) -> None:
        self._out, self._width, self._limit, self._parts = out, width, limit, parts
        self._unread = size / parts
        self._size = self._concepts = self._recalled = 0
        self._has_announced = False
        self._bar: tqdm | None = None

    def skip(self, size: int) -> None:
        """Takes text that needs no embedding off the estimate."""
        self._unread -= size

    def begin_shard(self, size: int, concepts: int) -> None:
        self._unread -= size
        self._size += size
        self._concepts += concepts

    def recall(self, concepts: int) -> None:
        self._recalled += concepts

    def announce(self) -> None:
        """Before a batch is embedded."""
        if not self._has_announced:
            total, self._has_announced = self._total(), True
            log.info(
                "About %s concepts to embed: %s of disk, with %s free",
                f"{total:,}",
                tqdm.format_sizeof(total * (2 * self._width + self._size / self._concepts), "B"),
                tqdm.format_sizeof(shutil.disk_usage(self._out).free, "B"),
            )

    def embedded(self, concepts: int, seconds: float) -> None:
        total = self._total()
        if self._bar is None:
            if total > concepts:
                log.info("About %s to go on one device", tqdm.format_interval(seconds * (total / concepts - 1)))
            self._bar = tqdm(desc="embed", total=total, initial=concepts, unit=" concepts", unit_scale=True, delay=1)
        else:
            self._bar.total = total
            self._bar.update(concepts)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n
            self._bar.close()

    def _total(self) -> int:
        expected = self._concepts * (1 + max(self._unread, 0) / max(self._size, 1))
        if self._limit is not None:
            expected = max(self._concepts, min(expected, self._limit / self._parts))
        return round(expected) - self._recalled
