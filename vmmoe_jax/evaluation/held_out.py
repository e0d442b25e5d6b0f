"""A split as evaluation sees it: without the documents that a model trained on, and beside real training data."""

import copy
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int, UInt64

from data_prep.dataset import Dataset, HashedText
from data_prep.errors import UserError
from data_prep.fingerprints import PASSAGE, copies_among, found_in
from data_prep.lineage import Corpus
from data_prep.splits import HELD_OUT_SHARE, Split
from vmmoe_jax.evaluation.pool import Pool, covering_pools, documents_of, domain_pool, domain_rng, draw_pool
from vmmoe_jax.inference.model import Model
from vmmoe_jax.training.run import Run

MOST_CHECKED = 500_000  # concepts of a domain's split: enough to fill a pool when nine in ten were trained on
_NO_SPLIT = 255
HELD_BYTES = 50_000_000  # of a corpus's hashes, which is a million and a half concepts


@dataclass(frozen=True)
class HeldOut:
    dataset: Dataset  # here a document that must not be scored is in no split
    training: Dataset  # on which the baselines are fitted and tuned
    split: Split = Split.VALIDATION
    seed: int = 0
    dropped: int = 0
    corpora: tuple[Corpus, ...] = ()  # all that the models are known to have trained on
    unknown: tuple[str, ...] = ()  # the models that trained on more
    whole: Container[str] = ()  # the domains that the user gave as this split

    @classmethod
    def of(cls, models: Mapping[str, Model], dataset: Dataset, split: Split, training: Dataset) -> "HeldOut":
        for name, model in models.items():
            model.space.require_same(dataset.space, ours=f"the model {name!r}", theirs=f"the data set {dataset.path}")
        dataset.space.require_same(training.space, ours=str(dataset.path), theirs=str(training.path))

        corpora: dict[str, Corpus] = {}
        for model in models.values():
            corpora |= model.lineage.corpora([dataset, training, *filter(None, [model.dataset])])
        corpora = {edition: _read_once(corpus) for edition, corpus in corpora.items()}
        unknown = tuple(name for name, model in models.items() if not corpora.keys() >= set(model.lineage.editions))

        checked = _sample(dataset, split)
        seen = np.zeros_like(checked)
        if corpora and checked.any():
            text = HashedText(*map(np.concatenate, zip(*dataset.hashed_text(checked), strict=True)))
            seen[checked] = np.any([_copied(text, dataset.documents.length[checked], c) for c in corpora.values()], 0)
        if seen.any() and (seen == checked).all():
            raise UserError(
                f"all {seen.sum():,} {split.name.lower()} documents of {dataset.path} were trained on, "
                "so nothing is left to score: give other text"
            )
        scored = _moved(dataset, (dataset.documents.split == split) & (seen | ~checked), _NO_SPLIT)
        overlap = int(seen.sum()), tuple(corpora.values()), unknown
        return cls(scored, _with_validation(training), split, 0, *overlap, dataset.given_as(split))

    def pools(self, domain: str) -> Iterator[Pool]:
        """One, unless the domain is to be scored whole and needs more."""
        if domain in self.whole:
            rng = domain_rng(self.seed, domain, self.split.name)
            yield from covering_pools(self.dataset, self.split, self.dataset.domains.index(domain), rng)
        elif pool := domain_pool(self.dataset, self.split, domain, self.seed):
            yield pool

    def fitted_on(self, domain: str) -> list[str]:
        """The domains of `training_documents`."""
        documents = self.training.documents
        numbers = documents.domain[np.searchsorted(documents.start, self.training_documents(domain)[0])]
        return [self.training.domains[number] for number in np.unique(numbers)]

    def fitting_pool(self, split: Split, domain: str) -> Pool | None:
        """From the training data. A domain that has too little of the split there borrows that of all domains."""
        own = domain_pool(self.training, split, domain, self.seed) if domain in self.training.domains else None
        return own or draw_pool(self.training, split, None, domain_rng(self.seed, domain, split.name))

    def training_documents(self, domain: str) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Starts and lengths, borrowed in the same way."""
        domains = self.training.domains
        own = documents_of(self.training, Split.TRAIN, domains.index(domain) if domain in domains else None)
        return own if len(own[0]) else documents_of(self.training, Split.TRAIN, None)

    def trained_on(self, hashes: UInt64[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Whether a model trained on concepts of these texts."""
        return found_in(hashes, (text.concepts for corpus in self.corpora for text in corpus()))


def _read_once(corpus: Corpus) -> Corpus:
    """It is searched three times. One of over `HELD_BYTES` is read again each time."""
    whole: list[HashedText] = []

    def read() -> Iterator[HashedText]:
        parts, size = list[HashedText](), 0
        for part in corpus():
            size += sum(array.nbytes for array in part)
            parts = [*parts, part] if size <= HELD_BYTES else []
            yield part
        whole[:] = parts

    return lambda: iter(whole) if whole else read()


def _copied(text: HashedText, lengths: Int[np.ndarray, " documents"], corpus: Corpus) -> Bool[np.ndarray, " documents"]:
    """Near-copies, and short documents in which half the steps from one concept to the next were trained on."""
    owners = np.repeat(np.arange(len(lengths)), lengths - 1)
    short = text.counts[owners] <= PASSAGE
    known = found_in(text.transitions[short], (part.transitions for part in corpus()))
    excerpts = 2 * np.bincount(owners[short][known], minlength=len(lengths)) >= np.maximum(lengths - 1, 1)
    return excerpts | copies_among(text.fingerprints, (part.fingerprints for part in corpus()))


def _sample(dataset: Dataset, split: Split) -> Bool[np.ndarray, " documents"]:
    """The split's documents, or a seeded sample of a very large domain that need not be scored whole."""
    documents, chosen = dataset.documents, np.zeros(len(dataset.documents), bool)
    for number, domain in enumerate(dataset.domains):
        own = np.flatnonzero((documents.split == split) & (documents.domain == number))
        if domain not in dataset.given_as(split):
            own = domain_rng(0, domain, "checked").permutation(own)
            own = own[np.cumsum(documents.length[own], dtype=np.int64) - documents.length[own] < MOST_CHECKED]
        chosen[own] = True
    return chosen


def _moved(dataset: Dataset, documents: Bool[np.ndarray, " documents"], split: int) -> Dataset:
    view = copy.copy(dataset)
    view.documents = replace(dataset.documents, split=np.where(documents, np.uint8(split), dataset.documents.split))
    return view


def _with_validation(training: Dataset) -> Dataset:
    """In a domain that has none, a tenth of training stands in. Tuned on what it was fitted on, ridge would overfit."""
    splits, domains = training.documents.split, training.documents.domain
    lacking = (splits == Split.TRAIN) & ~np.isin(domains, domains[splits == Split.VALIDATION])
    return _moved(training, lacking & (np.cumsum(lacking) % round(1 / HELD_OUT_SHARE) == 2), Split.VALIDATION)


def training_data(model: Model, dataset: Dataset) -> Dataset:
    """The evaluated data set, unless it is a test set alone. Then the first model's own."""
    for known in filter(None, (dataset, model.dataset)):
        if (known.documents.split == Split.TRAIN).any():
            return known
    if isinstance(model.stored, Run) and model.stored.data.exists():
        return model.stored.dataset()
    raise UserError(
        f"{dataset.path} has no training documents to fit the baselines on: "
        "name the model's training data with --train-data (train_data= in Python)"
    )
