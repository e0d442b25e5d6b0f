"""Batches, each a pure function of (data, seed, step), so that resuming needs no iterator state."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.splits import Split
from vmmoe_jax.config import Config
from vmmoe_jax.model.rows import NO_DOMAIN, WITH_ENDING, Rows, Window, pack
from vmmoe_jax.train.curriculum import stage_at
from vmmoe_jax.train.stream import RowStream, Stretch
from vmmoe_jax.train.task import Feed

_WINDOWS, _NEGATIVES = 1, 2  # keep their random draws apart
_STRANGERS = 0.1  # a pool's negatives from any domain, for each one from its own
_NEGATIVE_STRETCHES = 128  # a record holds a block of vectors, so reading them singly would waste most of each


class Concepts(NamedTuple):
    vectors: Float[Array, "... vector_width"]
    text_hash: UInt32[Array, "..."]  # a repeat of the target must not count as a wrong answer


class Targets(NamedTuple):
    """Each cell's next concept."""

    vectors: Float[Array, "rows length vector_width"]
    text_hash: UInt32[Array, "rows length"]
    closes: Bool[Array, "rows length"]  # it is its document's last
    pool: Int[Array, " rows"]  # the negatives that are of the row's kind


class Batch(NamedTuple):
    rows: Rows
    targets: Targets
    negatives: Concepts  # [pools, negatives], and the same on every host
    seed: UInt32[Array, ""]  # for the step's noise. As data, so that every seed runs the same compiled program


def pool_count(domains: int) -> int:
    """A pool of negatives for each domain. Past four, domains share them."""
    return min(domains, 4)


class Batches(Feed):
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
        rows, cells = pack(layout, np.asarray(vectors), roles, length=self.config.train.row_length)
        pool = np.array([self._rows[index][0].domain % self.pools for index in indices], np.int32)
        targets = Targets._make([*(array[cells + rows.predicting] for array in (vectors, hashes, closes)), pool])
        return Batch._make([rows, targets, self._negatives(step), np.array(self.seed, np.uint32)])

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

    def _negatives(self, step: int) -> Concepts:
        rng, wanted = np.random.default_rng([self.seed, _NEGATIVES, step]), self.config.negatives
        each = max(wanted // _NEGATIVE_STRETCHES, 8)
        stretches: list[Stretch] = []
        for pool in range(self.pools):
            # Its own domains give the rivals worth having. A few from the others keep the domains apart.
            own = np.array([stream.domain % self.pools == pool for stream in self.streams])
            shares = own / max(own.sum(), 1) + _STRANGERS / len(own)
            missing = wanted
            while missing:
                counts = rng.multinomial(-(-missing // each), shares / shares.sum())
                for stream, count in zip(self.streams, counts, strict=True):
                    for stretch in stream.sample(count, each, rng):
                        if length := min(stretch.length, missing):
                            stretches.append(stretch._replace(length=length))
                            missing -= length
        starts, sizes, *_ = np.array(stretches).T
        return Concepts._make(a.reshape(self.pools, wanted, *a.shape[1:]) for a in self._read(starts + 1, sizes))

    def _read(self, starts: np.ndarray, lengths: np.ndarray) -> Concepts:
        hashes = self.dataset.text_hashes(starts, lengths).astype(np.uint32)
        return Concepts._make([self.dataset.vectors(starts, lengths), hashes])
