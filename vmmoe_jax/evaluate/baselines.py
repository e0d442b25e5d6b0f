"""The predictors that a model has to beat, each at its best setting for each metric."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from jaxtyping import Float32, Int

from data_prep.statistics import Statistics
from vmmoe_jax import metrics
from vmmoe_jax.evaluate.linear import FEATURE_DECAYS, Moments, moving_average
from vmmoe_jax.evaluate.pool import Pool
from vmmoe_jax.evaluate.scoring import CLOSENESS_METRICS, METRICS, RANKING_METRICS, Figures, Scorer, closeness, ranking

TUNING_POSITIONS = 3_000
DECAYS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.97)
PENALTIES = (0.01, 0.04, 0.2, 1.0, 5.0)
SHRINKAGES = (None, 0.1, 0.5)


@dataclass(frozen=True)
class Setting:
    shrinkage: float | None = None  # of the whitening; None for no whitening
    decay: float | None = None  # for a moving average
    penalty: float | None = None  # for ridge; with neither of the two, the prediction is the mean


GRIDS = {
    "mean": [Setting()],  # whitening centres it, which leaves no direction to rank by
    "copy_last": [Setting(shrinkage, decay=0.0) for shrinkage in SHRINKAGES],
    "ema": [Setting(shrinkage, decay=decay) for shrinkage in SHRINKAGES for decay in DECAYS],
    "ridge": [Setting(shrinkage, penalty=penalty) for shrinkage in SHRINKAGES for penalty in PENALTIES],
}

Choices: TypeAlias = dict[str, dict[str, Setting]]  # by baseline, then by metric


class Baselines:
    """Every setting of every baseline, fitted to one sample of training windows."""

    def __init__(self, moments: Moments) -> None:
        # The sample's own statistics: those of a data set that mixes domains make weaker baselines for each.
        self._statistics, self._mean = moments.targets, moments.targets.mean.astype(np.float32)
        whitening = {
            shrinkage: np.eye(len(self._mean)) if shrinkage is None else moments.targets.whitening(shrinkage)
            for shrinkage in SHRINKAGES
        }
        self._ridge = cache(lambda shrinkage, penalty: moments.ridge(whitening[shrinkage], penalty))

    def tune(self, validation: Pool, rng: np.random.Generator) -> Choices:
        """The best settings for a sample of the pool's positions, ranked against all of its candidates."""
        rows = np.sort(rng.permutation(validation.positions)[:TUNING_POSITIONS])
        trial = self._trial(validation, rows)

        def best(grid: Sequence[Setting], metric: str) -> Setting:
            return max(grid, key=lambda setting: trial(setting, metric).mean())

        return {name: {metric: best(grid, metric) for metric in METRICS} for name, grid in GRIDS.items()}

    def measure(self, pool: Pool, choices: Choices) -> dict[str, Figures]:
        trial = self._trial(pool, pool.positions)
        return {
            name: {metric: trial(setting, metric) for metric, setting in chosen.items()}
            for name, chosen in choices.items()
        }

    def _trial(self, pool: Pool, rows: Int[np.ndarray, " n"]) -> Callable[[Setting, str], np.ndarray]:
        """Gives a setting's figures for a metric at `rows`. Costly steps run when first needed, and only then."""
        average = cache(lambda decay: moving_average(pool.vectors, pool.lengths, decay)[rows])
        scorer = cache(lambda shrinkage: cosine_scorer(pool.candidates, self._statistics, shrinkage))

        def predict(setting: Setting) -> Float32[np.ndarray, "n width"]:
            if setting.decay is not None:
                return average(setting.decay)
            if setting.penalty is not None:
                weights, bias = self._ridge(setting.shrinkage, setting.penalty)
                return np.hstack([average(decay) for decay in FEATURE_DECAYS]) @ weights + bias
            return np.broadcast_to(self._mean, (len(rows), len(self._mean)))

        @cache
        def figures(setting: Setting, kind: tuple[str, ...]) -> Figures:
            if kind == CLOSENESS_METRICS:
                return closeness(pool, rows, predict(setting), who="a baseline")
            score = scorer(setting.shrinkage)
            return ranking(
                pool, rows, predict(setting), _constant(score) if setting == Setting() else score, who="a baseline"
            )

        return lambda setting, metric: figures(
            setting, CLOSENESS_METRICS if metric in CLOSENESS_METRICS else RANKING_METRICS
        )[metric]


def cosine_scorer(candidates: np.ndarray, statistics: Statistics, shrinkage: float | None) -> Scorer:
    """Orders candidates by their cosine to a raw prediction, after both are centred and whitened if asked."""
    if shrinkage is None:
        keys = metrics.unit(candidates)
        return lambda predictions: predictions @ keys.T
    mean, whitening = statistics.mean.astype(np.float32), statistics.whitening(shrinkage).astype(np.float32)
    keys = metrics.unit((candidates - mean) @ whitening)
    return lambda predictions: (predictions - mean) @ whitening @ keys.T


def _constant(scorer: Scorer) -> Scorer:
    """For queries that are all the same, one row of scores serves."""
    return lambda queries: np.repeat(scorer(queries[:1]), len(queries), axis=0)
