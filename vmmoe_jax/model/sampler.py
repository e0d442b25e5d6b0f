"""The sample head: a distribution over the next vector, by flow matching, and the chance that a document ends.

A path runs from noise at time 0 to a concept at time 1, as `time * concept + (1 - time) * noise`. The head looks at a
point on it and names the clean concept. It only reads the backbone, and sends it no gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.layers import Linear, RMSNorm, SwiGLU

Vectors = Float[Array, "... vector_width"]
Time = Float[Array, "... 1"]

FLOW_STEPS = 12
# By this time the flow has settled what a concept says. The rest of the path would add noise that no text has.
_LAST_TIME = 0.6
_BLOCKS = 2
_FREQUENCIES = 8
_UNCONDITIONED = 0.1  # the share of training that guidance needs without a context
_END_WIDTH = 32
_END_PRIOR = -4.0  # the logit to start from: one concept in fifty ends its document


class Condition(NamedTuple):
    hidden: Float[Array, "... width"]
    guess: Vectors


class SampleHead(nnx.Module):
    def __init__(self, config: ModelConfig, vector_width: int, *, noise: Noise) -> None:
        width = config.sample_width
        self.condition = Linear(config.width + vector_width, width, gain=0.5, noise=noise)
        self.point = Linear(vector_width, width, gain=0.5, noise=noise)
        self.time = Linear(_FREQUENCIES, (_BLOCKS + 1) * width, gain=0, noise=noise)
        self.norms = nnx.List([RMSNorm(width) for _ in range(_BLOCKS)])
        self.blocks = nnx.List([SwiGLU(width, width, out_gain=0.5, noise=noise) for _ in range(_BLOCKS)])
        self.out = Linear(width, vector_width, gain=0, noise=noise)
        self.end_context = Linear(config.width, _END_WIDTH, gain=0.5, noise=noise)
        self.end_concept = Linear(vector_width, _END_WIDTH, gain=0.5, noise=noise)
        self.end_out = Linear(_END_WIDTH, 1, gain=0, noise=noise)

    def error(self, condition: Condition, clean: Vectors, noise: Noise) -> Float[Array, "..."]:
        """The loss at a random time. `noise` has a stream for each cell."""
        time, kept = _LAST_TIME * noise.uniform((1,)), noise.uniform((1,)) >= _UNCONDITIONED
        point = time * clean + (1 - time) * noise.normal(clean.shape[-1:])
        estimate = self._denoiser(Condition(condition.hidden * kept, condition.guess * kept))(point, time)
        return jnp.square(estimate - clean).mean(-1, dtype=jnp.float32)

    def sample(self, condition: Condition, start: Vectors, guidance: Array | None, steps: int = FLOW_STEPS) -> Vectors:
        """Follows the flow from the noise `start`. Guidance above one pushes away from what any context would give."""
        knowing, blind = self._denoiser(condition), self._denoiser(jax.tree.map(jnp.zeros_like, condition))
        stride = _LAST_TIME / steps

        def step(number: Array, state: tuple[Vectors, Vectors]) -> tuple[Vectors, Vectors]:
            point, time = state[0], jnp.full((1,), number * stride)
            clean = knowing(point, time).astype(point.dtype)
            if guidance is not None:
                clean += (guidance - 1) * (clean - blind(point, time))
            return point + (clean - point) * stride / (1 - time), clean

        return jax.lax.fori_loop(0, steps, step, (start, start))[1]

    def end_logit(self, condition: Condition, concept: Vectors) -> Float[Array, "..."]:
        """That `concept`, coming next, is its document's last."""
        both = jax.nn.gelu(self.end_context(condition.hidden) + self.end_concept(concept))
        return self.end_out(both)[..., 0].astype(jnp.float32) + _END_PRIOR

    def _denoiser(self, condition: Condition) -> Callable[[Vectors, Time], Vectors]:
        context, dtype = self.condition(jnp.concatenate(condition, axis=-1)), condition.hidden.dtype

        def denoise(point: Vectors, time: Time) -> Vectors:
            # What the guess does not explain of the point, at one scale throughout.
            surprise = 2 * (point - time * condition.guess) * (time**2 + (1 - time) ** 2) ** -0.5
            waves = jnp.cos(jnp.pi * time * jnp.arange(_FREQUENCIES)).astype(dtype)
            *scales, last = jnp.split(1 + self.time(waves), _BLOCKS + 1, axis=-1)
            x = context + self.point((condition.guess + surprise).astype(dtype))
            for norm, block, scale in zip(self.norms, self.blocks, scales, strict=True):
                x += block(norm(x) * scale)
            return condition.guess + self.out(x * last)

        return denoise
