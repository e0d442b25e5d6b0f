"""What is read off the backbone. Each head owns its settings, parameters, loss and metrics."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vmmoe_jax.kernels import Placement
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
    placement: Placement

    def some_rows(self, stride: int) -> "SomeRows":
        """In training, one of every `stride` rows, or of as many as divide them. A hash of the text says which."""
        hashes = self.batch.target_hash[:, 0]
        stride = math.gcd(stride, len(hashes)) if self.training else 1
        return SomeRows((hashes[::stride] % stride).astype(jnp.int32), stride)


class SomeRows(NamedTuple):
    """One of every few neighbouring rows, which a device already holds."""

    picks: Int[Array, " groups"]
    stride: int

    def take[Tree](self, by_rows: Tree) -> Tree:
        def of_array(array: Array) -> Array:
            groups = array.reshape(len(self.picks), self.stride, *array.shape[1:])
            return jax.lax.optimization_barrier(jax.vmap(lambda group, row: group[row])(groups, self.picks))

        return by_rows if self.stride == 1 else jax.tree.map(of_array, by_rows)

    def spread(self, values: PerPosition) -> PerPosition:
        """Back among all rows, where each stands for its group in an average."""
        weights = self.stride * jax.nn.one_hot(self.picks, self.stride)
        return (weights[..., None] * values[:, None]).reshape(-1, values.shape[-1])


class Head(Protocol):
    """An `nnx.Module` that is made as `Head(config, vector_width, rngs=rngs)`."""

    def __call__(self, outputs: Outputs) -> Any:
        """Arrays that start with the axes `rows length`."""
        ...

    def loss(self, own: Any, outputs: Outputs, targets: Targets) -> Loss:
        """`own` is what the call gave. The training step averages over the positions that have a target."""
        ...
