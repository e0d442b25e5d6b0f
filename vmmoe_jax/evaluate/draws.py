"""One step ahead: whether samples describe the next concept better than the mean does, and are more like text."""

from typing import Any

import numpy as np
from jaxtyping import Float, Float32

from vmmoe_jax.evaluate.pool import Pool
from vmmoe_jax.evaluate.rollouts import Snap
from vmmoe_jax.infer.model import Model
from vmmoe_jax.infer.options import Sampling
from vmmoe_jax.metrics import cosine
from vmmoe_jax.model.sampler import Condition

DRAWS = 8
_CONTEXT = 32


def energy_score(
    draws: Float32[np.ndarray, "n draws width"], truth: Float32[np.ndarray, "n width"]
) -> Float[np.ndarray, " n"]:
    """`E|X - y| - E|X - X'| / 2`, without bias. Lower is better, and only the true distribution gives the least."""
    count = draws.shape[1]
    apart = np.linalg.norm(draws[:, :, None] - draws[:, None], axis=-1).sum((1, 2)) / max(count * (count - 1), 1)
    return np.linalg.norm(draws - truth[:, None], axis=-1).mean(1) - apart / 2


def one_step(
    model: Model, domain: str | None, pool: Pool, rows: np.ndarray, sampling: Sampling, snap: Snap
) -> dict[str, Any]:
    firsts = np.maximum(pool.bounds[pool.document[rows]], rows + 1 - _CONTEXT)
    contexts = [pool.vectors[first : row + 1] for first, row in zip(firsts, rows, strict=True)]
    reading, lasts = (
        model.read(contexts, domain=domain, keep=("condition", "expected")),
        np.cumsum(rows + 1 - firsts) - 1,
    )
    condition, truth = Condition._make(part[lasts] for part in reading.details["condition"]), pool.vectors[rows + 1]
    heads = {
        "sample": model.draws(condition, Sampling(sampling.temperature, sampling.guidance, DRAWS, sampling.seed)),
        "mean": reading.predictions[lasts, None],
        "unstretched_mean": reading.details["expected"][lasts, None],
        "real": truth[:, None],
    }
    figures: dict[str, Any] = {"positions": len(rows)}
    for name, draws in heads.items():
        again = snap(draws[:, 0])
        figures[name] = {
            "energy_score": float(energy_score(draws, truth).mean()),
            "round_trip_to_itself": float(cosine(again, draws[:, 0]).mean()),
            "round_trip_to_truth": float(cosine(again, truth).mean()),
        }
    return figures
