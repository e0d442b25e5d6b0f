"""A complete data set, open for reading."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int32, Int64, UInt64

from data_prep.checksums import require_intact
from data_prep.errors import UserError
from data_prep.fingerprints import Fingerprints
from data_prep.index_files import describe_index, is_exact, places
from data_prep.manifest import Manifest, statistics_path
from data_prep.parts import what_remains
from data_prep.reader import ConceptReader, Documents, shard_fingerprints
from data_prep.splits import Split
from data_prep.statistics import Statistics

if TYPE_CHECKING:
    from data_prep.index import CompressedIndex, ExactIndex

__all__ = ["Dataset", "Documents"]


class HashedText(NamedTuple):
    """Of some documents."""

    keys: Int64[np.ndarray, " keys"]  # these two are their `Fingerprints`
    counts: Int32[np.ndarray, " documents"]
    transitions: Int64[np.ndarray, " transitions"]
    concepts: UInt64[np.ndarray, " concepts"]  # of each one's exact text

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.keys, self.counts)


class Dataset(ConceptReader):
    def __init__(self, path: Path, *, snapshot: dict[str, Any] | None = None) -> None:
        """Given an earlier `snapshot`, opens the data set as it was then, without the sources added since."""
        self.path = Path(path)
        self._whole = whole = Manifest.read(self.path)
        if not whole.sources:
            raise UserError(f"{path} is not complete: {what_remains(self.path)}")
        editions = whole.editions()
        edition = editions[-1] if snapshot is None else snapshot.get("edition", "")
        if edition not in whole.statistics:
            raise UserError(
                f"{path} is not the data set that the run began with: it is another one, or its text was edited since"
            )
        self._sources = whole.sources[: editions.index(edition) + 1]
        present = {source.domain for source in self._sources if source.concepts}
        domains = [domain for domain in whole.domains if domain in present]
        super().__init__(self.path, replace(whole, sources=self._sources, domains=domains))
        self.snapshot: dict[str, Any] = {"edition": edition}
        self.statistics = Statistics.load(
            require_intact(statistics_path(self.path, edition), whole.statistics[edition])
        )

    def __copy__(self) -> "Dataset":
        """It shares the open files."""
        twin = object.__new__(Dataset)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker process opens its own files."""
        return partial(Dataset, snapshot=self.snapshot), (self.path,)

    def nearest(
        self, queries: Float[np.ndarray, "n width"], k: int, *, training_only: bool = False
    ) -> tuple[Int64[np.ndarray, "n k"], Float32[np.ndarray, "n k"]]:
        """Concept ids and their cosines, best first. Where there are too few, the id is -1 and the cosine -inf.

        The first call on a large data set builds its index.
        """
        if np.ndim(queries) != 2 or np.shape(queries)[1] != self.space.width or not np.isfinite(queries).all():
            raise UserError(f"queries must be finite and of shape [n, {self.space.width}], not {np.shape(queries)}")
        return self._index.search(queries, k, training_only=training_only)

    def sample(self, split: Split, most: int, *, seed: int) -> Int64[np.ndarray, " n"]:
        """The ids of up to `most` of a split's concepts, in random order."""
        chosen = self.documents.split == split
        starts, lengths = self.documents.start[chosen], self.documents.length[chosen].astype(np.int64)
        ends, total = lengths.cumsum(), int(lengths.sum())
        picks = np.random.default_rng(seed).choice(total, min(most, total), replace=False)
        owner = ends.searchsorted(picks, side="right")
        return (starts + lengths)[owner] - (ends[owner] - picks)

    def unseen_sample(self, split: Split, most: int) -> Int64[np.ndarray, " n"]:
        """Held-out concepts whose text never occurs in training, which memory alone cannot decode."""
        ids = self.sample(split, 4 * most, seed=0)
        return ids[~self.occurs_in_training(self.text_hashes(ids, 1))][:most]

    def given_as(self, split: Split) -> set[str]:
        """The domains that have a source with this `as=`."""
        return {source.domain for source in self._sources if source.given == split}

    def hashed_text(self, chosen: Bool[np.ndarray, " documents"]) -> Iterator[HashedText]:
        """A shard at a time."""
        shards = [shard for source in self._sources for shard in source.shards]
        for shard, end in zip(shards, accumulate(shard.documents for shard in shards), strict=True):
            span = slice(end - shard.documents, end)
            if (own := chosen[span]).any():
                starts, lengths = self.documents.start[span], self.documents.length[span]
                fingerprints, transitions = shard_fingerprints(self.path, shard)
                concepts = self.text_hashes(starts[own], lengths[own])
                yield HashedText(*fingerprints.only(own), transitions[np.repeat(own, lengths - 1)], concepts)

    def training_text(self) -> Iterator[HashedText]:
        return self.hashed_text(self.documents.split == Split.TRAIN)

    def require_text(self, purpose: str) -> None:
        """Vectors that came without text have a placeholder, which nothing should learn from or be scored against."""
        if bare := [source.domain for source in self._sources if any(shard.without_text for shard in source.shards)]:
            raise UserError(f"{purpose} needs text, and the domain '{bare[0]}' of {self.path} has only vectors")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {self.concepts:,} concepts, {', '.join(self.domains)}, {self.space.encoder}>"

    def summary(self) -> dict[str, Any]:
        documents = self.documents

        def count(chosen: np.ndarray) -> dict[str, int]:
            return {"documents": int(chosen.sum()), "concepts": int(documents.length.sum(where=chosen, dtype=np.int64))}

        return {
            "documents": len(documents),
            "concepts": self.concepts,
            "left_out": dict(sum((Counter(source.left_out) for source in self._sources), Counter())),
            "splits": {split.name.lower(): count(documents.split == split) for split in Split},
            "given": {source.name: source.as_ for source in self._sources if source.as_},
            "domains": {
                name: count(documents.domain == n) | self._text_quality(name) for n, name in enumerate(self.domains)
            },
            "space": asdict(self.space),
            "index": describe_index(self.path, self.snapshot["edition"], self.concepts),
        }

    def verify(self) -> None:
        for path, expected in self._whole.files(self.path).items():
            require_intact(path, expected)

    def _text_quality(self, domain: str) -> dict[str, Any]:
        """The share of unknown tokens is absent unless all of the domain's were counted."""
        shards = [s for source in self._sources if source.domain == domain for s in source.shards if s.concepts]
        quality: dict[str, Any] = {}
        if all(shard.tokens for shard in shards):
            quality["unknown_token_share"] = sum(s.unknown_tokens for s in shards) / sum(s.tokens for s in shards)
        if without_text := sum(shard.without_text for shard in shards):
            quality["without_text"] = without_text
        return quality

    @cached_property
    def _index(self) -> "ExactIndex | CompressedIndex":
        from data_prep.index import CompressedIndex, ExactIndex  # training never searches, and so never loads FAISS

        if is_exact(self.concepts):
            return ExactIndex(self)
        return CompressedIndex(self, places(self.path, self.snapshot["edition"]))
