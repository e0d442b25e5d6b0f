"""The held-out documents that every predictor is tried on, and the candidates that they supply."""

import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
from jaxtyping import Float32, Int, UInt8, UInt64

from data_prep.dataset import Dataset
from data_prep.splits import Split
from vmmoe_jax.metrics import unit

MAX_CONCEPTS = 25_000
DISTRACTORS = 4


class Pool:
    """Documents laid end to end, one row per concept.

    A *position* is a row that has a next concept, its target. A *candidate* is a distinct text.
    """

    def __init__(
        self,
        starts: Int[np.ndarray, " documents"],
        lengths: Int[np.ndarray, " documents"],
        vectors: Float32[np.ndarray, "rows width"],
        hashes: UInt64[np.ndarray, " rows"],
        rng: np.random.Generator,
        roles: UInt8[np.ndarray, " rows"] | None = None,
    ) -> None:
        self.roles = np.zeros(len(vectors), np.uint8) if roles is None else roles
        self.starts, self.lengths, self.vectors, self.hashes = starts, lengths, vectors, hashes
        self.bounds = np.concatenate([[0], np.cumsum(lengths)])
        self.document = np.repeat(np.arange(len(lengths)), lengths)
        self.positions = rows_with_target(lengths)
        _, first_row, self.candidate = np.unique(hashes, return_index=True, return_inverse=True)
        self.first_rows = first_row  # by candidate
        # The rows at which a document first reads each of its texts, in order.
        self.first_readings = np.sort(np.unique(self.document * len(first_row) + self.candidate, return_index=True)[1])
        # Indexed by the target's row.
        self.distractors = draw_distractors(self.candidate, len(first_row), rng)

    @property
    def candidates(self) -> Float32[np.ndarray, "candidates width"]:
        """A copy, each time."""
        return self.vectors[self.first_rows]

    @cached_property
    def directions(self) -> Float32[np.ndarray, "candidates width"]:
        return unit(self.candidates)

    @property
    def ids(self) -> Int[np.ndarray, " rows"]:
        """Each row's concept in the data set."""
        return (self.starts - self.bounds[:-1])[self.document] + np.arange(len(self.document))

    def by_document(self, per_row: np.ndarray) -> list[np.ndarray]:
        return [per_row[start:end] for start, end in pairwise(self.bounds)]


def draw_pool(dataset: Dataset, split: Split, domain: int | None, rng: np.random.Generator) -> Pool | None:
    """A random pool from one domain, or from all. None if it has too few texts for a target and its distractors."""
    starts, lengths = documents_of(dataset, split, domain)
    order = rng.permutation(len(starts))
    starts, lengths = starts[order], lengths[order]
    whole = int(np.searchsorted(np.cumsum(lengths), MAX_CONCEPTS, side="right"))
    room = MAX_CONCEPTS - lengths[:whole].sum()
    # Leaving out a very long document would leave next to nothing to rank, so its opening fills the pool instead.
    if whole < len(lengths) and room > MAX_CONCEPTS // 2:
        lengths[whole] = room
        whole += 1
    return _pool_of(dataset, starts[:whole], lengths[:whole], rng) if whole else None


def covering_pools(dataset: Dataset, split: Split, domain: int, rng: np.random.Generator) -> Iterator[Pool]:
    """Every document of the domain, dealt at random into as few pools of about one size as will hold them."""
    starts, lengths = documents_of(dataset, split, domain)
    order, total = rng.permutation(len(starts)), lengths.sum()
    numbers = (np.cumsum(lengths[order]) - lengths[order] // 2 - 1) * -(-total // MAX_CONCEPTS) // max(total, 1)
    for own in (order[numbers == number] for number in np.unique(numbers)):
        if pool := _pool_of(dataset, starts[own], lengths[own], rng):
            yield pool


def _pool_of(dataset: Dataset, starts: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> Pool | None:
    stored = np.argsort(starts)  # read the shards front to back
    starts, lengths = starts[stored], lengths[stored]
    hashes = dataset.text_hashes(starts, lengths)
    if len(np.unique(hashes)) <= DISTRACTORS:
        return None
    vectors = dataset.vectors(starts, lengths).astype(np.float32)
    return Pool(starts, lengths, vectors, hashes, rng, dataset.roles(starts, lengths))


def domain_rng(seed: int, domain: str, purpose: str) -> np.random.Generator:
    """Keyed by name, so that a domain's draws do not depend on the other domains or on the models."""
    return np.random.default_rng([seed, zlib.crc32(domain.encode()), zlib.crc32(purpose.encode())])


def domain_pool(dataset: Dataset, split: Split, domain: str, seed: int) -> Pool | None:
    return draw_pool(dataset, split, dataset.domains.index(domain), domain_rng(seed, domain, split.name))


def documents_of(
    dataset: Dataset, split: Split, domain: int | None
) -> tuple[Int[np.ndarray, " documents"], Int[np.ndarray, " documents"]]:
    """The starts and lengths of the documents that have something to predict."""
    documents = dataset.documents
    wanted = (documents.split == split) & (documents.length > 1)
    if domain is not None:
        wanted &= documents.domain == domain
    return documents.start[wanted].astype(np.int64), documents.length[wanted].astype(np.int64)


def rows_with_target(lengths: Int[np.ndarray, " documents"]) -> Int[np.ndarray, " positions"]:
    return np.delete(np.arange(lengths.sum()), np.cumsum(lengths) - 1)


def draw_distractors(
    true: Int[np.ndarray, " n"], candidates: int, rng: np.random.Generator
) -> Int[np.ndarray, "n distractors"]:
    """For each true candidate, others drawn evenly and without replacement."""
    taken = true[:, None]
    for _ in range(DISTRACTORS):
        drawn = rng.integers(candidates - taken.shape[1], size=len(true))
        for excluded in np.sort(taken).T:
            drawn += drawn >= excluded
        taken = np.column_stack([taken, drawn])
    return taken[:, 1:]
