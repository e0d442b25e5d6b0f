"""Real concepts that a vector can be matched to: a whole data set, or the sample that a bundle carries."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.splits import Split


class Bank(Protocol):
    def nearest(self, queries: Float[np.ndarray, "n width"], k: int) -> Int[np.ndarray, "n k"]:
        """Ids by falling cosine, then -1 where the bank has too few."""
        ...

    def vectors(self, ids: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n width"]: ...

    def texts(self, ids: Int[np.ndarray, " n"]) -> list[str]: ...


class DatasetBank:
    def __init__(self, dataset: Dataset, *, training_only: bool = False) -> None:
        self.dataset, self.training_only = dataset, training_only

    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        return self.dataset.nearest(queries, k, training_only=self.training_only)[0]

    def vectors(self, ids: np.ndarray) -> np.ndarray:
        return self.dataset.vectors(ids, 1)

    def texts(self, ids: np.ndarray) -> list[str]:
        return self.dataset.texts(ids)


class SampledBank:
    def __init__(self, vectors: Float[np.ndarray, "n width"], texts: Sequence[str]) -> None:
        import faiss

        from data_prep.index import unit

        self.stored_vectors, self.stored_texts = vectors, list(texts)
        self._index = faiss.IndexFlatIP(vectors.shape[1])
        self._index.add(unit(vectors))

    @classmethod
    def of(cls, dataset: Dataset, count: int, *, seed: int = 0) -> "SampledBank":
        """Up to `count` training concepts, in no order, so that documents cannot be read back out."""
        if count < 0:
            raise UserError(f"--bank cannot be negative, and is {count}")
        ids = dataset.sample(Split.TRAIN, count, seed=seed)
        pieces = np.array_split(ids, len(ids) // 1024 + 1)  # each vector brings its whole record into memory
        texts = [text for piece in pieces for text in dataset.texts(piece)]
        return cls(np.concatenate([dataset.vectors(piece, 1) for piece in pieces]), texts)

    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        return self._index.search(queries, k)[1]

    def vectors(self, ids: np.ndarray) -> np.ndarray:
        return self.stored_vectors[ids]

    def texts(self, ids: np.ndarray) -> list[str]:
        return [self.stored_texts[i] for i in ids]
