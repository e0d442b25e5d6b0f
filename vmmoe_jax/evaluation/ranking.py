"""Every metric at every position, and paired bootstrap intervals. Models and baselines all pass through here."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Float32, Int

from data_prep.errors import UserError
from vmmoe_jax import metrics
from vmmoe_jax.evaluation.pool import Pool

RECALLS = {f"recall_at_{k}": k for k in (1, 5, 10)}
CLOSENESS_METRICS = ("cosine", "margin")
RANKING_METRICS = (*RECALLS, "mrr")
METRICS = (*CLOSENESS_METRICS, *RANKING_METRICS)

# Enough rows for a matrix product to run at full speed, while their scores for the largest pool take 26 MB.
BLOCK = 256

Figures: TypeAlias = dict[str, Float[np.ndarray, " positions"]]  # by metric
Scorer: TypeAlias = Callable[[Any], Float32[np.ndarray, "queries candidates"]]
RESAMPLES = 2_000
CONFIDENCE = 0.95
MIN_DOCUMENTS = 10


def closeness(
    pool: Pool, rows: Int[np.ndarray, " n"], predictions: Float32[np.ndarray, "n width"], *, who: str
) -> Figures:
    """How near the predictions made at `rows` are to their targets, in the encoder's own space."""
    require_finite(predictions, f"{who} predicted a vector")
    cosine, hardest = np.empty((2, len(rows)))
    for block in blocks(len(rows)):
        targets = rows[block] + 1
        cosine[block] = metrics.cosine(predictions[block], pool.vectors[targets])
        hardest[block] = metrics.cosine(predictions[block, None], pool.candidates[pool.distractors[targets]]).max(-1)
    return {"cosine": cosine, "margin": cosine - hardest}


def ranking(pool: Pool, rows: Int[np.ndarray, " n"], queries: Any, scorer: Scorer, *, who: str) -> Figures:
    """Where the targets of `rows`, which ascend, come among their negatives. `queries` has an entry for each row."""
    ranks = np.empty(len(rows), np.int64)
    for block in blocks(len(rows)):
        scores = np.asarray(scorer(queries[block]))
        require_finite(scores, f"{who} gave a score")
        # A second product for the target alone would round differently, and so break ties.
        true_score = scores[np.arange(len(scores)), pool.candidate[rows[block] + 1]]
        ranks[block] = metrics.rank(true_score, scores, _negatives(pool, rows[block]))
    return {name: (ranks <= k).astype(np.float64) for name, k in RECALLS.items()} | {"mrr": 1 / ranks}


def _negatives(pool: Pool, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, "n candidates"]:
    """All candidates but each row's target and the texts that its document has read so far."""
    negatives = np.ones((len(rows), len(pool.candidates)), bool)
    begins = np.searchsorted(pool.first_readings, pool.bounds[pool.document[rows]])
    ends = np.searchsorted(pool.first_readings, rows, side="right")
    texts = pool.candidate[pool.first_readings]
    for of_row, begin, end in zip(negatives, begins, ends, strict=True):
        of_row[texts[begin:end]] = False
    negatives[np.arange(len(rows)), pool.candidate[rows + 1]] = False
    return negatives


def blocks(count: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]


def require_finite(values: np.ndarray, what: str) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"{what} that is not finite (NaN or infinity), so it cannot be evaluated")


def compare(
    model: Figures, baseline: Figures, positions: Int[np.ndarray, " documents"], rng: np.random.Generator
) -> dict[str, dict[str, Any]]:
    """For each metric, the mean difference, its interval and a verdict. `positions` counts each document's."""
    differences = np.column_stack([model[metric] - baseline[metric] for metric in model])
    totals = np.add.reduceat(differences, np.cumsum(positions) - positions)
    enough = len(positions) >= MIN_DOCUMENTS
    intervals = _bootstrap(totals, positions, rng).tolist() if enough else [None] * len(model)
    return {
        metric: {"difference": difference, "interval": interval, "verdict": _verdict(interval)}
        for metric, difference, interval in zip(model, differences.mean(0).tolist(), intervals, strict=True)
    }


def _bootstrap(
    totals: Float[np.ndarray, "documents metrics"], positions: Int[np.ndarray, " documents"], rng: np.random.Generator
) -> Float[np.ndarray, "metrics 2"]:
    """Resamples whole documents, because the positions of one rise and fall together."""
    means = []
    for _ in range(RESAMPLES):
        copies = np.bincount(rng.integers(len(positions), size=len(positions)), minlength=len(positions))
        means.append(copies @ totals / (copies @ positions))
    return np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0).T


def _verdict(interval: list[float] | None) -> str:
    if interval is None:
        return "too_few_documents"
    low, high = interval
    return "beats" if low > 0 else "does_not_beat" if high < 0 else "not_distinguishable"
