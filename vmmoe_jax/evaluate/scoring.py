"""Every metric at every position. Models and baselines all pass through here, so they are treated alike."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Float32, Int

from data_prep.errors import UserError
from vmmoe_jax import metrics
from vmmoe_jax.evaluate.pool import Pool

RECALLS = {f"recall_at_{k}": k for k in (1, 5, 10)}
CLOSENESS_METRICS = ("cosine", "margin")
RANKING_METRICS = (*RECALLS, "mrr")
METRICS = (*CLOSENESS_METRICS, *RANKING_METRICS)

# Enough rows for a matrix product to run at full speed, while their scores for the largest pool take 26 MB.
BLOCK = 256

Figures: TypeAlias = dict[str, Float[np.ndarray, " positions"]]  # by metric
Scorer: TypeAlias = Callable[[Any], Float32[np.ndarray, "queries candidates"]]


def closeness(
    pool: Pool, rows: Int[np.ndarray, " n"], predictions: Float32[np.ndarray, "n width"], *, who: str
) -> Figures:
    """How near the predictions made at `rows` are to their targets, in the encoder's own space."""
    require_finite(predictions, f"{who} predicted a vector")
    cosine, rival = np.empty((2, len(rows)))
    for block in blocks(len(rows)):
        targets = rows[block] + 1
        cosine[block] = metrics.cosine(predictions[block], pool.vectors[targets])
        rival[block] = metrics.cosine(predictions[block, None], pool.candidates[pool.distractors[targets]]).max(-1)
    return {"cosine": cosine, "margin": cosine - rival}


def ranking(pool: Pool, rows: Int[np.ndarray, " n"], queries: Any, scorer: Scorer, *, who: str) -> Figures:
    """Where the targets of `rows`, which ascend, come among their rivals. `queries` has an entry for each row."""
    ranks = np.empty(len(rows), np.int64)
    for block in blocks(len(rows)):
        scores = np.asarray(scorer(queries[block]))
        require_finite(scores, f"{who} gave a score")
        # A second product for the target alone would round differently, and so break ties.
        true_score = scores[np.arange(len(scores)), pool.candidate[rows[block] + 1]]
        ranks[block] = metrics.rank(true_score, scores, _rivals(pool, rows[block]))
    return {name: (ranks <= k).astype(np.float64) for name, k in RECALLS.items()} | {"mrr": 1 / ranks}


def _rivals(pool: Pool, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, "n candidates"]:
    """All candidates but each row's target and the texts that its document has read so far."""
    rivals = np.ones((len(rows), len(pool.candidates)), bool)
    begins = np.searchsorted(pool.first_readings, pool.bounds[pool.document[rows]])
    ends = np.searchsorted(pool.first_readings, rows, side="right")
    texts = pool.candidate[pool.first_readings]
    for of_row, begin, end in zip(rivals, begins, ends, strict=True):
        of_row[texts[begin:end]] = False
    rivals[np.arange(len(rows)), pool.candidate[rows + 1]] = False
    return rivals


def blocks(count: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]


def require_finite(values: np.ndarray, what: str) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"{what} that is not finite (NaN or infinity), so it cannot be evaluated")
