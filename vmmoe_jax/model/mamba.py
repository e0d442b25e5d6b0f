"""The Mamba-2 mixer (Dao and Gu, 2024). What it keeps of a window has one size, however long the window is."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.scan import Cells, chunked_scan
from vmmoe_jax.model.layers import Hidden, Linear, RMSNorm, random_param
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.model.view import View

_TAPS = 4


class Convolution(nnx.Module):
    """Causal, a channel at a time, and blind to what lies before a window's start."""

    def __init__(self, channels: int, *, noise: Noise) -> None:
        self.taps = random_param(noise, (_TAPS, channels), std=_TAPS**-0.5)

    def __call__(self, x: Float[Array, "rows length channels"], rows: Rows, view: View) -> Array:
        taps, reach = self.taps[...].astype(x.dtype), _TAPS - 1

        def advance(before: Array) -> tuple[Array, Array]:
            line = jnp.concatenate([before, x], axis=1)
            lagged = (line[:, reach - lag :][:, : x.shape[1]] for lag in range(_TAPS))
            terms = [jnp.where(rows.position[..., None] >= lag, a * taps[lag], 0) for lag, a in enumerate(lagged)]
            last = rows.real.sum(1)[:, None, None] + jnp.arange(reach)[:, None]
            return sum(terms[1:], terms[0]), jnp.take_along_axis(line, last, axis=1)

        return view.recur(advance, jnp.zeros((len(x), reach, x.shape[-1]), x.dtype))


class Mamba(nnx.Module):
    """Its inner width is the model's, which makes it a little smaller than the attention that it replaces."""

    def __init__(self, config: ModelConfig, *, out_gain: float, noise: Noise) -> None:
        width, self.heads, self.state_width = config.width, config.heads, config.state_width
        self.project = Linear(width, 2 * width + 2 * self.state_width + self.heads, noise=noise)
        self.convolution = Convolution(width + 2 * self.state_width, noise=noise)
        # The heads start with memories from a few concepts long to about a hundred.
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(jnp.geomspace(0.1, 0.01, self.heads))))
        self.log_rate = nnx.Param(jnp.log(jnp.linspace(4, 1, self.heads)))
        self.skip = nnx.Param(jnp.ones(self.heads))
        self.norm = RMSNorm(width)
        self.out = Linear(width, width, gain=out_gain, noise=noise)

    def __call__(self, x: Hidden, rows: Rows, view: View) -> Hidden:
        width = x.shape[-1]
        gate, mixed, step = jnp.split(self.project(x), [width, 2 * (width + self.state_width)], axis=-1)
        mixed = jax.nn.silu(self.convolution(mixed, rows, view))
        value, key, query = jnp.split(mixed, [width, width + self.state_width], axis=-1)
        value = value.reshape(*x.shape[:2], self.heads, -1)
        # Padding takes no time, and so leaves the state alone.
        step = jax.nn.softplus(step.astype(jnp.float32) + self.step_bias[...]) * rows.real[..., None]
        log_decay = -step * jnp.exp(self.log_rate[...])
        cells = Cells(query, key, step[..., None].astype(x.dtype) * value, log_decay, rows.position == 0)
        empty = jnp.zeros((len(x), *value.shape[2:], self.state_width))
        y = view.recur(lambda state: chunked_scan(cells, state), empty)
        y += self.skip[...].astype(x.dtype)[:, None] * value
        return self.out(self.norm(y.reshape(x.shape) * jax.nn.silu(gate)))
