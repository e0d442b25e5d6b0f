"""The forward pass, top to bottom: normalise, embed, run the pre-norm blocks, then each head."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from data_prep.document import Role
from data_prep.statistics import Statistics
from vmmoe_jax.config import Config, ModelConfig
from vmmoe_jax.kernels import Placement
from vmmoe_jax.metrics import unit
from vmmoe_jax.model.inputs import Inputs
from vmmoe_jax.model.layers import AttentionMask, Hidden, Vectors, attention_mask, linear, rms_norm, write_cache
from vmmoe_jax.model.moe import MixtureOfExperts, Routing
from vmmoe_jax.registry import HEADS, MIXERS

_FARTHEST_ENDING = 16  # one farther off counts as this far
_ENDING_GAIN = 4.0  # few windows have an ending, so its embedding has to learn faster


class Context(NamedTuple):
    """What a head may attend to, under the mask."""

    vectors: Float[Array, "rows keys vector_width"]  # normalised
    hidden: Float[Array, "rows keys width"]


class Outputs(NamedTuple):
    """Position `t` is about the concept after concept `t`."""

    hidden: Hidden  # the last layer's, after the final norm
    layers: Float[Array, "rows length layers width"]  # the residual stream after each block
    routing: Routing
    context: Context
    mask: AttentionMask
    heads: dict[str, Any]  # each head's outputs, by name. A head sees those of the heads before it
    expected: Vectors | None = None  # the mean head's, in the encoder's space
    predictions: Vectors | None = None  # the same, at the space's typical norm


class NetworkCache(NamedTuple):
    """One window a row, as far as it has been read."""

    slots: Array  # one number for each position that there is room for
    mixers: list[Any]  # by layer: attention's KV cache, or Mamba's state
    context: Context | None  # None if no head reads it


class Network(nnx.Module):
    def __init__(
        self, config: Config, *, vector_width: int, domains: int, placement: Placement, rngs: nnx.Rngs
    ) -> None:
        model, width, zeros = config.model, config.model.width, nnx.initializers.zeros_init()
        self.config, self.placement = config, placement
        self.normaliser = Normaliser(vector_width, whiten=model.whiten, dtype=placement.activation_type(config.train))
        self.concept = linear(vector_width, width, rngs=rngs)
        # Zero at first, so a position or a role that training never met adds no noise.
        self.position = nnx.Embed(model.max_window, width, embedding_init=zeros, rngs=rngs) if model.positions else None
        self.segment = nnx.Param(jnp.zeros((len(Role), width))) if model.segments else None
        self.remaining = nnx.Param(jnp.zeros((_FARTHEST_ENDING, width))) if model.endings else None
        self.dropout = nnx.Dropout(config.train.dropout, rngs=rngs)
        self.blocks = nnx.List(_blocks(config, domains, placement, rngs))
        self.final_norm = rms_norm(width, rngs=rngs)
        self.head_names = tuple(model.output_heads)
        heads = {name: HEADS[part](config, vector_width, rngs=rngs) for name, part in model.output_heads.items()}
        self.heads = nnx.data(heads)

    def __call__(
        self, inputs: Inputs, cache: NetworkCache | None = None, *, normalised: Vectors | None = None
    ) -> tuple[Outputs, NetworkCache | None]:
        """Reads packed windows, or carries on from a cache. `normalised` takes the place of the inputs' vectors."""
        vectors = self.normaliser(inputs.vectors) if normalised is None else normalised
        mask = attention_mask(inputs, cache and len(cache.slots))
        x = self.dropout(self.concept(vectors)) + self.embed_place(inputs, vectors.dtype)

        x, (layers, routing), mixer_caches = self.run_blocks(x, inputs, mask, cache and cache.mixers)
        hidden = self.dropout(self.final_norm(x))

        context = Context(vectors, hidden)
        if cache and cache.context:
            context = Context(*(write_cache(old, new, inputs) for old, new in zip(cache.context, context, strict=True)))
        outputs = Outputs(hidden, layers, routing, context, mask, heads={})
        for name in self.head_names:
            outputs.heads[name] = self.heads[name](outputs)

        expected = self.normaliser.undo(outputs.heads["mean"])
        outputs = outputs._replace(expected=expected, predictions=self.normaliser.stretch(expected))
        return outputs, cache and NetworkCache(cache.slots, mixer_caches, cache.context and context)

    def embed_place(self, inputs: Inputs, dtype: Any) -> Hidden:
        """Position, role and the distance to a given ending. One-hot products spare the small tables a scatter-add."""
        place = jnp.zeros((), dtype) if self.position is None else self.position(inputs.position).astype(dtype)
        if self.segment is not None:
            place += jax.nn.one_hot(inputs.role, len(Role), dtype=dtype) @ self.segment[...].astype(dtype)
        if self.remaining is not None:
            distance = jax.nn.one_hot(
                jnp.minimum(inputs.remaining, _FARTHEST_ENDING) - 1, _FARTHEST_ENDING, dtype=dtype
            )
            place += _ENDING_GAIN * distance @ self.remaining[...].astype(dtype)
        return place

    def run_blocks(
        self, x: Hidden, inputs: Inputs, mask: AttentionMask, caches: Sequence[Any] | None
    ) -> tuple[Hidden, tuple[Array, Routing], list[Any]]:
        """The last state, every layer's states and routing, and the mixers' caches."""
        if not self.blocks:
            none = jnp.zeros((*x.shape[:2], 0, self.config.model.experts))
            return x, (x[:, :, None][:, :, :0], Routing(none, none)), []
        apply = nnx.remat(Block.__call__) if self.config.train.remat else Block.__call__

        def in_turn(x: Hidden, blocks: Sequence[Block]) -> tuple[Hidden, tuple[Array, Routing], list[Any]]:
            by_layer, updated = [], []
            for block, cache in zip(blocks, caches or itertools.repeat(None), strict=False):
                x, routing, cache = apply(block, x, inputs, mask, cache)
                by_layer.append((x, routing))
                updated.append(cache)
            return x, jax.tree.map(lambda *layers: jnp.stack(layers, axis=2), *by_layer), updated

        if not self.config.train.scan_layers:
            return in_turn(x, self.blocks)
        # Each of `blocks` is then a stack, with a layer for every repeat of the mixers' pattern. Only training scans.
        scanned = nnx.scan(lambda x, blocks: in_turn(x, blocks)[:2], in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 2))
        x, by_layer = scanned(x, self.blocks)
        return x, jax.tree.map(lambda array: jax.lax.collapse(array, 2, 4), by_layer), []

    def init_cache(self, rows: int, capacity: int) -> NetworkCache:
        vectors, hidden = (jnp.zeros((rows, capacity, width)) for width in self.concept.kernel.shape)
        is_read = any(getattr(head, "reads_context", True) for head in self.heads.values())
        mixers = [block.mixer.init_cache(rows, capacity) for block in self.blocks]
        return NetworkCache(jnp.arange(capacity), mixers, Context(vectors, hidden) if is_read else None)


class Block(nnx.Module):
    def __init__(self, config: Config, domains: int, mixer: str, placement: Placement, *, rngs: nnx.Rngs) -> None:
        self.mesh = placement.mesh
        self.mixer_norm = rms_norm(config.model.width, rngs=rngs)
        self.mixer = MIXERS[mixer](config, rngs=rngs)
        if mixer == "attention" and placement.attention != "xla":  # not a plug-in, which may change the mask
            self.mixer.fused = placement
        self.moe_norm = rms_norm(config.model.width, rngs=rngs)
        self.moe = MixtureOfExperts(config, domains, placement, rngs=rngs)

    def __call__(self, x: Hidden, inputs: Inputs, mask: AttentionMask, cache: Any) -> tuple[Hidden, Routing, Any]:
        update, cache = self.mixer(self.mixer_norm(self._by_rows(x)), inputs, mask, cache)
        x = self._by_rows(x + update.astype(x.dtype))
        update, routing = self.moe(self.moe_norm(x), inputs)
        return x + update, routing, cache

    def _by_rows(self, x: Hidden) -> Hidden:
        if self.mesh is None:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names)))


def _blocks(config: Config, domains: int, placement: Placement, rngs: nnx.Rngs) -> list[Block]:
    model = config.model
    if not config.train.scan_layers:
        mixers = itertools.islice(itertools.cycle(model.mixers), model.layers)
        return [Block(config, domains, mixer, placement, rngs=rngs) for mixer in mixers]

    def stack(mixer: str) -> Block:
        keys = jax.random.split(rngs.params(), model.layers // len(model.mixers))
        return nnx.vmap(lambda key: Block(config, domains, mixer, placement, rngs=nnx.Rngs(key)))(keys)

    return [stack(mixer) for mixer in model.mixers]


class Normaliser(nnx.Module):
    """Centres vectors, and whitens or only scales them, by the training split. It travels with the weights."""

    def __init__(self, width: int, *, whiten: bool, dtype: str) -> None:
        self.dtype = dtype
        self.mean = nnx.Variable(jnp.zeros(width))
        self.forward = nnx.Variable(jnp.eye(width) if whiten else jnp.ones(()))
        self.inverse = nnx.Variable(jnp.eye(width) if whiten else jnp.ones(()))
        self.typical_norm = nnx.Variable(jnp.ones(()))

    def __call__(self, vectors: Array) -> Array:
        return jnp.dot((vectors - self.mean[...]).astype(self.dtype), self.forward[...].astype(self.dtype))

    def undo(self, normalised: Array) -> Array:
        return jnp.dot(normalised.astype(self.dtype), self.inverse[...].astype(self.dtype)) + self.mean[...]

    def stretch(self, vectors: Array) -> Array:
        """To the space's typical norm."""
        return unit(vectors) * self.typical_norm[...]


def normaliser_weights(statistics: Statistics, config: ModelConfig) -> dict[str, Any]:
    if config.whiten:
        forward = statistics.whitening(config.whitening_shrinkage)
    else:
        forward = statistics.covariance.diagonal().mean() ** -0.5
    inverse = np.linalg.inv(forward) if config.whiten else 1 / forward
    values = {"mean": statistics.mean, "forward": forward, "inverse": inverse, "typical_norm": statistics.typical_norm}
    return {f"normaliser.{name}": np.asarray(value, np.float32) for name, value in values.items()}
