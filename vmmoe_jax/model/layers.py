"""The small pieces that blocks and heads are made of. Weights are float32; products run in the input's type."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.attention import Heads, attention
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.model.view import View

Hidden = Float[Array, "rows length width"]
Vectors = Float[Array, "rows length vector_width"]


def random_param(noise: Noise, shape: tuple[int, ...], *, std: float) -> nnx.Param:
    return nnx.Param((noise.uniform(shape) - 0.5) * (std * 12**0.5) if std else jnp.zeros(shape))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, gain: float = 1.0, noise: Noise) -> None:
        self.kernel = random_param(noise, (inputs, outputs), std=gain * inputs**-0.5)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        # As one matrix product: XLA's CPU library takes those, and not every product with more axes.
        return (x.reshape(-1, x.shape[-1]) @ self.kernel[...].astype(x.dtype)).reshape(*x.shape[:-1], -1)


class SwiGLU(nnx.Module):
    def __init__(self, width: int, hidden: int, *, out_gain: float, noise: Noise) -> None:
        self.up = Linear(width, 2 * hidden, noise=noise)
        self.down = Linear(hidden, width, gain=out_gain, noise=noise)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        gate, value = jnp.split(self.up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * value)


class RMSNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width))

    def __call__(self, x: Hidden) -> Hidden:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * self.scale[...]).astype(x.dtype)


@dataclass
class Dropout:
    """Draws a new mask at each call. The default does nothing, which is inference."""

    rate: float = 0.0
    noise: Noise | None = None
    expert_rate: float = 0.0

    def __call__(self, x: Array) -> Array:
        if self.noise is None or not self.rate:
            return x
        return jnp.where(self.noise.uniform(x.shape) < self.rate, 0, x / (1 - self.rate))

    def experts(self, clusters: Sequence[int]) -> Bool[Array, " experts"] | None:
        """Those that the whole batch must do without: the same share of each cluster, rounded down."""
        if self.noise is None or not self.expert_rate:
            return None
        mates = np.equal.outer(clusters, clusters)
        lot = self.noise.uniform((len(clusters),)).argsort()
        return (mates & (lot[:, None] > lot)).sum(-1) < (self.expert_rate * mates.sum(-1)).astype(int)


def split_heads(x: Hidden, heads: int) -> Heads:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, *, out_gain: float, noise: Noise) -> None:
        width, self.heads = config.width, config.heads
        self.qkv = Linear(width, 3 * width, noise=noise)
        self.out = Linear(width, width, gain=out_gain, noise=noise)

    def __call__(self, x: Hidden, rows: Rows, view: View) -> Hidden:
        query, key, value = jnp.split(split_heads(self.qkv(x), 3 * self.heads), 3, axis=1)
        mixed = attention(query, view.history(key), view.history(value), view.mask)
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))
