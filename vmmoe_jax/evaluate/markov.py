"""The exact baseline between a start and an ending: a Markov chain over k-means states, pinned at both ends."""

import faiss
import numpy as np
from jaxtyping import Float, Float32, Int

from vmmoe_jax.evaluate.pool import Pool
from vmmoe_jax.metrics import unit

STATES = (64, 512)  # to choose between
_LEAST_A_STATE = 40  # concepts


def bridge(
    transitions: Float[np.ndarray, "states states"],
    first: Int[np.ndarray, " n"],
    last: Int[np.ndarray, " n"],
    span: int,
) -> Float[np.ndarray, "n between states"]:
    """`p(x_t = k | x_0 = i, x_T = j) = P^t[i,k] P^(T-t)[k,j] / P^T[i,j]` for `0 < t < T`, where `T` is `span`."""
    power = [np.linalg.matrix_power(transitions, t) for t in range(span + 1)]
    paths = np.stack([power[t][first] * power[span - t][:, last].T for t in range(1, span)], axis=1)
    return paths / power[span][first, last][:, None, None]


class MarkovBridge:
    def __init__(self, training: Pool, states: int) -> None:
        vectors = training.vectors
        count = min(max(len(vectors) // _LEAST_A_STATE, 1), states)
        self._means = faiss.Kmeans(vectors.shape[1], count, niter=10, spherical=True, min_points_per_centroid=1)
        self._means.train(unit(vectors))
        state = self._state(vectors)
        members = (state == np.arange(count)[:, None]).astype(np.float32)
        self._centres = members @ vectors / members.sum(1, keepdims=True).clip(min=1)
        counts = np.full(
            (count, count), 1 / count
        )  # one made-up step from each state, so that every ending can be reached
        np.add.at(counts, (state[training.positions], state[training.positions + 1]), 1)
        self._transitions = counts / counts.sum(1, keepdims=True)

    def between(self, starts: np.ndarray, endings: np.ndarray, steps: int) -> Float32[np.ndarray, "n steps width"]:
        """The expected vectors. Ranking by the states' chances alone would tie all the concepts of a state."""
        chances = bridge(self._transitions, self._state(starts), self._state(endings), steps + 1)
        return chances.astype(np.float32) @ self._centres

    def _state(self, vectors: np.ndarray) -> Int[np.ndarray, " n"]:
        return self._means.assign(unit(vectors))[1]
