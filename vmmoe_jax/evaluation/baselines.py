"""The predictors that a model has to beat, each at its best setting for each metric."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.linalg
from jaxtyping import Float, Float32, Int

from data_prep.dataset import Dataset
from data_prep.statistics import Statistics
from vmmoe_jax import metrics
from vmmoe_jax.allocator import release_freed_memory
from vmmoe_jax.evaluation.early_exit import EarlyExitRanker
from vmmoe_jax.evaluation.pool import Pool, rows_with_target
from vmmoe_jax.evaluation.ranking import (
    CLOSENESS_METRICS,
    METRICS,
    RECALLS,
    Figures,
    Scorer,
    blocks,
    closeness,
    negatives_at,
    ranking,
    recalls,
    require_finite,
)
from vmmoe_jax.inference.products import products_with, rough_gram
from vmmoe_jax.registry import BASELINES

TUNING_POSITIONS = 3_000
DECAYS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.97)
PENALTIES = (0.01, 0.04, 0.2, 1.0, 5.0)
SHRINKAGES = (None, 0.1, 0.5)
FEATURE_DECAYS = (0.0, 0.5, 0.9)  # a decay of zero is the last concept
SAMPLE_CONCEPTS = 150_000
WINDOW = 256
CONCEPTS_AT_ONCE = 4_096 - WINDOW  # and up to a window more

type Vectors = Float32[np.ndarray, "n width"]
type Setting = Mapping[str, Any]  # an entry of a baseline's grid, and the whitening's `shrinkage`
type Choices = dict[str, dict[str, Setting]]  # by baseline, then by metric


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
        keep = cache if len(rows) <= TUNING_POSITIONS else lambda function: function  # only tuning asks again
        self.moving_average = keep(lambda decay: moving_average(pool.vectors, pool.lengths, decay)[rows])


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

        @cache
        def fits(shrinkage: float | None) -> dict[float, tuple[np.ndarray, np.ndarray]]:
            whitening = np.eye(len(targets.mean)) if shrinkage is None else targets.whitening(shrinkage)
            return dict(zip(penalties, moments.ridge(whitening, penalties), strict=True))

        penalties, self._fits = [setting["penalty"] for setting in self.grid], fits

    def predict(self, contexts: Contexts, setting: Setting) -> Vectors:
        weights, bias = self._fits(setting["shrinkage"])[setting["penalty"]]
        parts = zip(FEATURE_DECAYS, np.split(weights, len(FEATURE_DECAYS)), strict=True)
        return sum((products_with(own.T)(contexts.moving_average(decay)) for decay, own in parts), bias)


class Baselines:
    """Every registered baseline, fitted to one domain."""

    def __init__(self, training: TrainingSplit) -> None:
        # The sample's own statistics: those of a data set that mixes domains make weaker baselines for each.
        self._statistics = training.moments.targets
        self._fitted: dict[str, Baseline] = {name: BASELINES[name](training) for name in BASELINES.names()}

    def tune(self, validation: Pool, rng: np.random.Generator) -> Choices:
        """The best settings for a sample of the pool's positions, ranked against all of its candidates."""
        rows = np.sort(rng.permutation(validation.positions)[:TUNING_POSITIONS])
        choices: Choices = {}
        trial = _Trial(validation, rows, self._statistics)
        for name, baseline in self._fitted.items():
            shrinkages = [None] if getattr(baseline, "constant", False) else SHRINKAGES
            settings = [{"shrinkage": shrinkage, **own} for shrinkage in shrinkages for own in baseline.grid]
            tried = [trial.figures(name, baseline, setting, METRICS, exact=False) for setting in settings]
            choices[name] = {m: settings[np.argmax([figures[m].mean() for figures in tried])] for m in METRICS}
        return choices

    def measure(self, pool: Pool, choices: Choices) -> dict[str, Figures]:
        trial, results = _Trial(pool, pool.positions, self._statistics), {}
        for name, chosen in choices.items():
            found: Figures = {}
            for metric, setting in chosen.items():
                if metric not in found:
                    served = [other for other in chosen if chosen[other] is setting]
                    found |= trial.figures(name, self._fitted[name], setting, served, exact=True)
            results[name] = found
        return results


class _Trial:
    """Some of a pool's positions, and what all settings that are tried on them share."""

    def __init__(self, pool: Pool, rows: Int[np.ndarray, " n"], statistics: Statistics) -> None:
        release_freed_memory()
        self._pool, self._contexts = pool, Contexts(pool, rows)
        self._negatives = np.vstack([np.packbits(negatives_at(pool, rows[block]), 1) for block in blocks(len(rows))])

        @cache
        def ranker(shrinkage: float | None) -> tuple[Callable[[Vectors], Vectors], EarlyExitRanker]:
            whiten = _whitener(statistics, shrinkage)
            return whiten, EarlyExitRanker(metrics.unit(whiten(pool.candidates)))

        self._ranker = ranker

    def figures(
        self, name: str, baseline: Baseline, setting: Setting, wanted: Sequence[str], *, exact: bool
    ) -> Figures:
        """Unless `exact`, a rank that no recall counts has an estimate for its reciprocal."""
        pool, rows, who = self._pool, self._contexts.rows, f"the baseline '{name}'"
        predictions = baseline.predict(self._contexts, setting)
        require_finite(predictions, f"{who} predicted a vector")
        found = {} if set(wanted).isdisjoint(CLOSENESS_METRICS) else closeness(pool, rows, predictions, who=who)
        if getattr(baseline, "constant", False):  # one row of scores serves
            scores = pool.directions @ predictions[0]
            found |= ranking(pool, rows, rows, lambda some: np.broadcast_to(scores, (len(some), len(scores))), who=who)
        elif depth := len(pool.first_rows) if exact and "mrr" in wanted else max(RECALLS.get(m, 0) for m in wanted):
            whiten, ranker = self._ranker(setting["shrinkage"])
            targets = pool.candidate[rows + 1]
            found["mrr"], ranks = ranker.reciprocal_ranks(whiten(predictions), targets, self._negatives, depth)
            found |= recalls(ranks)
        return {metric: found[metric] for metric in wanted}


def cosine_scorer(candidates: np.ndarray, statistics: Statistics, shrinkage: float | None) -> Scorer:
    """Orders candidates by their cosine to a raw prediction, after both are centred and whitened if asked."""
    whiten = _whitener(statistics, shrinkage)
    score = products_with(metrics.unit(whiten(candidates)), rough=True)
    return lambda predictions: score(whiten(predictions))


def _whitener(statistics: Statistics, shrinkage: float | None) -> Callable[[Vectors], Vectors]:
    if shrinkage is None:
        return lambda vectors: np.asarray(vectors, np.float32)
    mean, multiply = statistics.mean.astype(np.float32), products_with(statistics.whitening(shrinkage).T)
    return lambda vectors: multiply(vectors - mean)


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
        self, whitening: Float[np.ndarray, "width width"], penalties: Iterable[float]
    ) -> Iterable[tuple[Float32[np.ndarray, "features width"], Float32[np.ndarray, " width"]]]:
        """For each penalty, weights and bias for raw vectors, from a fit to whitened ones.

        The penalty is in units of a whitened feature's mean variance, so one grid suits every encoder.
        """
        # Penalising the weights of whitened features equals penalising the raw weights by this metric.
        product, count = whitening.astype(np.float64) @ whitening.T, len(FEATURE_DECAYS)
        variance = np.vdot(self.covariance, scipy.linalg.block_diag(*[product] * count)) / len(self.covariance)
        metric = scipy.linalg.block_diag(*[max(variance, 1e-12) * np.linalg.inv(product)] * count)
        for penalty in penalties:
            factor = scipy.linalg.cho_factor((self.covariance + penalty * metric).T, overwrite_a=True)
            weights = scipy.linalg.cho_solve(factor, self.cross_covariance, check_finite=False)
            yield weights.astype(np.float32), (self.targets.mean - self.feature_mean @ weights).astype(np.float32)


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
        products += rough_gram(joint)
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
