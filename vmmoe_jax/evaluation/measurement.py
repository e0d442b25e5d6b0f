"""Runs models and baselines over one domain, and keeps what each achieved at every position."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise, starmap
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float32, Int, UInt64

from data_prep.errors import UserError
from data_prep.splits import Split
from vmmoe_jax.allocator import release_freed_memory
from vmmoe_jax.evaluation.baselines import Baselines, Choices, TrainingSplit, sample_moments
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.evaluation.pool import Pool, domain_rng, rows_with_target
from vmmoe_jax.evaluation.ranking import Figures, closeness, ranking
from vmmoe_jax.evaluation.sample import Position, positions_at
from vmmoe_jax.inference.model import Model

log = logging.getLogger(__name__)

CONCEPTS_AT_ONCE = 8_192  # about as many does a model read before they are ranked, since a query may take 10 kB


@dataclass(frozen=True)
class ModelResult:
    figures: Figures
    expert_usage: Int[np.ndarray, "documents layers experts"]
    clusters: list[int]  # by expert
    sampled_predictions: Float32[np.ndarray, "sampled width"]


@dataclass(frozen=True)
class DomainResult:
    """Positions run through the documents in order: a document has one for each concept after its first."""

    lengths: Int[np.ndarray, " documents"]
    pool_size: int
    target_hashes: UInt64[np.ndarray, " positions"]
    target_already_read: Bool[np.ndarray, " positions"]
    models: dict[str, ModelResult]
    baselines: dict[str, Figures]
    choices: Choices
    sampled: list[tuple[float, Position]]  # each with its lot: the lowest of all domains make the sample


def measure_domain(models: Mapping[str, Model], held_out: HeldOut, domain: str, *, samples: int) -> DomainResult | None:
    """None if the split has too little of the domain to make a pool."""
    tuned, rng = cache(partial(_tuned_baselines, held_out, domain)), domain_rng(held_out.seed, domain, "sample")

    def of_pool(pool: Pool) -> DomainResult:
        log.info("%r: ranking %d positions among %d texts", domain, len(pool.positions), len(pool.first_rows))
        lots = rng.random(len(pool.positions))
        drawn = np.argsort(lots)[:samples]
        rows = pool.positions[drawn]
        results = {name: measure_model(name, model, domain, pool, rows) for name, model in models.items()}
        predictions = [result.sampled_predictions for result in results.values()]
        sampled = positions_at(rows, predictions, pool, held_out.dataset, domain) if samples else []
        (baselines, choices), targets = tuned(), pool.positions + 1
        return DomainResult(
            lengths=pool.lengths,
            pool_size=len(pool.first_rows),
            target_hashes=pool.hashes[targets],
            target_already_read=~np.isin(targets, pool.first_readings),
            models=results,
            baselines=baselines.measure(pool, choices),
            choices=choices,
            sampled=list(zip(lots[drawn], sampled, strict=True)),
        )

    return _joined(parts) if (parts := list(map(of_pool, held_out.pools(domain)))) else None


def _joined(parts: Sequence[DomainResult]) -> DomainResult:
    def joined(path: str, of: Sequence[Any] = parts) -> Any:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *map(attrgetter(path), of))

    def model(name: str) -> ModelResult:
        own = [part.models[name] for part in parts]
        return replace(own[0], figures=joined("figures", own), expert_usage=joined("expert_usage", own))

    baselines = joined("baselines")
    return replace(
        parts[0],
        **{name: joined(name) for name in ("lengths", "target_hashes", "target_already_read")},
        pool_size=max(part.pool_size for part in parts),
        models={name: model(name) for name in parts[0].models},
        baselines={name: baselines[name] for name in parts[0].baselines},  # in their own order
        sampled=[pair for part in parts for pair in part.sampled],
    )


def measure_model(name: str, model: Model, domain: str, pool: Pool, sampled: Int[np.ndarray, " n"]) -> ModelResult:
    release_freed_memory()
    scorer, who = model.scorer(pool.candidates, shortlist=True), f"the model {name!r}"
    vectors, roles = pool.by_document(pool.vectors), pool.by_document(pool.roles)

    def of_documents(first: int, stop: int) -> tuple[Figures, np.ndarray, np.ndarray]:
        tag, start = domain if domain in model.domains else None, pool.bounds[first]
        reading = model.read_documents(vectors[first:stop], domain=tag, roles=roles[first:stop])
        own = rows_with_target(pool.lengths[first:stop])
        figures = closeness(pool, start + own, reading.predictions[own], who=who)
        figures |= ranking(pool, start + own, own, lambda block: scorer(reading.queries[block]), who=who)
        return figures, np.asarray(reading.expert_usage), reading.predictions

    shares = np.linspace(0, len(pool.vectors), -(-len(pool.vectors) // CONCEPTS_AT_ONCE) + 1)
    parts = starmap(of_documents, pairwise(np.unique(pool.bounds.searchsorted(shares))))
    figures, usage, predictions = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return ModelResult(figures, usage, model.config.cluster_of_expert, predictions[sampled])


def _tuned_baselines(held_out: HeldOut, domain: str) -> tuple[Baselines, Choices]:
    """Fitted on training and tuned on validation."""
    log.info("%r: tuning the baselines", domain)
    dataset, seed = held_out.training, held_out.seed
    (starts, lengths), validation = held_out.training_documents(domain), held_out.fitting_pool(Split.VALIDATION, domain)
    if validation is None or not len(starts):
        lacking = "validation" if len(starts) else "training"
        raise UserError(f"{dataset.path} has too little {lacking} text to set up the baselines: prepare more documents")
    moments = sample_moments(dataset, starts, lengths, domain_rng(seed, domain, "fit"))
    baselines = Baselines(TrainingSplit(dataset, starts, lengths, moments))
    return baselines, baselines.tune(validation, domain_rng(seed, domain, "tune"))
