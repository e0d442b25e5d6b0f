"""A data set whose splits a test chooses, and a model whose skill it chooses."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from data_prep.space import Space
from data_prep.splits import Split
from data_prep.statistics import Statistics
from vmmoe_jax.config import ModelConfig
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.evaluation.summary import rank_and_sample
from vmmoe_jax.metrics import unit

WIDTH = 12
SPACE = Space("fake", "0", "mean", dense=False, normalized=False, max_tokens=32, width=WIDTH)


class ChosenSplits:
    """Each domain is its training, validation and test documents. Equal vectors stand for equal texts."""

    path, space = Path("data"), SPACE

    def __init__(self, **domains):
        listed = [
            (document, domain, split)
            for domain, splits in enumerate(domains.values())
            for split, documents in zip(Split, splits, strict=True)
            for document in documents
        ]
        documents, domain, split = zip(*listed, strict=True)
        length = np.array([len(document) for document in documents])
        self.domains, self.concepts_read = tuple(domains), 0
        self.documents = SimpleNamespace(
            start=np.cumsum(length) - length, length=length, domain=np.array(domain), split=np.array(split)
        )
        self._vectors = np.concatenate(documents).astype(np.float16)
        self._hashes = np.array([zlib.crc32(vector.tobytes()) for vector in self._vectors], np.uint64)
        self._training = np.repeat(split, length) == Split.TRAIN
        self.statistics = Statistics.of([self._vectors[self._training]], self._vectors.shape[1])

    def _ids(self, starts, lengths):
        return np.concatenate([np.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)])

    def vectors(self, starts, lengths):
        self.concepts_read += sum(lengths)
        return self._vectors[self._ids(starts, lengths)]

    def roles(self, starts, lengths):
        return np.zeros(sum(lengths), np.uint8)

    def text_hashes(self, starts, lengths):
        return self._hashes[self._ids(starts, lengths)]

    def training_text(self):
        yield SimpleNamespace(concepts=self._hashes[self._training])


@dataclass
class FakeModel:
    """Predicts by a function of each document, and ranks by cosine."""

    predict: object
    space: Space = SPACE
    domains: tuple = ()
    step: int = 7
    shortlist: None = None
    config: ModelConfig = field(default_factory=lambda: ModelConfig(experts=4))
    tags_given: list = field(default_factory=list)

    def read_documents(self, documents, *, domain=None, roles=None):
        self.tags_given.append(domain)
        predictions = np.concatenate([self.predict(document) for document in documents])
        # The first layer sends everything to one expert. The second uses two, which differ between documents.
        usage = [[[4, 0, 0, 0], np.roll([2, 2, 0, 0], 2 * number)] for number in range(len(documents))]
        return SimpleNamespace(predictions=predictions, queries=predictions, expert_usage=np.array(usage))

    def scorer(self, candidates, *, shortlist):
        return lambda queries: queries @ unit(candidates).T


def oracle(document):
    return np.roll(document, -1, axis=0)


def copy_last(document):
    return document


def topics(count, seed, length=8):
    """Concepts scattered about their document's topic, which a long average finds best."""
    rng = np.random.default_rng(seed)
    return list(rng.normal(size=(count, 1, WIDTH)) + rng.normal(size=(count, length, WIDTH)))


def rotations(count, seed, length=8):
    """Each concept is the last with its coordinates shifted, plus noise, which only ridge can follow."""
    rng = np.random.default_rng(seed)
    first = rng.normal(size=(count, WIDTH))
    shifted = np.stack([np.roll(first, t, axis=1) for t in range(length)], axis=1)
    return list(shifted + 0.1 * rng.normal(size=shifted.shape))


def three_splits(make, seed=0):
    return make(100, seed), make(20, seed + 1), make(20, seed + 2)


def evaluate(models, dataset, **options):
    return rank_and_sample(models, HeldOut(dataset, dataset, corpora=(dataset.training_text,), **options))[0]
