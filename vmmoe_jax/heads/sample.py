"""The sample head, behind `sample` and `generate`: a flow-matching MLP with x0 prediction, and an end-of-text logit.

A path runs from noise at time 0 to a concept at time 1, as `time * concept + (1 - time) * noise`. The head only reads
the backbone, and sends it no gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from vmmoe_jax.config import Config
from vmmoe_jax.heads import Loss, Targets
from vmmoe_jax.metrics import weighted_sum
from vmmoe_jax.model.layers import SwiGLU, linear, rms_norm
from vmmoe_jax.model.network import Outputs
from vmmoe_jax.settings import Depth, Few, Rate, Share, Size, Weight, setting

Vectors = Float[Array, "... vector_width"]
Time = Float[Array, "... 1"]

_FREQUENCIES = 8
_END_WIDTH = 32
_END_PRIOR = -4.0  # the logit to start from: one concept in fifty ends its document


@dataclass(frozen=True)
class SampleSettings:
    width: Size = setting("model.sample_width", 384)
    blocks: Depth = setting("model.sample_blocks", 2)
    steps: Few = setting("model.flow_steps", 12)  # of Euler's method
    # By this time the flow has settled what a concept says. The rest of the path would add noise that no text has.
    last_time: Share = setting("model.flow_end", 0.6)
    weight: Weight = setting("loss.sample", 1.0)
    stride: Few = setting("loss.sample_stride", 1)  # the flow trains on one row in this many
    end_weight: Weight = setting("loss.end", 1.0)
    condition_dropout: Rate = setting("loss.condition_dropout", 0.1)  # for classifier-free guidance


class Condition(NamedTuple):
    hidden: Float[Array, "... width"]
    mean: Vectors


class SampleHead(nnx.Module):
    Settings = SampleSettings
    reads_context = False

    def __init__(self, config: Config, vector_width: int, *, rngs: nnx.Rngs) -> None:
        self.settings, self.rngs = config.read(SampleSettings), rngs.noise.fork()
        width, blocks = self.settings.width, self.settings.blocks
        self.condition = linear(config.model.width + vector_width, width, gain=0.5, rngs=rngs)
        self.point = linear(vector_width, width, gain=0.5, rngs=rngs)
        self.time = linear(_FREQUENCIES, (blocks + 1) * width, gain=0, rngs=rngs)
        self.norms = nnx.List([rms_norm(width, rngs=rngs) for _ in range(blocks)])
        self.blocks = nnx.List([SwiGLU(width, width, out_gain=0.5, rngs=rngs) for _ in range(blocks)])
        self.out = linear(width, vector_width, gain=0, rngs=rngs)
        self.end_context = linear(config.model.width, _END_WIDTH, gain=0.5, rngs=rngs)
        self.end_concept = linear(vector_width, _END_WIDTH, gain=0.5, rngs=rngs)
        self.end_out = linear(_END_WIDTH, 1, gain=0, rngs=rngs)

    def __call__(self, outputs: Outputs) -> Condition:
        return jax.lax.stop_gradient(Condition(outputs.hidden, outputs.heads["mean"]))

    def loss(self, condition: Condition, outputs: Outputs, targets: Targets) -> Loss:
        settings, key, rows = self.settings, self.rngs(), targets.some_rows(self.settings.stride)
        end = optax.sigmoid_binary_cross_entropy(self.end_logit(condition, targets.vectors), targets.batch.is_last)
        condition, clean, hashes = rows.take((condition, targets.vectors, targets.batch.target_hash))

        def draws(text_hash: Array) -> tuple[Array, Array]:
            """By the target's text and not its place, so that packing changes no loss."""
            first, second = jax.random.split(jax.random.fold_in(key, text_hash))
            return jax.random.uniform(first, (2,)), jax.random.normal(second, clean.shape[-1:])

        uniform, noise = jax.vmap(jax.vmap(draws))(hashes)
        time, kept = settings.last_time * uniform[..., :1], uniform[..., 1:] >= settings.condition_dropout
        denoise = self._denoiser(Condition(condition.hidden * kept, condition.mean * kept))
        error = jnp.square(denoise(time * clean + (1 - time) * noise, time) - clean).mean(-1, dtype=jnp.float32)
        error = rows.spread(error)
        loss = weighted_sum((settings.weight, error), (settings.end_weight, end))
        return loss, {"sample_loss": error, "end_loss": end}

    def sample(self, condition: Condition, noise: Vectors, guidance: Array | None, steps: int | None = None) -> Vectors:
        """Follows the flow from `noise`, with classifier-free guidance of that scale, if any."""
        conditional, unconditional = self._denoiser(condition), self._denoiser(jax.tree.map(jnp.zeros_like, condition))
        steps = steps or self.settings.steps
        stride = self.settings.last_time / steps

        def step(number: Array, state: tuple[Vectors, Vectors]) -> tuple[Vectors, Vectors]:
            point, time = state[0], jnp.full((1,), number * stride)
            clean = conditional(point, time).astype(point.dtype)
            if guidance is not None:
                clean += (guidance - 1) * (clean - unconditional(point, time))
            return point + (clean - point) * stride / (1 - time), clean

        return jax.lax.fori_loop(0, steps, step, (noise, noise))[1]

    def end_logit(self, condition: Condition, concept: Vectors) -> Float[Array, "..."]:
        """That `concept`, coming next, is its document's last."""
        both = jax.nn.gelu(self.end_context(condition.hidden) + self.end_concept(concept))
        return self.end_out(both)[..., 0].astype(jnp.float32) + _END_PRIOR

    def _denoiser(self, condition: Condition) -> Callable[[Vectors, Time], Vectors]:
        context, dtype = self.condition(jnp.concatenate(condition, axis=-1)), condition.hidden.dtype

        def denoise(point: Vectors, time: Time) -> Vectors:
            # What the mean does not explain of the point, at one scale throughout.
            residual = 2 * (point - time * condition.mean) * (time**2 + (1 - time) ** 2) ** -0.5
            waves = jnp.cos(jnp.pi * time * jnp.arange(_FREQUENCIES)).astype(dtype)
            *scales, last = jnp.split(1 + self.time(waves), len(self.blocks) + 1, axis=-1)
            x = context + self.point((condition.mean + residual).astype(dtype))
            for norm, block, scale in zip(self.norms, self.blocks, scales, strict=True):
                x += block(norm(x) * scale)
            return condition.mean + self.out(x * last)

        return denoise
