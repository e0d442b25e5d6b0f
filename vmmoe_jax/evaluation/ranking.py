"""Every metric at every position, and paired bootstrap intervals. Models and baselines all pass through here."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Float32, Int

from data_prep.errors import UserError
from vmmoe_jax import metrics
from vmmoe_jax.evaluation.pool import DISTRACTORS, Pool

RECALLS = {f"recall_at_{k}": k for k in (1, 5, 10)}
CLOSENESS_METRICS = ("cosine", "margin")
RANKING_METRICS = (*RECALLS, "mrr")
METRICS = (*CLOSENESS_METRICS, *RANKING_METRICS)

# Enough rows for a matrix product to run at full speed, while their scores for the largest pool take 26 MB.
BLOCK = 256
_SCORES_IN_CACHE = 2**17

type Figures = dict[str, Float[np.ndarray, " positions"]]  # by metric
type Scorer = Callable[[Any], Float32[np.ndarray, "queries candidates"]]
RESAMPLES = 2_000
CONFIDENCE = 0.95
MIN_DOCUMENTS = 10


def closeness(
    pool: Pool, rows: Int[np.ndarray, " n"], predictions: Float32[np.ndarray, "n width"], *, who: str
) -> Figures:
    """How near the predictions made at `rows` are to their targets, in the encoder's own space."""
    require_finite(predictions, f"{who} predicted a vector")
    cosines = np.empty((len(rows), 1 + DISTRACTORS))
    for block in blocks(len(rows)):
        texts = np.column_stack([pool.candidate[rows[block] + 1], pool.distractors[rows[block] + 1]])
        cosines[block] = np.vecdot(pool.directions[texts], metrics.unit(predictions[block, None]))
    return {"cosine": cosines[:, 0], "margin": cosines[:, 0] - cosines[:, 1:].max(-1)}


def ranking(pool: Pool, rows: Int[np.ndarray, " n"], queries: Any, scorer: Scorer, *, who: str) -> Figures:
    """Where the targets of `rows`, which ascend, come among their negatives. `queries` has an entry for each row."""
    ranks = np.empty(len(rows), np.int64)
    for block in blocks(len(rows)):
        scores, targets = np.asarray(scorer(queries[block])), pool.candidate[rows[block] + 1]
        ranks[block] = ranks_among(scores, targets, negatives_at(pool, rows[block]), what=f"{who} gave a score")
    return recalls(ranks) | {"mrr": 1 / ranks}


def recalls(ranks: Int[np.ndarray, " n"]) -> Figures:
    return {name: (ranks <= k).astype(np.float64) for name, k in RECALLS.items()}


def ranks_among(
    scores: Float32[np.ndarray, "n candidates"],
    targets: Int[np.ndarray, " n"],
    negatives: Bool[np.ndarray, "n candidates"],
    *,
    what: str,
) -> Int[np.ndarray, " n"]:
    """`metrics.rank` of each row's target, a few rows at a time so that the scores are read from memory once."""
    # A second product for the target alone would round differently, and so break ties.
    true_scores, ahead = scores[np.arange(len(scores)), targets, None], []
    for block in blocks(len(scores), -(-_SCORES_IN_CACHE // scores.shape[1])):
        require_finite(scores[block], what)
        ahead.append(np.packbits((scores[block] >= true_scores[block]) & negatives[block], axis=1))
    return 1 + np.bitwise_count(np.concatenate(ahead)).sum(1, dtype=np.int32)


def negatives_at(pool: Pool, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, "n candidates"]:
    """All candidates but each row's target and the texts that its document has read so far."""
    negatives = np.ones((len(rows), len(pool.first_rows)), bool)
    begins = np.searchsorted(pool.first_readings, pool.bounds[pool.document[rows]])
    ends = np.searchsorted(pool.first_readings, rows, side="right")
    texts = pool.candidate[pool.first_readings]
    for of_row, begin, end in zip(negatives, begins, ends, strict=True):
        of_row[texts[begin:end]] = False
    negatives[np.arange(len(rows)), pool.candidate[rows + 1]] = False
    return negatives


def blocks(count: int, size: int | None = None) -> list[slice]:
    return [slice(start, start + (size or BLOCK)) for start in range(0, count, size or BLOCK)]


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
