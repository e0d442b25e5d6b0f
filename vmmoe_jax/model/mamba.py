"""The Mamba-2 mixer (Dao and Gu, 2024). What it keeps of a window has one size, however long the window is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from vmmoe_jax.config import Config
from vmmoe_jax.kernels.scan import ScanInputs, State, chunked_scan
from vmmoe_jax.model.inputs import Inputs
from vmmoe_jax.model.layers import AttentionMask, Hidden, fan_in_init, linear, residual_gain, rms_norm

_TAPS = 4


class MambaCache(NamedTuple):
    recent: Float[Array, "rows taps-1 channels"]  # the convolution's last inputs
    state: State


class Convolution(nnx.Module):
    """Causal and depthwise. Unlike `nnx.Conv`, it is blind to what lies before a window's start."""

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.taps = nnx.Param(fan_in_init()(rngs.params(), (_TAPS, channels)))

    def __call__(self, x: Float[Array, "rows length channels"], inputs: Inputs, recent: Array) -> tuple[Array, Array]:
        taps, reach = self.taps[...].astype(x.dtype), _TAPS - 1
        line = jnp.concatenate([recent.astype(x.dtype), x], axis=1)
        lagged = (line[:, reach - lag :][:, : x.shape[1]] for lag in range(_TAPS))
        terms = [jnp.where(inputs.position[..., None] >= lag, a * taps[lag], 0) for lag, a in enumerate(lagged)]
        last = inputs.real.sum(1)[:, None, None] + jnp.arange(reach)[:, None]
        return sum(terms[1:], terms[0]), jnp.take_along_axis(line, last, axis=1)


class Mamba(nnx.Module):
    """Its inner width is the model's, which makes it a little smaller than the attention that it replaces."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.width, self.heads, self.state_width = config.model.width, config.model.heads, config.model.state_width
        self.channels = self.width + 2 * self.state_width
        self.project = linear(self.width, self.width + self.channels + self.heads, rngs=rngs)
        self.convolution = Convolution(self.channels, rngs=rngs)
        # The heads start with memories from a few concepts long to about a hundred.
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(jnp.geomspace(0.1, 0.01, self.heads))))
        self.log_rate = nnx.Param(jnp.log(jnp.linspace(4, 1, self.heads)))
        self.skip = nnx.Param(jnp.ones(self.heads))
        self.norm = rms_norm(self.width, rngs=rngs)
        self.out = linear(self.width, self.width, gain=residual_gain(config), rngs=rngs)

    def init_cache(self, rows: int, capacity: int) -> MambaCache:
        state = jnp.zeros((rows, self.heads, self.width // self.heads, self.state_width))
        return MambaCache(jnp.zeros((rows, _TAPS - 1, self.channels)), state)

    def __call__(
        self, x: Hidden, inputs: Inputs, mask: AttentionMask, cache: MambaCache | None
    ) -> tuple[Hidden, MambaCache | None]:
        recent, state = cache or self.init_cache(len(x), 0)
        gate, mixed, step = jnp.split(self.project(x), [self.width, self.width + self.channels], axis=-1)
        mixed, recent = self.convolution(mixed, inputs, recent)
        value, key, query = jnp.split(jax.nn.silu(mixed), [self.width, self.width + self.state_width], axis=-1)
        value = value.reshape(*x.shape[:2], self.heads, -1)
        # Padding takes no time, and so leaves the state alone.
        step = jax.nn.softplus(step.astype(jnp.float32) + self.step_bias[...]) * inputs.real[..., None]
        written, log_decay = step[..., None].astype(x.dtype) * value, -step * jnp.exp(self.log_rate[...])
        y, state = chunked_scan(ScanInputs(query, key, written, log_decay, inputs.position == 0), state)
        y += self.skip[...].astype(x.dtype)[:, None] * value
        return self.out(self.norm(y.reshape(x.shape) * jax.nn.silu(gate))), cache and MambaCache(recent, state)
