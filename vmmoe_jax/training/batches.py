"""Batches, each a pure function of (data, seed, step), so that resuming needs no iterator state."""

import bisect
import functools
import logging
import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.splits import Split
from vmmoe_jax.config import Config
from vmmoe_jax.model.inputs import NO_DOMAIN, WITH_ENDING, Batch, Inputs, Window, labelled, pack
from vmmoe_jax.training.buffers import Buffer, ByRow, Indices, gather
from vmmoe_jax.training.sharding import AXES, batch_array
from vmmoe_jax.training.streams import BlockShuffle, GlobalShuffle, InMemory, Line, Stream, Stretch, Supply

log = logging.getLogger(__name__)

_WINDOWS, _NEGATIVES = 1, 2  # keep their random draws apart
_NEGATIVE_STRETCHES = 128  # a record holds a block of vectors, so reading them singly would waste most of each
_LANE_ROWS, _BUFFER_ROWS = 8, 64  # of a batch: those that share their buffers, and that `train.shuffle_buffer` is for
_MOST_WORKERS = 8  # they copy in parallel, but plan under the GIL


class Loader(ABC):
    """A split's batches, as trees of NumPy arrays."""

    steps_per_epoch: float

    @abstractmethod
    def at(self, step: int) -> Any: ...

    def prefetched(self, start: int, stop: int) -> Iterable[Any]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(cores, _MOST_WORKERS)
        options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=workers + 2)
        return grain.MapDataset.range(start, stop).map(self.at).to_iter_dataset(options)

    def progress(self, step: int) -> dict[str, float]:
        return {"epoch": step / self.steps_per_epoch}


class Mixture:
    """Interleaves streams, so that every run of turns has them in nearly the given proportions."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.parts = [int(weight * (100 / min(weights))) for weight in weights]

    def counts(self, turns: int) -> list[int]:
        """How many of the first `turns` each stream takes."""
        counts, rest = [], sum(self.parts)
        for part in self.parts:
            passed_on = turns * (rest - part) // rest
            counts.append(turns - passed_on)
            turns, rest = passed_on, rest - part
        return counts

    def stream(self, turn: int) -> int:
        return [*map(operator.gt, self.counts(turn + 1), self.counts(turn))].index(True)


def stage_at(step: int, config: Config, *, steps_per_epoch: float) -> int:
    """The stage, from 0, of the step that follows `step` finished ones."""
    span = config.train.steps if config.curriculum.unit == "share" else steps_per_epoch
    return bisect.bisect_right(config.curriculum.switch_at, step / span)


def pool_count(domains: int) -> int:
    """A pool of negatives for each domain. Past four, domains share them."""
    return min(domains, 4)


def _shards_pools(config: Config, devices: int) -> bool:
    """Each device is then given a part of every pool, as it is of the rows, and the step gathers them."""
    return config.negatives % devices == 0


def batch_shapes(config: Config, mesh: Mesh | AbstractMesh, *, vector_width: int, domains: int) -> Batch:
    array = functools.partial(batch_array, mesh)
    positions, negatives = (config.train.rows, config.train.row_length), (pool_count(domains), config.negatives)
    vectors, flags = array(np.float16, *positions, vector_width), array(bool, *positions)
    sharding = NamedSharding(mesh, P(None, AXES) if _shards_pools(config, mesh.size) else P())
    pools: Any = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    return Batch(
        inputs=Inputs(vectors, flags, *[array(np.int32, *positions)] * 5),
        targets=vectors,
        loss_mask=flags,
        target_hash=array(np.uint32, *positions),
        is_last=flags,
        pool=array(np.int32, config.train.rows),
        negatives=pools((*negatives, vector_width), np.float16),
        negative_hash=pools(negatives, np.uint32),
    )


class Batches(Loader):
    """One split's batches. `share` picks the rows of each that this process reads, and with them its negatives.

    A batch's rows are divided into lanes, whatever the hosts. A lane has its own turns in the mixture of domains and
    its own buffers, from which it also gives its part of each pool. Under a global shuffle there is one lane.
    """

    def __init__(
        self, dataset: Dataset, config: Config, *, split: Split, tags: Sequence[str], share: Sequence[int] | None = None
    ) -> None:
        train, self.config, self.training = config.train, config, split == Split.TRAIN
        self.share = range(train.rows) if share is None else share
        # Every run is validated on the same batches, whatever its seed.
        self.seed = train.seed if self.training else 0
        self.pools = pool_count(len(tags))
        lines = _documents_by_domain(dataset, split, train.domain_weights)
        sizes = np.array([-(-line.total // train.row_length) for line in lines.values()], float)
        given = np.array([train.domain_weights.get(name) for name in lines])
        weights = given if train.domain_weights else sizes ** (1 - train.domain_balance)
        self.mixture, self.steps_per_epoch = Mixture(weights.tolist()), sizes.sum() / train.rows

        self.buffered = self.training and sum(line.total for line in lines.values()) > train.shuffle_buffer
        self.lane_rows = math.gcd(train.rows, _LANE_ROWS) if self.buffered else train.rows
        self.lanes = train.rows // self.lane_rows
        self.streams: list[Stream] = []
        for (name, line), weight in zip(lines.items(), weights, strict=True):
            common = {"domain": tags.index(name), "row_length": train.row_length, "seed": self.seed}
            # Half of the room goes by weight, and half evenly: a rare domain needs varied negatives too.
            room = train.shuffle_buffer * (weight / weights.sum() + 1 / len(lines)) / 2
            if self.buffered and line.total > room:
                capacity = int(room * self.lane_rows / min(train.rows, _BUFFER_ROWS))
                self.streams.append(BlockShuffle(dataset, line, **common, lanes=self.lanes, capacity=capacity))
            else:
                self.streams.append((InMemory if self.training else GlobalShuffle)(dataset, line, **common))

        self.own_negatives = np.ones(config.negatives, bool)
        if len(self.share) < train.rows and _shards_pools(config, jax.device_count()):
            self.own_negatives = np.isin(np.arange(config.negatives) * train.rows // config.negatives, self.share)
        elif len(self.share) < train.rows and self.buffered and config.negatives > 1:
            log.warning("every host will read all the data: make loss.negatives a multiple of the number of devices")
        # Validation asks for the same few batches again and again.
        batch = 2 * len(self.share) * train.row_length + self.pools * self.own_negatives.sum()
        self._kept: dict[int, Batch] = {}
        self._keeps = 0 if self.training else train.shuffle_buffer // batch

    def stage(self, step: int) -> int:
        if not self.training:
            return len(self.config.curriculum.windows) - 1
        return stage_at(step, self.config, steps_per_epoch=self.steps_per_epoch)

    def progress(self, step: int) -> dict[str, float]:
        return {"curriculum_stage": self.stage(step - 1)} | super().progress(step)

    def at(self, step: int) -> Batch:
        if step in self._kept:
            return self._kept[step]
        batch = self._assemble(step)
        return self._kept.setdefault(step, batch) if step < self._keeps else batch

    def _assemble(self, step: int) -> Batch:
        train, buffers, layout, pool = self.config.train, [], [], []
        for row in self.share:
            lane, turn = row // self.lane_rows, step * self.lane_rows + row
            stream = self.streams[number := self.mixture.stream(turn)]
            buffer, stretches = stream.row(self._next_rows(lane, turn)[number])
            rng = np.random.default_rng([self.seed, _WINDOWS, step * train.rows + row])
            layout.append(list(self._windows(stretches, stream.domain, step, rng)))
            buffers.append(buffer)
            pool.append(stream.domain % self.pools)
        negatives = self._negatives(step)
        vectors = ByRow("vectors", buffers)
        inputs, places = pack(layout, vectors, ByRow("roles", buffers), length=train.row_length)
        labels = labelled(inputs, places, vectors, ByRow("hashes", buffers), ByRow("is_last", buffers))
        return Batch._make([*labels, np.array(pool, np.int32), *negatives])

    def _next_rows(self, lane: int, turn: int) -> list[int]:
        """Each stream's next row for a lane. Lanes begin at staggered turns, so each batch mixes evenly."""
        now, at_first = self.mixture.counts(turn), self.mixture.counts(lane * self.lane_rows)
        return [(count - skipped) * self.lanes + lane for count, skipped in zip(now, at_first, strict=True)]

    def _windows(self, row: list[Stretch], domain: int, step: int, rng: np.random.Generator) -> Iterator[Window]:
        train, longest = self.config.train, self.config.longest_window
        usual = self.config.curriculum.windows[self.stage(step)]
        for start, pairs in row:
            ending = self.training and self.config.model.endings and rng.random() < train.ending_share
            lengths, end = WITH_ENDING if ending else usual, start + pairs
            while start < end:
                length = min(lengths[rng.integers(len(lengths))], end - start, longest)
                # Some windows go untagged, so that the model also learns to do without.
                untagged = self.training and rng.random() < train.tag_dropout
                yield Window(start, length, NO_DOMAIN if untagged else domain, ending and length > 1)
                start += length

    def _negatives(self, step: int) -> list[np.ndarray]:
        """This process's part of each pool, and its hashes."""
        pools: list[list[tuple[Buffer, Indices]]] = [[] for _ in range(self.pools)]
        edges = -(-np.arange(self.lanes + 1) * self.config.negatives // self.lanes)
        for lane, own in enumerate(np.split(self.own_negatives, edges[1:-1])):
            if not own.any():
                continue
            rng = np.random.default_rng([self.seed, _NEGATIVES, step, lane])
            rows = self._next_rows(lane, (step + lane) * self.lane_rows)
            at_hand = [stream.supply(row) for stream, row in zip(self.streams, rows, strict=True)]
            for pool, parts in enumerate(pools):
                end = 0
                for supply, sample in self._draw(pool, len(own), at_hand, rng):
                    if len(ours := sample[own[end : end + len(sample)]]):
                        parts.append(supply.fetch(ours))
                    end += len(sample)
        buffers, indices = zip(*(part for parts in pools for part in parts), strict=True)
        vectors, hashes = gather("vectors", buffers, indices), gather("hashes", buffers, indices)
        return [vectors.reshape(self.pools, -1, vectors.shape[1]), hashes.astype(np.uint32).reshape(self.pools, -1)]

    def _draw(
        self, pool: int, missing: int, at_hand: list[Supply], rng: np.random.Generator
    ) -> Iterator[tuple[Supply, Indices]]:
        """A pool's own domains give the hard negatives. A few from the others keep the domains apart."""
        own = np.array([stream.domain % self.pools == pool for stream in self.streams])
        shares = own / own.sum().clip(min=1) + self.config.loss.other_domains / len(own)
        each = 1 if self.buffered else max(missing // _NEGATIVE_STRETCHES, 8)
        while missing:
            counts = rng.multinomial(-(-missing // each), shares / shares.sum())
            for supply, count in zip(at_hand, counts.tolist(), strict=True):
                sample = supply.sample(count, each, rng)[:missing]
                missing -= len(sample)
                yield supply, sample


def _documents_by_domain(dataset: Dataset, split: Split, weights: dict[str, float]) -> dict[str, Line]:
    """Leaves out a domain with no weight or no pairs."""
    if weights and (set(weights) != set(dataset.domains) or not any(weights.values())):
        raise UserError(f"train.domain_weights needs a weight, not all 0, for each of {', '.join(dataset.domains)}")
    documents = dataset.documents
    usable = (documents.split == split) & (documents.length > 1)
    return {
        name: Line(documents.start[chosen], documents.length[chosen] - 1)
        for domain, name in enumerate(dataset.domains)
        if weights.get(name, 1) and (chosen := usable & (documents.domain == domain)).any()
    }
