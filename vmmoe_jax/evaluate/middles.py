"""Given only an opening and an ending, how well the hidden concepts between them are ranked."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Float, Float32

from data_prep.statistics import Statistics
from vmmoe_jax import metrics
from vmmoe_jax.evaluate.baselines import SHRINKAGES, cosine_scorer
from vmmoe_jax.evaluate.comparison import compare
from vmmoe_jax.evaluate.markov import MarkovBridge
from vmmoe_jax.evaluate.pool import Pool
from vmmoe_jax.evaluate.scoring import require_finite
from vmmoe_jax.infer.model import Model

OPENINGS, MIDDLE = (1, 4), 4  # in concepts
_DECAYS = (0.5, 0.8)  # of the opening's average
_REACHES = (0.5, 0.75, 1.0)  # how far along the way to the ending the line is followed

Ranks = Float[np.ndarray, "spans steps"]  # reciprocal
Guess = Callable[["Spans"], Float32[np.ndarray, "spans steps width"]]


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
        """The given concepts are no rivals. The rest of the middle is."""
        texts, ranks = self.pool.candidate[self.rows], []
        for step, scores in enumerate(scores_by_step):
            require_finite(scores, "a guess at a middle gave a score")
            rivals = np.ones(scores.shape, bool)
            np.put_along_axis(rivals, texts[:, [*range(self.opening), self.opening + step, -1]], False, axis=1)
            ranks.append(metrics.rank(scores[np.arange(len(self)), texts[:, self.opening + step]], scores, rivals))
        return 1 / np.column_stack(ranks)


class Middles:
    """One domain's spans, and the baselines' ranks on them. Those are fitted on `training` and tuned on `tuning`."""

    def __init__(self, spans: Spans, tuning: Spans, training: Pool, chains: list[MarkovBridge]) -> None:
        self.spans, self._tuning, self._chains = spans, tuning, chains
        statistics = Statistics.of([training.vectors], training.vectors.shape[1])
        self._scorer = cache(lambda pool, shrinkage: cosine_scorer(pool.candidates, statistics, shrinkage))

    def measure(self, model: Model, domain: str | None, rng: np.random.Generator) -> dict[str, Any]:
        ranks = {
            "with_ending": self._of_model(model, domain, self.spans.endings),
            "forward_only": self._of_model(model, domain, None),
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

    def _of_model(self, model: Model, domain: str | None, endings: np.ndarray | None) -> Ranks:
        """No true middle concept is fed back. The model reads on from its own expectation of each."""
        follower = model.follow(self.spans.openings, MIDDLE, ending=endings, domain=domain)
        forecasts = [next(follower)]
        while len(forecasts) < MIDDLE:
            forecasts.append(follower.send(np.asarray(forecasts[-1].expected)[:, 0]))
        scorer = model.scorer(self.spans.pool.candidates)
        return self.spans.reciprocal_ranks(scorer(forecast.queries()) for forecast in forecasts)

    @cached_property
    def _baselines(self) -> dict[str, Ranks]:
        return {
            "interpolation": self._best([_interpolation(*setting) for setting in product(_DECAYS, _REACHES)]),
            "markov_bridge": self._best([_bridged(chain) for chain in self._chains]),
        }

    def _best(self, guesses: list[Guess]) -> Ranks:
        def ranks(spans: Spans, guess: Guess, shrinkage: float | None) -> Ranks:
            return spans.reciprocal_ranks(map(self._scorer(spans.pool, shrinkage), guess(spans).swapaxes(0, 1)))

        # One choice after the other, which costs half of trying every pair.
        middling, tuning = guesses[len(guesses) // 2], self._tuning
        if not tuning:
            return ranks(self.spans, middling, SHRINKAGES[-1])
        shrinkage = max(SHRINKAGES, key=lambda option: ranks(tuning, middling, option).mean())
        return ranks(self.spans, max(guesses, key=lambda option: ranks(tuning, option, shrinkage).mean()), shrinkage)


def _bridged(chain: MarkovBridge) -> Guess:
    return lambda spans: chain.between(spans.openings[:, -1], spans.endings, MIDDLE)


def _interpolation(decay: float, reach: float) -> Guess:
    def guess(spans: Spans) -> np.ndarray:
        start = np.average(spans.openings, axis=1, weights=decay ** np.arange(spans.opening)[::-1])
        along = reach * np.arange(1, MIDDLE + 1)[:, None] / (MIDDLE + 1)
        return ((1 - along) * start[:, None] + along * spans.endings[:, None]).astype(np.float32)

    return guess
