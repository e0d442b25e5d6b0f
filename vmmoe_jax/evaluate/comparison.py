"""Whether a model's lead over a baseline is more than the luck of the documents drawn."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from vmmoe_jax.evaluate.scoring import Figures

RESAMPLES = 2_000
CONFIDENCE = 0.95
MIN_DOCUMENTS = 10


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
