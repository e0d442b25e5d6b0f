"""The part of a run's log that the report draws."""

import math
from pathlib import Path
from typing import Any, TypeAlias

from vmmoe_jax.infer.stored import stored_model
from vmmoe_jax.train.run import Run

KEYS = ("loss", "validation/loss", "validation/mrr")
MAX_POINTS = 300

Curves: TypeAlias = dict[str, list[tuple[float, float]]]  # (step, value), by key


def curves_of(model: Path) -> Curves:
    """Empty for a bundle, which keeps no log."""
    stored = stored_model(model)
    history = stored.history() if isinstance(stored, Run) else []
    return {key: curve(history, key) for key in KEYS}


def curve(history: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    points = [(line["step"], line[key]) for line in history if math.isfinite(line.get(key, math.nan))]
    return points[:: -(len(points) // MAX_POINTS + 1)][::-1]  # thinned from the end, which must stay
