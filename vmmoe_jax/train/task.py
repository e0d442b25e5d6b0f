"""What the trainer needs to be told in order to teach any network anything."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import grain
import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from vmmoe_jax.config import TrainConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import ROWS
from vmmoe_jax.model.blueprint import Structure, Weights
from vmmoe_jax.train.tally import Tally


class Feed(ABC):
    """A split's batches: trees of NumPy arrays, each a pure function of its step, so that resuming needs no state."""

    steps_per_epoch: float

    @abstractmethod
    def at(self, step: int) -> Any: ...

    def prefetched(self, start: int, stop: int) -> Iterable[Any]:
        options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
        return grain.MapDataset.range(start, stop).map(self.at).to_iter_dataset(options)


class Objective(ABC):
    """The half of a task that is compiled. It needs no data."""

    train: TrainConfig  # for the optimiser, the schedule and the intervals
    blueprint: Structure

    @abstractmethod
    def batch_shapes(self) -> Any:
        """A batch, with an `array` in the place of each of its own."""

    @abstractmethod
    def loss(self, network: Any, batch: Any, noise: Noise | None) -> tuple[Array, Tally]:
        """An average, and a tally that has it as `loss`, with the weight `count`. Without `noise` it validates."""

    @abstractmethod
    def count(self, batch: Any) -> Array:
        """How many things the loss is an average of."""

    def array(self, dtype: Any, *shape: int, shared: bool = False) -> Any:
        """Its first axis is the batch's rows, which devices and accumulation divide, unless it is `shared`."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.blueprint.placement.sharding(P() if shared else ROWS))

    def seed(self, batch: Any) -> Array | int:
        return self.train.seed

    def longest_window(self, batch: Any) -> Array | int:
        return 0

    def about(self, batch: Any) -> dict[str, Array]:
        """Figures to log of a whole training batch."""
        return {}


class Task(Objective):
    training: Feed
    validation: Feed | None  # without it no best checkpoint is kept
    unit: str  # what `count` counts, in the plural
    shown: tuple[str, ...]  # the averages that the terminal gets

    @abstractmethod
    def score(self, validated: Mapping[str, float]) -> float:
        """The checkpoint with the highest is kept."""

    def start(self) -> tuple[Weights, int]:
        """Weights that replace random ones at step 0, and the longest window that they have met."""
        return {}, 0

    def size(self) -> str:
        return f"{self.blueprint.parameters():,} parameters"

    def utilisation(self) -> float:
        """The share of the devices' peak that one `unit` a second takes, if it is known."""
        return 0.0

    def progress(self, step: int) -> dict[str, float]:
        return {"epoch": step / self.training.steps_per_epoch}
