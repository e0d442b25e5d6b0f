"""Which concepts fill each row, planned from stored lengths alone.

An epoch lays a domain's documents end to end in a seeded order, cuts that line into rows, and shuffles the rows.
So every (concept, next concept) pair is met once, only an epoch's last row has padding, and any row can be found
without walking through those before it.
"""

import functools
import sys
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Stretch(NamedTuple):
    """Consecutive concepts of one document, each of which has a next one."""

    start: int
    length: int
    domain: int
    closes: bool = False  # its last target is its document's last concept


class RowStream:
    """One domain's rows, epoch after epoch."""

    def __init__(
        self,
        starts: Int[np.ndarray, " documents"],
        lengths: Int[np.ndarray, " documents"],
        *,
        domain: int,
        row_length: int,
        seed: int,
    ) -> None:
        self.starts, self.pairs = starts, lengths - 1
        self.domain, self.row_length, self.seed = domain, row_length, seed
        self.total = int(self.pairs.sum(dtype=np.int64))
        self.rows_per_epoch = -(-self.total // row_length)
        self._epoch = functools.lru_cache(maxsize=2)(self._plan_epoch)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> list[Stretch]:
        epoch, turn = divmod(index, self.rows_per_epoch)
        documents, ends, rows = self._epoch(epoch)
        at = int(rows[turn]) * self.row_length
        stop = min(at + self.row_length, self.total)
        stretches = []
        place = int(ends.searchsorted(at, side="right"))
        while at < stop:
            document, left = documents[place], int(ends[place]) - at
            start = int(self.starts[document] + self.pairs[document]) - left
            stretches.append(Stretch(start, min(left, stop - at), self.domain, closes=left <= stop - at))
            at, place = at + left, place + 1
        return stretches

    def sample(self, count: int, length: int, rng: np.random.Generator) -> list[Stretch]:
        """Stretches of up to `length` from anywhere in the domain, with documents drawn by their size."""
        documents = self._ends.searchsorted(rng.integers(self.total, size=count), side="right")
        lengths = np.minimum(self.pairs[documents], length)
        starts = self.starts[documents] + rng.integers(self.pairs[documents] - lengths + 1)
        return [
            Stretch(start, size, self.domain) for start, size in zip(starts.tolist(), lengths.tolist(), strict=True)
        ]

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return self.pairs.cumsum(dtype=np.int64)

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, 0, self.domain, epoch])
        documents = rng.permutation(len(self.pairs))
        return documents, self.pairs[documents].cumsum(dtype=np.int64), rng.permutation(self.rows_per_epoch)
