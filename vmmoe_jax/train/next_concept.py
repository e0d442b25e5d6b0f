"""The task that `vmmoe train` sets: predicting each concept from those before it."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.splits import Split
from data_prep.statistics import Statistics
from vmmoe_jax.config import Config
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import ROWS, Placement
from vmmoe_jax.model.blueprint import Blueprint, Weights
from vmmoe_jax.model.network import Network
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.model.trained import Trained
from vmmoe_jax.train.batches import Batch, Batches, Concepts, Targets, pool_count
from vmmoe_jax.train.flops import flops_per_concept, peak_flops
from vmmoe_jax.train.losses import objective
from vmmoe_jax.train.mesh import local_rows
from vmmoe_jax.train.tally import Tally
from vmmoe_jax.train.task import Objective, Task

log = logging.getLogger(__name__)

_SHRINKAGE = 0.3  # keeps whitening from inflating the directions that hold only noise


def normaliser_weights(statistics: Statistics, *, whiten: bool) -> dict[str, Any]:
    forward = statistics.whitening(_SHRINKAGE) if whiten else statistics.covariance.diagonal().mean() ** -0.5
    inverse = np.linalg.inv(forward) if whiten else 1 / forward
    values = {"mean": statistics.mean, "forward": forward, "inverse": inverse, "typical_norm": statistics.typical_norm}
    return {f"normaliser.{name}": np.asarray(value, np.float32) for name, value in values.items()}


class NextConcept(Objective):
    blueprint: Blueprint

    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        self.config, self.train, self.blueprint = config, config.train, blueprint

    def batch_shapes(self) -> Batch:
        cells, width, array = (self.train.rows, self.train.row_length), self.blueprint.vector_width, self.array
        negatives = pool_count(self.blueprint.domains), self.config.negatives
        return Batch(
            Rows(array(np.float16, *cells, width), *[array(np.int32, *cells)] * 5),
            Targets(
                array(np.float16, *cells, width),
                array(np.uint32, *cells),
                array(bool, *cells),
                array(np.int32, cells[0]),
            ),
            Concepts(array(np.float16, *negatives, width, shared=True), array(np.uint32, *negatives, shared=True)),
            array(np.uint32, shared=True),
        )

    def loss(self, network: Network, batch: Batch, noise: Noise | None) -> tuple[Array, Tally]:
        return objective(network, batch, self.config, noise)

    def count(self, batch: Batch) -> Array:
        return batch.rows.predicting.sum()

    def seed(self, batch: Batch) -> Array:
        return batch.seed

    def longest_window(self, batch: Batch) -> Array:
        return batch.rows.position.max() + 1

    def about(self, batch: Batch) -> dict[str, Array]:
        return {"packing_efficiency": batch.rows.real.mean()}


class NextConceptTask(NextConcept, Task):
    training: Batches
    unit, shown = "concepts", ("loss", "cosine", "mrr")

    def __init__(
        self, config: Config, dataset: Dataset, tags: tuple[str, ...], placement: Placement, init: Trained | None
    ) -> None:
        width = dataset.space.width
        super().__init__(config, Blueprint(config.model, vector_width=width, domains=len(tags), placement=placement))
        self.dataset, self.init = dataset, init
        share = local_rows(placement.sharding(ROWS), config.train.rows)
        self.training, held_out = (
            Batches(dataset, config, split=split, tags=tags, share=share) for split in (Split.TRAIN, Split.VALIDATION)
        )
        self.validation = held_out if held_out.streams else None
        if not self.training.streams:
            raise UserError(f"{dataset.path} has no training document of two concepts or more")
        if not self.validation:
            log.warning("%s has no validation documents, so this run will keep no best checkpoint", dataset.path)

    def score(self, validated: Mapping[str, float]) -> float:
        return validated.get("mrr", validated["cosine"])

    def start(self) -> tuple[Weights, int]:
        if self.init is None:
            return normaliser_weights(self.dataset.statistics, whiten=self.config.model.whiten), 0
        return self.init.read_weights(self.init.blueprint(self.blueprint.placement)), self.init.longest_window

    def size(self) -> str:
        return f"{super().size()}, {self.blueprint.parameters(active=True):,} active"

    def utilisation(self) -> float:
        return flops_per_concept(self.blueprint) / peak_flops(self.train.precision)

    def progress(self, step: int) -> dict[str, float]:
        return {"curriculum_stage": self.training.stage(step - 1)} | super().progress(step)
