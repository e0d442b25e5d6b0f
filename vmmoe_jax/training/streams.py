"""One domain's rows, epoch after epoch: by a global shuffle, or through shuffle buffers where it is too large.

A pair is a concept with its next one. An epoch lays a domain's pairs end to end, and cuts that line into rows.
"""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from data_prep.reader import ConceptReader, span_ids
from vmmoe_jax.training.buffers import Buffer, Indices

BLOCK = 2_048  # pairs that are read in order, in one request
_GOLDEN = (5**0.5 - 1) / 2  # any run of its multiples, modulo 1, is evenly spread
_DOCUMENTS, _BLOCKS = 0, 3  # keep their random draws apart, and from those of `batches`

Stretch = tuple[int, int]  # the first of some consecutive pairs of one document, and their number
Row = tuple[Buffer, list[Stretch]]


class Line:
    """Stretches, end to end."""

    def __init__(self, starts: Indices, pairs: Indices) -> None:
        self.starts, self.pairs, self.ends = starts, pairs, pairs.cumsum(dtype=np.int64)
        self.total = int(self.ends[-1])

    def cut(self, begin: int, end: int) -> tuple[Indices, Indices]:
        """The starts and pairs of what lies between two places."""
        first, last = self.ends.searchsorted([begin, min(end, self.total) - 1], side="right").tolist()
        starts, pairs = self.starts[first : last + 1].copy(), self.pairs[first : last + 1].copy()
        skipped = begin - int(self.ends[first]) + int(pairs[0])
        starts[0] += skipped
        pairs[0] -= skipped
        pairs[-1] -= max(int(self.ends[last]) - end, 0)
        return starts, pairs

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Indices:
        """The targets of `count` runs of up to `length` pairs, with stretches drawn by their size."""
        chosen = self.ends.searchsorted(rng.integers(self.total, size=count), side="right")
        lengths = np.minimum(self.pairs[chosen], length)
        return span_ids(self.starts[chosen] + rng.integers(self.pairs[chosen] - lengths + 1) + 1, lengths)


class Shuffle:
    """A line's stretches in a seeded order, cut into rows, and those in a seeded order."""

    def __init__(self, line: Line, row_length: int, seed: Sequence[int]) -> None:
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(line.pairs))
        self.line, self.row_length = Line(line.starts[order], line.pairs[order]), row_length
        self.begins = rng.permutation(-(-line.total // row_length)) * row_length

    def __getitem__(self, row: int) -> tuple[Indices, Indices]:
        return self.line.cut(begin := int(self.begins[row]), begin + self.row_length)


class Supply(Protocol):
    """The targets that negatives are drawn from."""

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Indices:
        """`count` runs of up to `length` targets."""

    def fetch(self, sample: Indices) -> tuple[Buffer, Indices]:
        """Where to find some of a sample."""


class Stream(ABC):
    def __init__(self, dataset: ConceptReader, documents: Line, *, domain: int, row_length: int, seed: int) -> None:
        self.dataset, self.documents = dataset, documents
        self.domain, self.row_length, self.seed = domain, row_length, seed
        self.rows_per_epoch = -(-documents.total // row_length)

    @abstractmethod
    def row(self, index: int) -> Row: ...

    @abstractmethod
    def supply(self, index: int) -> Supply:
        """What is at hand with that row."""


class GlobalShuffle(Stream):
    """Reads just what it is asked for, wherever that lies: for a few batches."""

    @functools.cached_property
    def _epochs(self) -> Callable[[int], Shuffle]:
        documents, row_length, seed = self.documents, self.row_length, [self.seed, _DOCUMENTS, self.domain]
        return functools.lru_cache(2)(lambda epoch: Shuffle(documents, row_length, [*seed, epoch]))

    def row(self, index: int) -> Row:
        starts, pairs = self._row(index)
        buffer = Buffer(self.dataset, starts, pairs + 1).read_ahead()
        return buffer, _stretches(buffer.starts, pairs)

    def supply(self, index: int) -> Supply:
        return self

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Indices:
        return self.documents.sample(count, length, rng)

    def fetch(self, sample: Indices) -> tuple[Buffer, Indices]:
        return Buffer(self.dataset, sample, np.ones_like(sample)).read_ahead(), np.arange(len(sample))

    def _row(self, index: int) -> tuple[Indices, Indices]:
        epoch, row = divmod(index, self.rows_per_epoch)
        return self._epochs(epoch)[row]


class InMemory(GlobalShuffle):
    """The same rows, from a domain that is read once."""

    def __init__(self, dataset: ConceptReader, documents: Line, *, domain: int, row_length: int, seed: int) -> None:
        self.buffer = Buffer(dataset, documents.starts, documents.pairs + 1).read_ahead()
        held = Line(self.buffer.starts, documents.pairs)
        super().__init__(dataset, held, domain=domain, row_length=row_length, seed=seed)

    def row(self, index: int) -> Row:
        return self.buffer, _stretches(*self._row(index))

    def fetch(self, sample: Indices) -> tuple[Buffer, Indices]:
        return self.buffer, sample


class _Fill(NamedTuple):
    """One filling of a lane's buffer."""

    buffer: Buffer
    rows: Shuffle
    targets: Indices

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Indices:
        """Single ones, which cost no more from memory."""
        return self.targets[rng.integers(len(self.targets), size=count)]

    def fetch(self, sample: Indices) -> tuple[Buffer, Indices]:
        return self.buffer, sample


class BlockShuffle(Stream):
    """Shuffles blocks of the stored order, and then the documents of as many blocks as fill a buffer.

    Row `index` is in lane `index % lanes`. Each lane takes its own part of an epoch's line of blocks, so a host
    reads only for the lanes that it is asked about.
    """

    def __init__(
        self,
        dataset: ConceptReader,
        documents: Line,
        *,
        domain: int,
        row_length: int,
        seed: int,
        lanes: int,
        capacity: int,
    ) -> None:
        """`capacity` is that of one lane's buffer, in pairs."""
        super().__init__(dataset, documents, domain=domain, row_length=row_length, seed=seed)
        self.lanes, self.rows_per_fill = lanes, max(capacity // row_length, 1)
        self.block = max(min(BLOCK, capacity // 4) // row_length, 1) * row_length
        self._blocks = functools.lru_cache(2)(self._block_order)
        # The fill in use, the next, the last, and one before that, which a slower thread may still want.
        self._fills = [functools.lru_cache(4)(self._fill) for _ in range(lanes)]
        self._lock = threading.Lock()

    def row(self, index: int) -> Row:
        fill, row = self._at(index)
        return fill.buffer, _stretches(*fill.rows[row])

    def supply(self, index: int) -> Supply:
        """The last fill, or at first the next. A row's own would often give it its own document as negatives."""
        _, row = self._at(index)
        last = index - (row + 1) * self.lanes
        fill = self._held(last if last >= 0 else self._following(index))
        fill.buffer.read_ahead()
        return fill

    def _at(self, index: int) -> tuple[_Fill, int]:
        """Also reads the lane's next fill, in step with the first half of this one: a burst would hold the GIL."""
        fill, (_, rows, row) = self._held(index), self._locate(index)
        fill.buffer.read_ahead()
        self._held(self._following(index)).buffer.read_ahead(2 * row / len(rows))
        return fill, row

    def _held(self, index: int) -> _Fill:
        with self._lock:
            return self._fills[index % self.lanes](*self._locate(index)[:2])

    def _following(self, index: int) -> int:
        """The first row of the lane's next fill."""
        _, rows, row = self._locate(index)
        return index + (len(rows) - row) * self.lanes

    def _locate(self, index: int) -> tuple[int, range, int]:
        """The epoch, the rows of its line that make the fill, and the row's place among them."""
        epoch, place = divmod(index, self.rows_per_epoch)
        turn, part = divmod(place, self.lanes)
        each, longer = divmod(self.rows_per_epoch, self.lanes)
        first, size = part * each + min(part, longer), each + (part < longer)
        fills = -(-size // self.rows_per_fill)  # of even size, so that none is too short to hide the next one's reads
        fill = ((turn + 1) * fills - 1) // size
        begin, end = fill * size // fills, (fill + 1) * size // fills
        return epoch, range(first + begin, first + end), turn - begin

    def _block_order(self, epoch: int) -> Indices:
        """Where each block begins in the stored order. A short one comes last.

        The blocks that the lanes hold at one time are a stratified sample, so that sorted data mixes too.
        """
        rng, whole = np.random.default_rng([self.seed, _BLOCKS, self.domain, epoch]), self.documents.total // self.block
        within_lane = np.arange(whole) * self.lanes % max(whole, 1)
        by_time = within_lane.argsort(kind="stable").argsort()
        stratum = self.block / (self.lanes * self.rows_per_fill * self.row_length)
        places = (by_time * _GOLDEN + rng.random() + rng.random(whole) * stratum) % 1
        return np.append(places.argsort().argsort(), whole) * self.block

    def _fill(self, epoch: int, rows: range) -> _Fill:
        begin, end = rows.start * self.row_length, min(rows.stop * self.row_length, self.documents.total)
        spans = []
        for place in range(begin - begin % self.block, end, self.block):
            shift = int(self._blocks(epoch)[place // self.block]) - place
            spans.append((max(begin, place) + shift, min(end, place + self.block) + shift))
        starts, pairs = map(np.concatenate, zip(*(self.documents.cut(*span) for span in sorted(spans)), strict=True))
        buffer = Buffer(self.dataset, starts, pairs + 1)
        seed = [self.seed, _DOCUMENTS, self.domain, epoch, rows.start]
        shuffle = Shuffle(Line(buffer.starts, pairs), self.row_length, seed)
        return _Fill(buffer, shuffle, span_ids(buffer.starts + 1, pairs))


def _stretches(starts: Indices, pairs: Indices) -> list[Stretch]:
    return list(zip(starts.tolist(), pairs.tolist(), strict=True))
