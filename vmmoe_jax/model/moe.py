"""The dropless top-k mixture of SwiGLU experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.dispatch import sharded_experts
from vmmoe_jax.kernels.experts import ExpertWeights
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import Placement
from vmmoe_jax.kernels.top_k import top_k
from vmmoe_jax.model.layers import Dropout, Hidden, SwiGLU, random_param
from vmmoe_jax.model.routers import ROUTERS
from vmmoe_jax.model.rows import Rows


class Routing(NamedTuple):
    """Both are zero at padding. A network stacks its layers' on the axis before the experts."""

    probabilities: Float[Array, "rows length ... experts"]
    usage: Float[Array, "rows length ... experts"]  # 1 for each expert chosen


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, *, out_gain: float, noise: Noise) -> None:
        experts, width, hidden = config.experts, config.width, config.expert_width
        self.up = random_param(noise, (experts, width, 2 * hidden), std=width**-0.5)
        self.down = random_param(noise, (experts, hidden, width), std=out_gain * hidden**-0.5)

    def __call__(self, x: Hidden, chosen: Array, gates: Array, placement: Placement) -> Hidden:
        weights = ExpertWeights(self.up[...].astype(x.dtype), self.down[...].astype(x.dtype))
        concepts, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, chosen, gates))
        return sharded_experts(concepts, chosen, gates, weights, placement).reshape(x.shape)


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: ModelConfig, domains: int, *, out_gain: float, noise: Noise) -> None:
        self.top_k = config.active_experts
        self.router = ROUTERS[config.router](config, domains, noise=noise)
        self.experts = Experts(config, out_gain=out_gain, noise=noise)
        self.shared = (
            SwiGLU(config.width, config.expert_width, out_gain=out_gain, noise=noise) if config.shared_expert else None
        )

    def __call__(self, x: Hidden, rows: Rows, dropout: Dropout, placement: Placement) -> tuple[Hidden, Routing]:
        logits, gate_logits = self.router(x, rows.domain)
        if (dropped := dropout.experts(self.router.clusters)) is not None:
            gate_logits = jnp.where(dropped, -jnp.inf, gate_logits)
        chosen = top_k(gate_logits, self.top_k)
        picked = jax.nn.one_hot(chosen, logits.shape[-1])
        gates = (picked * jax.nn.softmax(gate_logits)[..., None, :]).sum(-1)
        if self.top_k > 1:  # a lone gate of exactly one would leave the router without a gradient
            gates /= gates.sum(-1, keepdims=True)
        real = rows.real[..., None]
        update = self.experts(x, jnp.where(real, chosen, -1), gates, placement)  # padding goes to no expert
        if self.shared:
            update += self.shared(x)
        return update, Routing(jax.nn.softmax(logits) * real, picked.sum(-2) * real)
