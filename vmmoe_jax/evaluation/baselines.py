"""The predictors that a model has to beat, each at its best setting for each metric."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from jaxtyping import Float, Float32, Int

from data_prep.dataset import Dataset
from data_prep.statistics import Statistics
from vmmoe_jax import metrics
from vmmoe_jax.evaluation.pool import Pool, rows_with_target
from vmmoe_jax.evaluation.ranking import CLOSENESS_METRICS, METRICS, Figures, Scorer, closeness, ranking
from vmmoe_jax.registry import BASELINES

TUNING_POSITIONS = 3_000
DECAYS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.97)
PENALTIES = (0.01, 0.04, 0.2, 1.0, 5.0)
SHRINKAGES = (None, 0.1, 0.5)
FEATURE_DECAYS = (0.0, 0.5, 0.9)  # a decay of zero is the last concept
SAMPLE_CONCEPTS = 150_000
WINDOW = 256
CONCEPTS_AT_ONCE = 8_192

Vectors: TypeAlias = Float32[np.ndarray, "n width"]
Setting: TypeAlias = Mapping[str, Any]  # an entry of a baseline's grid, and the whitening's `shrinkage`
Choices: TypeAlias = dict[str, dict[str, Setting]]  # by baseline, then by metric


class TrainingSplit(NamedTuple):
    """One domain's training documents, and the moments of a sample of them."""

    dataset: Dataset
    starts: Int[np.ndarray, " documents"]
    lengths: Int[np.ndarray, " documents"]
    moments: "Moments"


class Contexts:
    """The positions to predict at: `rows` of `vectors`, which holds documents of these `lengths` end to end."""

    def __init__(self, pool: Pool, rows: Int[np.ndarray, " n"]) -> None:
        self.vectors, self.lengths, self.rows = pool.vectors, pool.lengths, rows
        self.moving_average = cache(lambda decay: moving_average(pool.vectors, pool.lengths, decay)[rows])


class Baseline(Protocol):
    """It is made as `Baseline(training_split)`. Each entry of its grid is tried with each whitening."""

    grid: Sequence[Setting]

    def predict(self, contexts: Contexts, setting: Setting) -> Vectors: ...


class Mean:
    grid: Sequence[Setting] = ({},)
    constant = True  # whitening would centre it, which leaves no direction to rank by

    def __init__(self, training: TrainingSplit) -> None:
        self.mean = training.moments.targets.mean.astype(np.float32)

    def predict(self, contexts: Contexts, setting: Setting) -> Vectors:
        return np.broadcast_to(self.mean, (len(contexts.rows), len(self.mean)))


class EMA:
    grid: Sequence[Setting] = tuple({"decay": decay} for decay in DECAYS)

    def __init__(self, training: TrainingSplit) -> None:
        pass

    def predict(self, contexts: Contexts, setting: Setting) -> Vectors:
        return contexts.moving_average(setting["decay"])


class CopyLast(EMA):
    grid = ({"decay": 0.0},)


class Ridge:
    grid: Sequence[Setting] = tuple({"penalty": penalty} for penalty in PENALTIES)

    def __init__(self, training: TrainingSplit) -> None:
        moments, targets = training.moments, training.moments.targets
        whitening = cache(lambda shrink: np.eye(len(targets.mean)) if shrink is None else targets.whitening(shrink))
        self._fit = cache(lambda shrinkage, penalty: moments.ridge(whitening(shrinkage), penalty))

    def predict(self, contexts: Contexts, setting: Setting) -> Vectors:
        weights, bias = self._fit(setting["shrinkage"], setting["penalty"])
        return np.hstack([contexts.moving_average(decay) for decay in FEATURE_DECAYS]) @ weights + bias


class Baselines:
    """Every registered baseline, fitted to one domain."""

    def __init__(self, training: TrainingSplit) -> None:
        # The sample's own statistics: those of a data set that mixes domains make weaker baselines for each.
        self._statistics = training.moments.targets
        self._fitted: dict[str, Baseline] = {name: BASELINES[name](training) for name in BASELINES.names()}

    def tune(self, validation: Pool, rng: np.random.Generator) -> Choices:
        """The best settings for a sample of the pool's positions, ranked against all of its candidates."""
        trial = self._trial(validation, np.sort(rng.permutation(validation.positions)[:TUNING_POSITIONS]))

        def best(name: str, metric: str) -> Setting:
            shrinkages = [None] if getattr(self._fitted[name], "constant", False) else SHRINKAGES
            settings = ({"shrinkage": shrinkage, **own} for shrinkage in shrinkages for own in self._fitted[name].grid)
            return max(settings, key=lambda setting: trial(name, setting, metric).mean())

        return {name: {metric: best(name, metric) for metric in METRICS} for name in self._fitted}

    def measure(self, pool: Pool, choices: Choices) -> dict[str, Figures]:
        trial = self._trial(pool, pool.positions)
        return {name: {m: trial(name, setting, m) for m, setting in chosen.items()} for name, chosen in choices.items()}

    def _trial(self, pool: Pool, rows: Int[np.ndarray, " n"]) -> Callable[[str, Setting, str], np.ndarray]:
        """Gives a setting's figures for a metric at `rows`. Costly steps run when first needed, and only then."""
        contexts, known = Contexts(pool, rows), dict[tuple[str, str], Figures]()
        scorer = cache(lambda shrinkage: cosine_scorer(pool.candidates, self._statistics, shrinkage))

        def figures(name: str, setting: Setting, metric: str) -> np.ndarray:
            found, baseline = known.setdefault((name, repr(setting)), {}), self._fitted[name]
            if metric not in found:
                predictions, who = baseline.predict(contexts, setting), f"the baseline '{name}'"
                if metric in CLOSENESS_METRICS:
                    found |= closeness(pool, rows, predictions, who=who)
                else:
                    score = scorer(setting["shrinkage"])
                    score = _constant(score) if getattr(baseline, "constant", False) else score
                    found |= ranking(pool, rows, predictions, score, who=who)
            return found[metric]

        return figures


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


def moving_average(
    vectors: Float32[np.ndarray, "rows width"], lengths: Int[np.ndarray, " documents"], decay: float
) -> Float32[np.ndarray, "rows width"]:
    """At each row, the mean of its document so far, a concept `k` rows back having the weight `decay ** k`."""
    average = vectors.copy()
    rows, ends = np.cumsum(lengths) - lengths, np.cumsum(lengths)
    weight = 1.0
    for _ in range(lengths.max() - 1 if decay else 0):  # all documents advance together
        unfinished = rows + 1 < ends
        rows, ends = rows[unfinished] + 1, ends[unfinished]
        weight = 1 + decay * weight
        average[rows] = vectors[rows] / weight + average[rows - 1] * (1 - 1 / weight)
    return average


@dataclass(frozen=True)
class Moments:
    """All that a least-squares fit needs to know of a sample. The features are the averages, side by side."""

    feature_mean: Float[np.ndarray, " features"]
    covariance: Float[np.ndarray, "features features"]
    cross_covariance: Float[np.ndarray, "features width"]
    targets: Statistics

    def ridge(
        self, whitening: Float[np.ndarray, "width width"], penalty: float
    ) -> tuple[Float32[np.ndarray, "features width"], Float32[np.ndarray, " width"]]:
        """Weights and bias for raw vectors, from a fit to whitened ones.

        The penalty is in units of a whitened feature's mean variance, so one grid suits every encoder.
        """
        # Penalising the weights of whitened features equals penalising the raw weights by this metric.
        product, blocks = whitening.astype(np.float64) @ whitening.T, np.eye(len(FEATURE_DECAYS))
        variance = np.vdot(self.covariance, np.kron(blocks, product)) / len(self.covariance)
        metric = np.kron(blocks, np.linalg.inv(product))
        weights = np.linalg.solve(self.covariance + penalty * max(variance, 1e-12) * metric, self.cross_covariance)
        return weights.astype(np.float32), (self.targets.mean - self.feature_mean @ weights).astype(np.float32)


def sample_moments(
    dataset: Dataset,
    starts: Int[np.ndarray, " documents"],
    lengths: Int[np.ndarray, " documents"],
    rng: np.random.Generator,
) -> Moments:
    """Streams a bounded random sample of windows from these documents."""
    starts, lengths = _sample_windows(starts, lengths, rng)
    centre = dataset.statistics.mean.astype(np.float32)  # taken off first, as float32 sums would lose the variance
    split = len(FEATURE_DECAYS) * len(centre)
    sums, products = np.zeros(split + len(centre)), np.zeros((split + len(centre),) * 2)
    chunk_of = np.cumsum(lengths) // CONCEPTS_AT_ONCE
    for chunk in (chunk_of == number for number in np.unique(chunk_of)):
        vectors = dataset.vectors(starts[chunk], lengths[chunk]) - centre
        rows = rows_with_target(lengths[chunk])
        averages = [moving_average(vectors, lengths[chunk], decay)[rows] for decay in FEATURE_DECAYS]
        joint = np.hstack([*averages, vectors[rows + 1]])
        sums += joint.sum(0, dtype=np.float64)
        products += joint.T @ joint
    count = (lengths - 1).sum()
    mean = sums / count
    covariance = products / count - np.outer(mean, mean)
    mean += np.tile(centre, len(FEATURE_DECAYS) + 1)
    targets = replace(dataset.statistics, mean=mean[split:], covariance=covariance[split:, split:])
    return Moments(mean[:split], covariance[:split, :split], covariance[:split, split:], targets)


def _sample_windows(
    starts: Int[np.ndarray, " documents"], lengths: Int[np.ndarray, " documents"], rng: np.random.Generator
) -> tuple[Int[np.ndarray, " windows"], Int[np.ndarray, " windows"]]:
    # A document's windows overlap by one concept, so that each target lies in exactly one.
    counts = -(-(lengths - 1) // (WINDOW - 1))
    ends = np.cumsum(counts)
    drawn = rng.choice(ends[-1], min(ends[-1], SAMPLE_CONCEPTS // 2), replace=False)
    document = np.searchsorted(ends, drawn, side="right")
    offsets = (drawn - (ends - counts)[document]) * (WINDOW - 1)
    starts, lengths = starts[document] + offsets, np.minimum(lengths[document] - offsets, WINDOW)
    stored = np.argsort(starts[np.cumsum(lengths) <= SAMPLE_CONCEPTS])
    return starts[stored], lengths[stored]
