"""A network's structure apart from its numbers, which are a flat dictionary in steps, checkpoints and bundles."""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
from flax import nnx
from jaxtyping import Array

from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import Placement
from vmmoe_jax.model.network import Network

Weights = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)


class Structure(Generic[Module]):
    """Of any module that `create` makes. Its `nnx.Param`s are trained, and its other variables stay as they start."""

    def __init__(self, create: Callable[[Noise], Module], placement: Placement) -> None:
        self._create, self.placement = lambda seed: create(Noise(seed)), placement
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._create(0)))
        self._tree = jax.tree.structure(state)
        variables = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
        self.trainable = tuple(name for name, variable in variables.items() if isinstance(variable, nnx.Param))
        self.shapes = {
            name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=placement.weight_sharding(name, v.shape))
            for name, v in variables.items()
        }

    def initial_weights(self, seed: Array | int) -> Weights:
        return dict(zip(self.shapes, jax.tree.leaves(nnx.state(self._create(seed))), strict=True))

    def build(self, weights: Weights) -> Module:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, [weights[name] for name in self.shapes]))

    def parameters(self) -> int:
        return sum(math.prod(self.shapes[name].shape) for name in self.trainable)


class Blueprint(Structure[Network]):
    def __init__(self, config: ModelConfig, *, vector_width: int, domains: int, placement: Placement) -> None:
        self.config, self.vector_width, self.domains = config, vector_width, domains
        super().__init__(
            lambda noise: Network(config, vector_width=vector_width, domains=domains, placement=placement, noise=noise),
            placement,
        )

    def parameters(self, *, active: bool = False) -> int:
        """All that are trained, or only those that one concept passes through."""
        share = self.config.active_experts if active else self.config.experts
        sizes = {name: math.prod(self.shapes[name].shape) for name in self.trainable}
        return sum(size * share // self.config.experts if ".experts." in name else size for name, size in sizes.items())
