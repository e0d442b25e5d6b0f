"""Concepts in memory, and the threads that read them there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Literal

import numpy as np
from jaxtyping import Int

from data_prep.reader import REQUESTS, ConceptReader

Name = Literal["vectors", "hashes", "roles", "is_last"]
Indices = Int[np.ndarray, " n"]

_READERS = ThreadPoolExecutor(REQUESTS, "reader")


class Buffer:
    """Spans of a data set, end to end. It fills in the background, a task for each run of spans between two `cuts`."""

    def __init__(self, dataset: ConceptReader, starts: Indices, lengths: Indices, cuts: Sequence[int] = ()) -> None:
        edges = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        self.starts, size = edges[:-1], edges[-1]  # of the spans, here
        self._columns: dict[Name, np.ndarray] = {
            "vectors": np.empty((size, dataset.space.width), np.float16),
            "hashes": np.empty(size, np.uint32),
            "roles": np.empty(size, np.uint8),
            "is_last": np.empty(size, bool),
        }
        self._reads = [
            _READERS.submit(self._read, dataset, starts[a:b], lengths[a:b], slice(edges[a], edges[b]))
            for a, b in pairwise([0, *cuts, len(starts)])
        ]

    def __getitem__(self, column: Name) -> np.ndarray:
        """Waits for the reads, and raises what they raised."""
        for read in self._reads:
            read.result()
        self._reads = []
        return self._columns[column]

    def _read(self, dataset: ConceptReader, starts: Indices, lengths: Indices, place: slice) -> None:
        dataset.vectors(starts, lengths, out=self._columns["vectors"][place])
        self._columns["hashes"][place] = dataset.text_hashes(starts, lengths)
        self._columns["roles"][place] = dataset.roles(starts, lengths)
        self._columns["is_last"][place] = dataset.is_last(starts, lengths)


def gather(column: Name, buffers: Sequence[Buffer], indices: Sequence[Indices] | np.ndarray) -> np.ndarray:
    """Each buffer's values at its own indices, end to end, with one copy."""
    like, end = buffers[0][column], 0
    gathered = np.empty((sum(map(len, indices)), *like.shape[1:]), like.dtype)
    for buffer, own in zip(buffers, indices, strict=True):
        buffer[column].take(own, 0, gathered[end : end + len(own)], "clip")  # the default mode copies twice
        end += len(own)
    return gathered


class ByRow:
    """A column for `pack`, where each row has a buffer of its own."""

    def __init__(self, column: Name, buffers: Sequence[Buffer]) -> None:
        self.column, self.buffers = column, buffers

    def __getitem__(self, index: Int[np.ndarray, "rows length"]) -> np.ndarray:
        gathered = gather(self.column, self.buffers, index)
        return gathered.reshape(*index.shape, *gathered.shape[1:])
