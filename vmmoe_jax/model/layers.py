"""NNX's layers as this model sets them up, and causal self-attention over packed windows, with its KV cache.

Weights are float32. Each layer computes in the type of its input.
"""

import functools
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from vmmoe_jax.config import Config
from vmmoe_jax.kernels import Placement
from vmmoe_jax.kernels.attention import fused_attention
from vmmoe_jax.kernels.experts import swiglu
from vmmoe_jax.model.inputs import Inputs

Hidden = Float[Array, "rows length width"]
Vectors = Float[Array, "rows length vector_width"]
Heads = Float[Array, "rows heads length head_width"]
KVCache = tuple[Heads, Heads]


def fan_in_init(gain: float = 1.0, **axes: Any) -> nnx.Initializer:
    """Outputs start `gain` times as large as the inputs."""
    if not gain:
        return nnx.initializers.zeros_init()
    return nnx.initializers.variance_scaling(gain**2, "fan_in", "uniform", **axes)


def residual_gain(config: Config) -> float:
    """For a branch's last layer. It keeps the residual stream's size the same at any depth."""
    return (2 * config.model.layers) ** -0.5


def linear(inputs: int, outputs: int, *, gain: float = 1.0, rngs: nnx.Rngs) -> nnx.Linear:
    options: dict[str, Any] = {"dot_general": _matmul, "promote_dtype": _in_type_of_input}
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=fan_in_init(gain), rngs=rngs, **options)


def rms_norm(width: int, *, rngs: nnx.Rngs) -> nnx.RMSNorm:
    options: dict[str, Any] = {"promote_dtype": _in_type_of_input}
    return nnx.RMSNorm(width, rngs=rngs, **options)


def together(x: Array, *layers: nnx.Linear) -> list[Array]:
    """Each `linear` of `x`. For narrow ones, whose cost is in reading `x` and in writing its gradient."""
    kernel = jnp.concatenate([layer.kernel[...] for layer in layers], axis=1).astype(x.dtype)
    return jnp.split(_matmul(x, kernel), list(accumulate(layer.out_features for layer in layers[:-1])), axis=-1)


def _matmul(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """With the leading axes flattened. On a CPU, forward and backward take half as long again without."""
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)


def _in_type_of_input(arrays: tuple[Any, ...], **_: Any) -> tuple[Any, ...]:
    return jax.tree.map(lambda array: array.astype(arrays[0].dtype), arrays)


class SwiGLU(nnx.Module):
    def __init__(self, width: int, hidden: int, *, out_gain: float, rngs: nnx.Rngs) -> None:
        self.up = linear(width, 2 * hidden, rngs=rngs)
        self.down = linear(hidden, width, gain=out_gain, rngs=rngs)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return self.down(swiglu(self.up(x)))


def top_k(values: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """`jax.lax.top_k`'s indices, by repeated maxima, which need no sort and stay on the device that holds the row."""
    indices = []
    for _ in range(k):
        indices.append(values.argmax(-1))
        values = jnp.where(indices[-1][..., None] == jnp.arange(values.shape[-1]), -jnp.inf, values)
    return jnp.stack(indices, -1)


class AttentionMask(NamedTuple):
    """How each position stands to each key. The keys are the row's own positions, or the slots of a cache."""

    visible: Bool[Array, "rows length keys"]  # causal, and inside the window
    distance: Int[Array, "rows length keys"]  # concepts between the key and the position's target
    is_first: Bool[Array, "rows length keys"]  # the key opens the window
    is_ending: Bool[Array, "rows length keys"]  # it is a given ending, and so lies beyond the target
    same_window: Bool[Array, "#rows #keys #keys"]


def attention_mask(inputs: Inputs, capacity: int | None = None) -> AttentionMask:
    """For packed rows, in which padding is a window of its own. With a cache's `capacity`, for one window a row."""
    if capacity is None:
        same_window = inputs.sequence_id[:, :, None] == inputs.sequence_id[:, None, :]
        visible, key_position = jnp.tril(same_window), inputs.position[:, None]
    else:
        same_window, key_position = jnp.ones((1, 1, 1), bool), jnp.arange(capacity)
        visible = inputs.position[..., None] >= key_position
    remaining, is_first = inputs.remaining[..., None], visible & (key_position == 0)
    is_ending = is_first & (remaining > 0)
    distance = jnp.where(is_ending, remaining - 1, jnp.abs(inputs.position[..., None] - key_position))
    return AttentionMask(visible, distance, is_first, is_ending, same_window)


def write_cache(cached: Float[Array, "... keys n"], new: Float[Array, "... length n"], inputs: Inputs) -> Array:
    """All rows of a cache are in step."""
    return jax.lax.dynamic_update_slice_in_dim(cached, new, inputs.position[0, 0], axis=new.ndim - 2)


def split_heads(x: Hidden, heads: int) -> Heads:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def attention_weights(query: Heads, key: Heads, visible: Array, bias: Array | float = 0.0) -> Array:
    """In the type of the inputs. The softmax between is in float32."""
    logits = jnp.einsum("rhqd,rhkd->rhqk", query * query.shape[-1] ** -0.5, key).astype(jnp.float32)
    return _softmax(jnp.where(visible[:, None], logits + bias, -1e30), query.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(logits: Array, dtype: Any) -> Array:
    """Its gradient is taken from its result, so that the float32 logits are neither kept nor worked out again."""
    return jax.lax.optimization_barrier(jax.nn.softmax(logits).astype(dtype))


@_softmax.defjvp
def _softmax_tangent(dtype: Any, logits: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, (tangent,) = _softmax(*logits, dtype), tangents
    return weights, (weights * (tangent - (weights * tangent).sum(-1, keepdims=True))).astype(dtype)


def attention(query: Heads, key: Heads, value: Heads, visible: Bool[Array, "#rows #length #keys"]) -> Heads:
    """Heads come before positions. JAX's and NNX's attention have them after, and take 1.3 times as long on a CPU."""
    return attention_weights(query, key, visible) @ value


class Attention(nnx.Module):
    """NNX's own cache takes one position at a time, and hides in the module. This one takes a prompt, in the open."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.width, self.heads = config.model.width, config.model.heads
        self.qkv = linear(self.width, 3 * self.width, rngs=rngs)
        self.out = linear(self.width, self.width, gain=residual_gain(config), rngs=rngs)
        self.fused: Placement | None = None  # for a kernel that knows the windows, and reads no mask

    def init_cache(self, rows: int, capacity: int) -> KVCache:
        empty = jnp.zeros((rows, self.heads, capacity, self.width // self.heads))
        return empty, empty

    def __call__(
        self, x: Hidden, inputs: Inputs, mask: AttentionMask, cache: KVCache | None
    ) -> tuple[Hidden, KVCache | None]:
        if self.fused and cache is None:
            # Three products, since a kernel takes whole arrays and slices of one would be copied.
            kernels = jnp.split(self.qkv.kernel[...].astype(x.dtype), 3, axis=1)
            query, key, value = (_matmul(x, kernel).reshape(*x.shape[:2], self.heads, -1) for kernel in kernels)
            return self.out(fused_attention(query, key, value, inputs.sequence_id, self.fused).reshape(x.shape)), None
        query, key, value = (split_heads(part, self.heads) for part in jnp.split(self.qkv(x), 3, axis=-1))
        if cache is not None:
            key, value = cache = write_cache(cache[0], key, inputs), write_cache(cache[1], value, inputs)
        return self.out(attention(query, key, value, mask.visible).swapaxes(1, 2).reshape(x.shape)), cache
