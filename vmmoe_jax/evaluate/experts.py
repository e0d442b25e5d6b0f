"""How a model used its experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from vmmoe_jax import metrics

ENTROPY_BINS = 24
DEAD = 0.05  # of an even share of its layer's traffic


def expert_figures(
    usages: Sequence[Float[np.ndarray, "documents layers experts"]], clusters: Sequence[int]
) -> dict[str, Any]:
    """`usages` has an entry for each domain, and `clusters` one for each expert."""
    usage = np.concatenate(usages, dtype=np.float64)
    entropy = metrics.entropy(usage) + 0.0  # one expert gives -0.0
    load, most = _shares(usage.sum(0)), float(np.log(len(clusters)))
    histogram = np.histogram(entropy.mean(1).clip(max=most), ENTROPY_BINS, range=(0, most or 1))[0]
    member = np.eye(max(clusters) + 1)[list(clusters)]
    by_domain = np.stack([_shares(part.sum(0, dtype=np.float64)) @ member for part in usages], axis=1)
    # Domains count alike, whatever their size.
    information = (metrics.entropy(by_domain.mean(1)) - metrics.entropy(by_domain).mean(1)).clip(min=0)
    return {
        "entropy": float(entropy.mean()),
        "entropy_by_layer": entropy.mean(0).tolist(),
        "entropy_histogram": histogram.tolist(),
        "max_entropy": most,
        "load": load.tolist(),
        "dead": int((load < DEAD / len(clusters)).sum()),
        "domain_cluster_information": float(information.mean()),
        "domain_cluster_information_by_layer": information.tolist(),
        "max_information": float(np.log(min(by_domain.shape[1:]))),
    }


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1)
