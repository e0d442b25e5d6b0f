"""From models and a data set to the record that `vmmoe evaluate --json` prints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt64

from data_prep.errors import UserError
from data_prep.splits import Split
from vmmoe_jax import metrics
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.evaluation.measurement import DomainResult, measure_domain
from vmmoe_jax.evaluation.pool import DISTRACTORS, documents_of
from vmmoe_jax.evaluation.ranking import METRICS, Figures, compare
from vmmoe_jax.evaluation.sample import Sample
from vmmoe_jax.inference.model import Model

TOO_LITTLE = f"fewer than {DISTRACTORS + 1} distinct concepts in documents of two or more"
ENTROPY_BINS = 24
DEAD = 0.05  # of an even share of its layer's traffic


def rank_and_sample(
    models: Mapping[str, Model], held_out: HeldOut, *, samples: int = 0
) -> tuple[dict[str, Any], Sample]:
    """Each model beside the baselines, overall and per domain, and at most `samples` of the positions, drawn evenly."""
    dataset, split, seed = held_out.dataset, held_out.split, held_out.seed
    results = {
        domain: result
        for domain in dataset.domains
        if (result := measure_domain(models, held_out, domain, samples=samples))
    }
    if not results:
        other = Split.TEST if split == Split.VALIDATION else Split.VALIDATION
        aside = f", trained-on ones ({held_out.dropped:,}) aside" if held_out.dropped else ""
        instead = f", or give --split {other.name.lower()}" if other in dataset.documents.split else ""
        raise UserError(
            f"the {split.name.lower()} split of {dataset.path} is empty or too small (each domain has {TOO_LITTLE}"
            f"{aside}): prepare more documents{instead}"
        )
    targets = np.concatenate([result.target_hashes for result in results.values()])
    trained_on = None if held_out.unknown else targets[held_out.trained_on(targets)]  # one scan serves every domain
    record = {
        "split": split.name.lower(),
        "seed": seed,
        "steps": {name: int(model.step) for name, model in models.items()},
        **_summary(list(results.values()), trained_on, seed),
        "domains": {
            domain: _summary([result], trained_on, seed)
            | {"pool_size": result.pool_size, "settings": _settings(result), "fitted_on": held_out.fitted_on(domain)}
            for domain, result in results.items()
        },
        "left_out": {name: _lack(held_out, name) for name in dataset.domains if name not in results}
        | {"trained_on": None if held_out.unknown else held_out.dropped},
        "overlap": {"unknown_for": list(held_out.unknown), "known_documents": held_out.dropped},
        "shortlist": {name: model.shortlist for name, model in models.items()},
    }
    drawn = sorted((pair for result in results.values() for pair in result.sampled), key=lambda pair: pair[0])
    positions = [position for _, position in drawn[:samples]]
    return record, Sample(dataset.space, held_out.training.statistics.typical_norm, list(models), positions)


def _lack(held_out: HeldOut, domain: str) -> str:
    starts, _ = documents_of(held_out.dataset, held_out.split, held_out.dataset.domains.index(domain))
    return TOO_LITTLE if len(starts) else "no document to score in this split"


def _summary(
    results: Sequence[DomainResult], trained_on: UInt64[np.ndarray, " hashes"] | None, seed: int
) -> dict[str, Any]:
    """The figures over these domains' positions, each of which counts once."""
    positions = np.concatenate([result.lengths - 1 for result in results])
    models = {name: _join(result.models[name].figures for result in results) for name in results[0].models}
    baselines = {name: _join(result.baselines[name] for result in results) for name in results[0].baselines}

    # Each domain brings its own best baseline. Otherwise a model could lose in every domain and win overall.
    winners = [{metric: _winner(result, metric) for metric in METRICS} for result in results]
    best = _join(
        {metric: result.baselines[name][metric] for metric, name in winner.items()}
        for result, winner in zip(results, winners, strict=True)
    )
    runs = {}
    for name, figures in models.items():
        against_best = compare(figures, best, positions, np.random.default_rng(seed))
        usages = [result.models[name].expert_usage for result in results]
        runs[name] = {
            "verdict": against_best["mrr"]["verdict"],
            "against_best": against_best,
            "experts": expert_figures(usages, results[0].models[name].clusters),
        }

    first = next(iter(models))
    targets = np.concatenate([result.target_hashes for result in results])
    return {
        "documents": len(positions),
        "positions": int(positions.sum()),
        "targets_in_training": None if trained_on is None else float(np.isin(targets, trained_on).mean()),
        "targets_already_read": float(np.concatenate([result.target_already_read for result in results]).mean()),
        "model": _means(models[first]),
        "baselines": {name: _means(figures) for name, figures in baselines.items()},
        "best_baseline": _means(best),
        "best_baseline_names": {metric: sorted({winner[metric] for winner in winners}) for metric in METRICS},
        **runs[first],
        "models": {name: _means(figures) for name, figures in models.items()},
        "runs": runs,
        "recall_by_context": _recall_by_context(models, best, positions),
    }


def _recall_by_context(
    models: Mapping[str, Figures], best: Figures, positions: Int[np.ndarray, " documents"]
) -> list[dict[str, Any]]:
    """Recall at 10 after 1, 2, 3 to 4, 5 to 8, ... concepts."""
    read = np.concatenate([np.arange(1, count + 1) for count in positions])
    ceilings = 2 ** np.ceil(np.log2(read)).astype(int)
    bands = {ceiling: ceilings == ceiling for ceiling in np.unique(ceilings).tolist()}
    return [
        {
            "context": [ceiling // 2 + 1, ceiling],
            "positions": int(band.sum()),
            "models": {name: float(figures["recall_at_10"][band].mean()) for name, figures in models.items()},
            "best_baseline": float(best["recall_at_10"][band].mean()),
        }
        for ceiling, band in bands.items()
    ]


def _winner(result: DomainResult, metric: str) -> str:
    return max(result.baselines, key=lambda name: result.baselines[name][metric].mean())


def _join(parts: Iterable[Figures]) -> Figures:
    listed = list(parts)
    return {metric: np.concatenate([part[metric] for part in listed]) for metric in METRICS}


def _means(figures: Figures) -> dict[str, float]:
    return {metric: float(figures[metric].mean()) for metric in METRICS}


def _settings(result: DomainResult) -> dict[str, Any]:
    return {
        name: {
            metric: {key: value for key, value in setting.items() if value is not None}
            for metric, setting in chosen.items()
        }
        for name, chosen in result.choices.items()
    }


def expert_figures(
    usages: Sequence[Float[np.ndarray, "documents layers experts"]], clusters: Sequence[int]
) -> dict[str, Any] | None:
    """`usages` has an entry for each domain, and `clusters` one for each expert. A model of no layers has none."""
    usage = np.concatenate(usages, dtype=np.float64)
    if not usage.size:
        return None
    entropy = metrics.entropy(usage) + 0.0  # one expert gives -0.0
    load, most = _shares(usage.sum(0)), float(np.log(len(clusters)))
    histogram = np.histogram(entropy.mean(1).clip(max=most), ENTROPY_BINS, range=(0, most or 1))[0]
    by_expert = np.stack([_shares(part.sum(0, dtype=np.float64)) for part in usages], axis=1)
    by_cluster = by_expert @ np.eye(max(clusters) + 1)[list(clusters)]
    return {
        "entropy": float(entropy.mean()),
        "entropy_by_layer": entropy.mean(0).tolist(),
        "entropy_histogram": histogram.tolist(),
        "max_entropy": most,
        "load": load.tolist(),
        "dead": int((load < DEAD / len(clusters)).sum()),
        "domain_cluster_information": float(_information(by_cluster).mean()),
        "domain_cluster_information_by_layer": _information(by_cluster).tolist(),
        "max_information": float(np.log(min(by_cluster.shape[1:]))),
        "domain_expert_information": float(_information(by_expert).mean()),
        "domain_expert_information_by_layer": _information(by_expert).tolist(),
        "max_expert_information": float(np.log(min(by_expert.shape[1:]))),
    }


def _information(shares: Float[np.ndarray, "layers domains groups"]) -> Float[np.ndarray, " layers"]:
    """Mutual information. Domains count alike, whatever their size."""
    return (metrics.entropy(shares.mean(1)) - metrics.entropy(shares).mean(1)).clip(min=0)


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1)
