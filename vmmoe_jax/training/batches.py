"""Batches, each a pure function of (data, seed, step), so that resuming needs no iterator state."""

import bisect
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Int

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.splits import Split
from vmmoe_jax.config import Config
from vmmoe_jax.model.inputs import NO_DOMAIN, WITH_ENDING, Batch, Inputs, Window, labelled, pack
from vmmoe_jax.training.sharding import batch_array

_WINDOWS, _NEGATIVES = 1, 2  # keep their random draws apart
_NEGATIVE_STRETCHES = 128  # a record holds a block of vectors, so reading them singly would waste most of each


class Loader(ABC):
    """A split's batches, as trees of NumPy arrays."""

    steps_per_epoch: float

    @abstractmethod
    def at(self, step: int) -> Any: ...

    def prefetched(self, start: int, stop: int) -> Iterable[Any]:
        options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
        return grain.MapDataset.range(start, stop).map(self.at).to_iter_dataset(options)

    def progress(self, step: int) -> dict[str, float]:
        return {"epoch": step / self.steps_per_epoch}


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


def stage_at(step: int, config: Config, *, steps_per_epoch: float) -> int:
    """The stage, from 0, of the step that follows `step` finished ones."""
    span = config.train.steps if config.curriculum.unit == "share" else steps_per_epoch
    return bisect.bisect_right(config.curriculum.switch_at, step / span)


def pool_count(domains: int) -> int:
    """A pool of negatives for each domain. Past four, domains share them."""
    return min(domains, 4)


def batch_shapes(config: Config, mesh: Mesh | AbstractMesh, *, vector_width: int, domains: int) -> Batch:
    array = functools.partial(batch_array, mesh)
    positions, negatives = (config.train.rows, config.train.row_length), (pool_count(domains), config.negatives)
    vectors, flags = array(np.float16, *positions, vector_width), array(bool, *positions)
    return Batch(
        inputs=Inputs(vectors, flags, *[array(np.int32, *positions)] * 5),
        targets=vectors,
        loss_mask=flags,
        target_hash=array(np.uint32, *positions),
        is_last=flags,
        pool=array(np.int32, config.train.rows),
        negatives=array(np.float16, *negatives, vector_width, shared=True),
        negative_hash=array(np.uint32, *negatives, shared=True),
    )


class Batches(Loader):
    """One split's batches. `share` picks the rows of each that this process reads."""

    def __init__(
        self, dataset: Dataset, config: Config, *, split: Split, tags: Sequence[str], share: Sequence[int] | None = None
    ) -> None:
        self.dataset, self.config, self.training = dataset, config, split == Split.TRAIN
        self.share = range(config.train.rows) if share is None else share
        # Every run is validated on the same batches, whatever its seed.
        self.seed = config.train.seed if self.training else 0
        self.pools = pool_count(len(tags))
        given = config.train.domain_weights
        if given and (set(given) != set(dataset.domains) or not any(given.values())):
            raise UserError(f"train.domain_weights needs a weight, not all 0, for each of {', '.join(dataset.domains)}")
        documents = dataset.documents
        usable = (documents.split == split) & (documents.length > 1)
        self.streams = [
            RowStream(
                documents.start[chosen],
                documents.length[chosen],
                domain=tags.index(name),
                row_length=config.train.row_length,
                seed=self.seed,
            )
            for domain, name in enumerate(dataset.domains)
            if given.get(name, 1) and (chosen := usable & (documents.domain == domain)).any()
        ]
        sizes = np.array([stream.rows_per_epoch for stream in self.streams], float)
        named = np.array([given.get(tags[stream.domain]) for stream in self.streams])
        self.weights = named if given else sizes ** (1 - config.train.domain_balance)
        self.steps_per_epoch = sizes.sum() / config.train.rows
        if self.streams:
            sources = [grain.MapDataset.source(stream) for stream in self.streams]
            self._rows = grain.MapDataset.mix(sources, self.weights.tolist())

    def stage(self, step: int) -> int:
        if not self.training:
            return len(self.config.curriculum.windows) - 1
        return stage_at(step, self.config, steps_per_epoch=self.steps_per_epoch)

    def progress(self, step: int) -> dict[str, float]:
        return {"curriculum_stage": self.stage(step - 1)} | super().progress(step)

    def at(self, step: int) -> Batch:
        stretches: list[Stretch] = []
        layout = []
        offset = 0
        indices = [step * self.config.train.rows + row for row in self.share]
        for index in indices:
            rng = np.random.default_rng([self.seed, _WINDOWS, index])
            windows: list[Window] = []
            for stretch in self._rows[index]:
                stretches.append(stretch)
                windows += self._windows(stretch, offset, step, rng)
                offset += stretch.length + 1  # past the stretch's last target
            layout.append(windows)
        starts, sizes, _, closing = np.array(stretches).T
        vectors, hashes = self._read(starts, sizes + 1)
        closes = np.zeros(offset, bool)
        closes[np.cumsum(sizes + 1) - 1] = closing
        roles = self.dataset.roles(starts, sizes + 1)
        inputs, places = pack(layout, vectors, roles, length=self.config.train.row_length)
        pool = np.array([self._rows[index][0].domain % self.pools for index in indices], np.int32)
        return Batch._make([*labelled(inputs, places, vectors, hashes, closes), pool, *self._negatives(step)])

    def _windows(self, stretch: Stretch, start: int, step: int, rng: np.random.Generator) -> Iterator[Window]:
        train, end = self.config.train, start + stretch.length
        ending = self.training and self.config.model.endings and rng.random() < train.ending_share
        lengths = WITH_ENDING if ending else self.config.curriculum.windows[self.stage(step)]
        while start < end:
            length = min(lengths[rng.integers(len(lengths))], end - start, self.config.longest_window)
            # Some windows go untagged, so that the model also learns to do without.
            untagged = self.training and rng.random() < train.tag_dropout
            yield Window(start, length, NO_DOMAIN if untagged else stretch.domain, ending and length > 1)
            start += length

    def _negatives(self, step: int) -> list[np.ndarray]:
        rng, wanted = np.random.default_rng([self.seed, _NEGATIVES, step]), self.config.negatives
        each = max(wanted // _NEGATIVE_STRETCHES, 8)
        stretches: list[Stretch] = []
        for pool in range(self.pools):
            # Its own domains give the hard negatives. A few from the others keep the domains apart.
            own = np.array([stream.domain % self.pools == pool for stream in self.streams])
            shares = own / max(own.sum(), 1) + self.config.loss.other_domains / len(own)
            missing = wanted
            while missing:
                counts = rng.multinomial(-(-missing // each), shares / shares.sum())
                for stream, count in zip(self.streams, counts, strict=True):
                    for stretch in stream.sample(count, each, rng):
                        if length := min(stretch.length, missing):
                            stretches.append(stretch._replace(length=length))
                            missing -= length
        starts, sizes, *_ = np.array(stretches).T
        return [a.reshape(self.pools, wanted, *a.shape[1:]) for a in self._read(starts + 1, sizes)]

    def _read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.dataset.vectors(starts, lengths), self.dataset.text_hashes(starts, lengths).astype(np.uint32)
