"""Concepts in memory, and the threads that read them there."""

import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Int

from data_prep.reader import REQUESTS, ConceptReader, span_ids
from data_prep.shards import HASHES, VECTORS

Name = Literal["vectors", "hashes", "roles", "is_last"]
Indices = Int[np.ndarray, " n"]

_READERS = ThreadPoolExecutor(REQUESTS, "reader")
_SPARE: dict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=8))  # blocks of memory, by their size
_WORTH_RECYCLING = range(2**21, 2**28)  # bytes


def recycled(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, in the memory of an array that nothing refers to any more. The system would first zero new memory."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) not in _WORTH_RECYCLING:
        return np.empty(shape, dtype)
    spare = _SPARE[room := 1 << size.bit_length()]
    try:
        block = spare.pop()
    except IndexError:
        block = np.empty(room, np.uint8)
    array = np.frombuffer(block.data, dtype, math.prod(shape))  # every view of this keeps it alive
    weakref.finalize(array, spare.append, block)
    return array.reshape(shape)


class Buffer:
    """Spans of a data set, end to end, each within one document."""

    def __init__(self, dataset: ConceptReader, starts: Indices, lengths: Indices) -> None:
        ids, ends = span_ids(starts, lengths), lengths.cumsum()
        self.starts = ends - lengths  # of the spans, here
        vectors, hashes = recycled((len(ids), dataset.space.width), np.float16), np.empty(len(ids), np.uint64)
        is_last = np.zeros(len(ids), bool)
        is_last[ends - 1] = dataset.is_last(ids[ends - 1])
        roles = dataset.roles(starts, lengths)
        self._columns: dict[Name, np.ndarray]
        self._columns = {"vectors": vectors, "hashes": hashes, "roles": roles, "is_last": is_last}
        self._requests = dataset.requests(hashes, HASHES, ids) + dataset.requests(vectors, VECTORS, ids)
        self._started: list[Future[None]] = []
        self._lock = threading.Lock()

    def read_ahead(self, share: float = 1) -> Self:
        """Starts to read that share of it in the background, if it has not yet."""
        with self._lock:
            due = self._requests[len(self._started) : int(share * len(self._requests))]
            self._started += map(_READERS.submit, due)
        return self

    def __getitem__(self, column: Name) -> np.ndarray:
        """Waits for the reads, and raises what they raised."""
        if self._requests:
            for request in self.read_ahead()._started:
                request.result()
            self._requests = []
        return self._columns[column]


def gather(column: Name, buffers: Sequence[Buffer], indices: Sequence[Indices] | np.ndarray) -> np.ndarray:
    """Each buffer's values at its own indices, end to end, with one copy."""
    like, end = buffers[0][column], 0
    gathered = recycled((sum(map(len, indices)), *like.shape[1:]), like.dtype)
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
