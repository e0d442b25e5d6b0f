"""A model apart from its numbers. Those are one flat dictionary, with the same names in steps and in storage."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import make_single_device_sharding
from jaxtyping import Array

from data_prep.lineage import Lineage
from data_prep.space import Space
from vmmoe_jax import prng
from vmmoe_jax.config import Config
from vmmoe_jax.kernels import Placement
from vmmoe_jax.model.network import Network

Weights = dict[str, Array]
Shapes = dict[str, jax.ShapeDtypeStruct]
Axes = tuple[str | None, ...]

_LOOKED_UP = ("position.embedding", "segment", "remaining")


class ModelDef[Module: nnx.Module]:
    """The graph definition of whatever `create` makes, and each weight's shape and logical axes.

    `nnx.Param`s are trained, and other variables are stored too. RNG state is not: `merge` seeds it afresh.
    Weights whose names start with `stacked` have a first axis of layers.
    """

    def __init__(self, create: Callable[[nnx.Rngs], Module], *, stacked: str | None = None) -> None:
        self._create = create
        self._graphdef, state = nnx.split(nnx.eval_shape(lambda: self._seeded(0)))
        self._tree, self._variables = jax.tree.structure(state), _by_name(state)
        stored = {name: v for name, v in self._variables.items() if not isinstance(v, nnx.RngState)}
        self.trainable = tuple(name for name, variable in stored.items() if isinstance(variable, nnx.Param))
        self.shapes: Shapes = {name: jax.ShapeDtypeStruct(v.shape, v.dtype) for name, v in stored.items()}
        self.axes = {name: _axes(v, bool(stacked and name.startswith(stacked))) for name, v in stored.items()}
        self.matrices = {name: "outputs" in self.axes[name] for name in self.trainable}  # a mask for weight decay

    def _seeded(self, seed: Array | int) -> Module:
        with nnx.use_eager_sharding(False):  # the axes are logical ones, which `training/sharding.py` maps to a mesh
            return self._create(nnx.Rngs(prng.key(seed)))

    def init(self, seed: Array | int) -> Weights:
        return self.weights_of(self._seeded(seed))

    def weights_of(self, model: Module) -> Weights:
        variables = _by_name(nnx.state(model))
        return {name: variables[name].get_value() for name in self.shapes}

    def merge(self, weights: Weights, key: Array | None = None) -> Module:
        """In training mode with a PRNG key, and in evaluation mode without."""

        def value(number: int, name: str, variable: Any) -> Array:
            if isinstance(variable, nnx.RngKey):
                return jax.random.split(jax.random.fold_in(prng.key(0) if key is None else key, number), variable.shape)
            return weights[name] if name in self.shapes else jnp.zeros(variable.shape, variable.dtype)

        leaves = [value(number, *named) for number, named in enumerate(self._variables.items())]
        model = nnx.merge(self._graphdef, jax.tree.unflatten(self._tree, leaves))
        (model.eval if key is None else model.train)()
        return model

    def parameters(self) -> int:
        return sum(self.shapes[name].size for name in self.trainable)

    def shapes_on(self, platform: str | None = None) -> Shapes:
        """For reading the weights onto one device."""
        sharding = make_single_device_sharding(jax.local_devices(backend=platform)[0])
        return {name: like.update(sharding=sharding) for name, like in self.shapes.items()}


def _by_name(state: nnx.State) -> dict[str, Any]:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}


def _axes(variable: Any, stacked: bool) -> Axes:
    """A matrix that `nnx.with_partitioning` did not mark ends in inputs and outputs."""
    ndim = len(variable.shape) - stacked
    plain = (*[None] * (ndim - 2), "inputs", "outputs") if ndim > 1 else (None,) * ndim
    return ("layers",) * stacked + tuple(variable.get_metadata().get("out_sharding") or plain)


class NetworkDef(ModelDef[Network]):
    def __init__(self, config: Config, *, vector_width: int, domains: int, placement: Placement | None = None) -> None:
        self.config, self.vector_width, self.domains = config, vector_width, domains
        self.placement = placement = placement or Placement.on_one_device()
        super().__init__(
            lambda rngs: Network(config, vector_width=vector_width, domains=domains, placement=placement, rngs=rngs),
            stacked="blocks." if config.train.scan_layers else None,
        )

    def expert_parameters(self) -> int:
        return sum(self.shapes[name].size for name in self.trainable if "experts" in self.axes[name])

    def active_parameters(self) -> int:
        """Those that one concept passes through."""
        model = self.config.model
        return self.parameters() - self.expert_parameters() * (model.experts - model.active_experts) // model.experts

    def flops_per_concept(self) -> int:
        """Forward and backward through the active matrices. Attention and ranking scores earn no credit."""
        looked_up = sum(math.prod(self.shapes[name].shape) for name in _LOOKED_UP if name in self.shapes)
        return 6 * (self.active_parameters() - looked_up)

    def unstacked(self, weights: Weights) -> Weights:
        """From this layout to one block for each layer, which is that of bundles and inference."""
        stacks = self._stacks()
        layers = {layer: weights[name][n] for name in stacks for n, layer in enumerate(stacks[name])}
        return {name: weight for name, weight in weights.items() if name not in stacks} | layers

    def stacked(self, weights: Weights) -> Weights:
        """The other way."""
        stacks = {name: jnp.stack([weights[layer] for layer in layers]) for name, layers in self._stacks().items()}
        return {name: weights[name] for name in self.shapes if name in weights} | stacks

    def _stacks(self) -> dict[str, list[str]]:
        """The names of each stack's layers."""
        model = self.config.model
        names = (name.split(".", 2) for name, axes in self.axes.items() if "layers" in axes)
        return {
            f"blocks.{first}.{rest}": [f"blocks.{n}.{rest}" for n in range(int(first), model.layers, len(model.mixers))]
            for _, first, rest in names
        }


@dataclass(frozen=True)
class StoredModel:
    """A trained model, as a run or a bundle hands it over."""

    config: Config  # the `model.*` keys alone
    space: Space
    domains: tuple[str, ...]
    run_id: str
    step: int
    longest_window: int
    read: Callable[[Shapes], Weights]  # straight into the shardings of the shapes
    lineage: Lineage = Lineage()  # noqa: RUF009 (it is frozen)
    scanned: bool = False  # whether `read` gives the layers stacked

    @functools.cached_property
    def model_def(self) -> NetworkDef:
        return NetworkDef(self.config, vector_width=self.space.width, domains=len(self.domains))

    def weights(self, place: Callable[[ModelDef], Shapes] = ModelDef.shapes_on) -> Weights:
        """Unstacked, on the devices that `place` names."""
        stored = self.model_def
        if self.scanned:
            config = dataclasses.replace(self.config, train=dataclasses.replace(self.config.train, scan_layers=True))
            stored = NetworkDef(config, vector_width=stored.vector_width, domains=stored.domains)
        return stored.unstacked(self.read(place(stored)))
