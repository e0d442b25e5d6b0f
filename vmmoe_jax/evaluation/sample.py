"""The few positions that are turned back into text, with all that scoring them needs once the data set is gone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Float32, Int

from data_prep.dataset import Dataset
from data_prep.space import Space
from vmmoe_jax import metrics
from vmmoe_jax.evaluation.pool import Pool
from vmmoe_jax.evaluation.ranking import blocks

CONTEXT_CONCEPTS = 8

# A *system* is a line of the text tables: each model in turn, then these two.
CEILING, FLOOR = -2, -1


@dataclass(frozen=True)
class Position:
    domain: str
    context: list[str]  # its last few concepts
    reference: str  # the true next concept
    shuffled: str  # another concept of the domain, which a judge should like less
    vectors: Float32[np.ndarray, "systems width"]  # the predictions, the true vector, the previous concept's
    contrastive_accuracy: list[float]  # by system
    context_cosine: list[float]  # by system: the highest to any concept read so far


@dataclass(frozen=True)
class Sample:
    """In random order, so its first positions are a fair sample too."""

    space: Space
    typical_norm: float
    models: list[str]
    positions: list[Position]

    @property
    def vectors(self) -> Float32[np.ndarray, "systems positions width"]:
        return np.stack([position.vectors for position in self.positions], axis=1)

    def by_system(self, values: Sequence[Any]) -> dict[str, Any]:
        """One value for each system, laid out as the JSON has them."""
        models = dict(zip(self.models, values[:CEILING], strict=True))
        return {"models": models, "ceiling": values[CEILING], "floor": values[FLOOR]}


def positions_at(
    rows: Int[np.ndarray, " n"],
    predictions: Sequence[Float32[np.ndarray, "n width"]],
    pool: Pool,
    dataset: Dataset,
    domain: str,
) -> list[Position]:
    """`predictions` holds each model's, made at these rows of the pool."""
    ids = pool.ids
    id_of_candidate = ids[pool.first_rows]
    vectors = np.stack([*predictions, pool.vectors[rows + 1], pool.vectors[rows]], axis=1)
    accuracy = np.column_stack([_contrastive_accuracy(pool, rows, own) for own in vectors.swapaxes(0, 1)])
    directions = metrics.unit(pool.vectors)
    positions = []
    for row, own, accurate in zip(rows, vectors, accuracy, strict=True):
        first = pool.bounds[pool.document[row]]
        wanted = [*ids[max(first, row + 1 - CONTEXT_CONCEPTS) : row + 2], id_of_candidate[pool.distractors[row + 1, 0]]]
        *context, reference, shuffled = dataset.texts(wanted)
        context_cosine = (directions[first : row + 1] @ metrics.unit(own).T).max(0)
        positions.append(
            Position(domain, context, reference, shuffled, own, accurate.tolist(), context_cosine.tolist())
        )
    return positions


def _contrastive_accuracy(
    pool: Pool, rows: Int[np.ndarray, " n"], vectors: Float32[np.ndarray, "n width"]
) -> Float[np.ndarray, " n"]:
    """The share of the pool's texts further from each vector than its target is, the target's neighbours aside."""
    candidates = pool.candidates
    squares = (candidates**2).sum(-1)
    last = pool.bounds[pool.document[rows] + 1] - 1
    aside = pool.candidate[np.column_stack([rows, rows + 1, np.minimum(rows + 2, last)])]
    accuracy = np.empty(len(rows))
    for block in blocks(len(rows)):
        distances = squares - 2 * vectors[block] @ candidates.T  # squared, less a constant for each vector
        negatives = np.ones(distances.shape, bool)
        np.put_along_axis(negatives, aside[block], False, axis=1)
        further = distances > np.take_along_axis(distances, aside[block, 1:2], axis=1)
        accuracy[block] = further.mean(1, where=negatives)
    return accuracy
