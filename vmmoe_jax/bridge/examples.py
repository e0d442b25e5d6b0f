"""The concepts that a decoder learns from, and those that it is checked on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
from jaxtyping import Int

from data_prep.dataset import Dataset
from data_prep.encoder import batches_by_length

_TOKENISED_AT_ONCE = 4_096


@dataclass(frozen=True)
class Examples:
    ids: Int[np.ndarray, " n"]
    tokens: list[Int[np.ndarray, " _"]]
    too_long: int  # concepts that were left out, since none is cut

    @classmethod
    def of(cls, dataset: Dataset, ids: Int[np.ndarray, " n"], tokenizer: Any, *, max_tokens: int) -> "Examples":
        tokens = []
        for start in range(0, len(ids), _TOKENISED_AT_ONCE):
            texts = dataset.texts(ids[start : start + _TOKENISED_AT_ONCE])
            tokens += [np.array(row, np.int32) for row in tokenizer(texts, verbose=False).input_ids]
        kept = [number for number, row in enumerate(tokens) if len(row) <= max_tokens]
        return cls(ids[kept], [tokens[number] for number in kept], len(ids) - len(kept))

    def __len__(self) -> int:
        return len(self.ids)

    def epoch(self, batch_tokens: int, rng: np.random.Generator) -> list[Int[np.ndarray, " _"]]:
        """Every example once, among others of its length, so that next to nothing is padding."""
        order = rng.permutation(len(self))
        lengths = np.array([len(self.tokens[row]) for row in order])
        batches = [order[rows] for rows in batches_by_length(lengths, batch_tokens)]
        return [batches[number] for number in rng.permutation(len(batches))]

    def batches(self, batch_tokens: int, *, seed: int, skip: int) -> Iterator[Int[np.ndarray, " _"]]:
        """Endless, and a function of the seed alone, so resuming needs only the step."""
        epochs = (self.epoch(batch_tokens, np.random.default_rng([seed, number])) for number in count())
        return islice((batch for epoch in epochs for batch in epoch), skip, None)
