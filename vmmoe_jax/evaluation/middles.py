"""Given only an opening and an ending, how well the hidden concepts between them are ranked."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Float32, Int

from data_prep.statistics import Statistics
from vmmoe_jax.evaluation.baselines import SHRINKAGES, cosine_scorer
from vmmoe_jax.evaluation.pool import Pool
from vmmoe_jax.evaluation.ranking import Scorer, blocks, compare, ranks_among, require_finite
from vmmoe_jax.inference.model import Model
from vmmoe_jax.inference.products import products_with
from vmmoe_jax.metrics import unit

STATES = (64, 512)  # to choose between
_LEAST_A_STATE = 40  # concepts
_KMEANS_ROUNDS = 10
_AT_ONCE = 2048  # concepts
OPENINGS, MIDDLE = (1, 4), 4  # in concepts
_DECAYS = (0.5, 0.8)  # of the opening's average
_REACHES = (0.5, 0.75, 1.0)  # how far along the way to the ending the line is followed

Ranks = Float[np.ndarray, "spans steps"]  # reciprocal
Guess = Callable[["Spans"], Float32[np.ndarray, "spans steps width"]]


def bridge(
    transitions: Float[np.ndarray, "states states"],
    first: Int[np.ndarray, " n"],
    last: Int[np.ndarray, " n"],
    span: int,
) -> Float[np.ndarray, "n between states"]:
    """`p(x_t = k | x_0 = i, x_T = j) = P^t[i,k] P^(T-t)[k,j] / P^T[i,j]` for `0 < t < T`, where `T` is `span`."""
    forward, backward = [transitions[first]], [transitions.T[last]]
    for _ in range(span - 2):
        forward.append(forward[-1] @ transitions)
        backward.append(backward[-1] @ transitions.T)
    paths = np.stack(forward, axis=1) * np.stack(backward[::-1], axis=1)
    return paths / paths.sum(-1, keepdims=True)


def spherical_kmeans(points: Float32[np.ndarray, "n width"], count: int) -> Float32[np.ndarray, "count width"]:
    """Lloyd's algorithm on unit vectors. FAISS's takes over twice as long, having no bf16 product."""
    means = points[np.random.default_rng(0).choice(len(points), count, replace=False)]
    for _ in range(_KMEANS_ROUNDS):
        members = _members(_nearest(points, means), count)
        means = np.where(members.sum(1)[:, None] > 0, unit(members @ points), means)
    return means


def _nearest(
    points: Float32[np.ndarray, "n width"], means: Float32[np.ndarray, "count width"]
) -> Int[np.ndarray, " n"]:
    cosines = products_with(means, rough=True)
    return np.concatenate([cosines(points[block]).argmax(1) for block in blocks(len(points), _AT_ONCE)])


def _members(state: Int[np.ndarray, " n"], count: int) -> scipy.sparse.csc_array:
    return scipy.sparse.csc_array(
        (np.ones(len(state), np.float32), state, np.arange(len(state) + 1)), (count, len(state))
    )


class MarkovBridge:
    def __init__(self, training: Pool, states: int) -> None:
        vectors = training.vectors
        count = min(max(len(vectors) // _LEAST_A_STATE, 1), states)
        self._means = spherical_kmeans(unit(vectors), count)
        members = _members(state := self._state(vectors), count)
        self._centres = members @ vectors / members.sum(1)[:, None].clip(min=1)
        # One made-up step from each state, so that every ending can be reached.
        counts = np.full((count, count), 1 / count)
        np.add.at(counts, (state[training.positions], state[training.positions + 1]), 1)
        self._transitions = counts / counts.sum(1, keepdims=True)

    def between(self, starts: np.ndarray, endings: np.ndarray, steps: int) -> Float32[np.ndarray, "n steps width"]:
        """The expected vectors. Ranking by the states' chances alone would tie all the concepts of a state."""
        chances = bridge(self._transitions, self._state(starts), self._state(endings), steps + 1)
        return chances.astype(np.float32) @ self._centres

    def _state(self, vectors: np.ndarray) -> Int[np.ndarray, " n"]:
        return _nearest(unit(vectors), self._means)


class Spans:
    """Stretches of a pool's documents that do not overlap: an opening, a middle, and one concept as the ending."""

    def __init__(self, pool: Pool, opening: int, most: int, rng: np.random.Generator) -> None:
        self.opening, size = opening, opening + MIDDLE + 1
        place = np.arange(len(pool.document)) - pool.bounds[pool.document]
        firsts = np.flatnonzero((place % size == 0) & (place + size <= pool.lengths[pool.document]))
        self.pool, self.rows = pool, np.sort(rng.permutation(firsts)[:most])[:, None] + np.arange(size)
        self.openings, self.endings = pool.vectors[self.rows[:, :opening]], pool.vectors[self.rows[:, -1]]

    def __len__(self) -> int:
        return len(self.rows)

    def reciprocal_ranks(self, scores_by_step: Iterable[Float32[np.ndarray, "spans candidates"]]) -> Ranks:
        """The given concepts are no negatives. The rest of the middle is."""
        texts, ranks = self.pool.candidate[self.rows], []
        for step, scores in enumerate(scores_by_step):
            negatives = np.ones(scores.shape, bool)
            np.put_along_axis(negatives, texts[:, [*range(self.opening), self.opening + step, -1]], False, axis=1)
            ranks.append(
                ranks_among(scores, texts[:, self.opening + step], negatives, what="a guess at a middle gave a score")
            )
        return 1 / np.column_stack(ranks)


class Fitted:
    """What the baselines learn from one domain's training pool."""

    def __init__(self, training: Pool) -> None:
        self.chains = [MarkovBridge(training, states) for states in STATES]
        vectors = training.vectors
        statistics = Statistics.of((vectors[block] for block in blocks(len(vectors), _AT_ONCE)), vectors.shape[1])
        self.scorer: Callable[[Pool, float | None], Scorer] = cache(
            lambda pool, shrinkage: cosine_scorer(pool.candidates, statistics, shrinkage)
        )


class Middles:
    """One domain's spans, and the baselines' ranks on them. Those are tuned on `tuning`."""

    def __init__(self, spans: Spans, tuning: Spans, fitted: Fitted) -> None:
        self.spans, self._tuning, self._fitted = spans, tuning, fitted

    def measure(self, model: Model, domain: str | None, scorer: Scorer, rng: np.random.Generator) -> dict[str, Any]:
        """`scorer` is the model's, for the candidates of the spans' pool."""
        ranks = {
            "with_ending": self._of_model(model, domain, scorer, self.spans.endings),
            "forward_only": self._of_model(model, domain, scorer, None),
            **self._baselines,
        }
        figures = {name: {"mrr": of_spans.mean(1)} for name, of_spans in ranks.items()}
        counts = np.unique(self.spans.pool.document[self.spans.rows[:, 0]], return_counts=True)[1]
        ours = figures.pop("with_ending")
        return {
            "opening": self.spans.opening,
            "spans": len(self.spans),
            "mrr": {name: float(of_spans.mean()) for name, of_spans in ranks.items()},
            "against": {name: compare(ours, theirs, counts, rng)["mrr"] for name, theirs in figures.items()},
        }

    def _of_model(self, model: Model, domain: str | None, scorer: Scorer, endings: np.ndarray | None) -> Ranks:
        """No true middle concept is fed back. The model reads on from its own expectation of each."""
        roles = self.spans.pool.roles[self.spans.rows[:, :-1]]
        state = model.init_cache(self.spans.opening + MIDDLE, ending=endings, domain=domain, roles=roles)
        # The opening goes in a concept at a time, so that openings of every length share their compiled programs.
        for place in range(self.spans.opening - 1):
            state, _ = model.decode_step(state, self.spans.openings[:, place, None])
        x, queries = self.spans.openings[:, -1:], []
        for _ in range(MIDDLE):
            state, prediction = model.decode_step(state, x)
            x = np.asarray(prediction.expected)
            require_finite(x, "the model predicted a vector")
            queries.append(prediction.queries())
        return self.spans.reciprocal_ranks(map(scorer, queries))

    @cached_property
    def _baselines(self) -> dict[str, Ranks]:
        return {
            "interpolation": self._best([_interpolation(*setting) for setting in product(_DECAYS, _REACHES)]),
            "markov_bridge": self._best([_bridged(chain) for chain in self._fitted.chains]),
        }

    def _best(self, guesses: list[Guess]) -> Ranks:
        @cache
        def ranks(spans: Spans, guess: Guess, shrinkage: float | None) -> Ranks:
            return spans.reciprocal_ranks(map(self._fitted.scorer(spans.pool, shrinkage), guess(spans).swapaxes(0, 1)))

        # One choice after the other, which costs half of trying every pair.
        middling, tuning = guesses[len(guesses) // 2], self._tuning
        if not tuning:
            return ranks(self.spans, middling, SHRINKAGES[-1])
        shrinkage = max(SHRINKAGES, key=lambda option: ranks(tuning, middling, option).mean())
        return ranks(self.spans, max(guesses, key=lambda option: ranks(tuning, option, shrinkage).mean()), shrinkage)


def _bridged(chain: MarkovBridge) -> Guess:
    return cache(lambda spans: chain.between(spans.openings[:, -1], spans.endings, MIDDLE))


def _interpolation(decay: float, reach: float) -> Guess:
    def guess(spans: Spans) -> np.ndarray:
        start = np.average(spans.openings, axis=1, weights=decay ** np.arange(spans.opening)[::-1])
        along = reach * np.arange(1, MIDDLE + 1)[:, None] / (MIDDLE + 1)
        return ((1 - along) * start[:, None] + along * spans.endings[:, None]).astype(np.float32)

    return guess
