"""What is read off the backbone. Each head owns its settings, parameters, loss and metrics."""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float

from vmmoe_jax.model.inputs import Batch
from vmmoe_jax.model.layers import Vectors
from vmmoe_jax.model.network import Outputs

PerPosition = Float[Array, "rows length"]
Loss = tuple[PerPosition, dict[str, PerPosition]]  # with its weights applied, and the metrics to log


class Targets(NamedTuple):
    """The vectors are normalised, as the network's inputs are. The batch has them in the encoder's space."""

    vectors: Vectors
    negatives: Float[Array, "pools negatives vector_width"]
    batch: Batch
    training: bool  # False in validation


class Head(Protocol):
    """An `nnx.Module` that is made as `Head(config, vector_width, rngs=rngs)`."""

    def __call__(self, outputs: Outputs) -> Any:
        """Arrays that start with the axes `rows length`."""
        ...

    def loss(self, own: Any, outputs: Outputs, targets: Targets) -> Loss:
        """`own` is what the call gave. The training step averages over the positions that have a target."""
        ...
