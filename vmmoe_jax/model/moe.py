"""The dropless top-k mixture of SwiGLU experts: its routers, the layer, and the auxiliary losses on its routing."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from vmmoe_jax.config import Config
from vmmoe_jax.kernels import Placement
from vmmoe_jax.kernels.dispatch import sharded_experts
from vmmoe_jax.kernels.experts import ExpertWeights, local_experts
from vmmoe_jax.metrics import Metrics, averages, computed, entropy, unit, weighted_sum
from vmmoe_jax.model.inputs import Inputs
from vmmoe_jax.model.layers import AttentionMask, Hidden, SwiGLU, fan_in_init, linear, residual_gain, top_k
from vmmoe_jax.registry import ROUTERS

Logits = Float[Array, "rows length experts"]


class SoftmaxRouter(nnx.Module):
    """A router gives each expert a logit. It may also have `gates`, to take the softmax's place in weighing them."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.scores = linear(config.model.width, config.model.experts, gain=0.5, rngs=rngs)

    def __call__(self, x: Hidden) -> Logits:
        return self.scores(x)


class XMoERouter(nnx.Module):
    """Cosines in a narrow space (Chi et al., 2022), so that routing does not pull hidden states toward the experts."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        narrow, self.temperature = max(config.model.experts // 2, 2), config.model.router_temperature
        self.project = linear(config.model.width, narrow, rngs=rngs)
        self.embeddings = nnx.Param(0.1 * rngs.params.normal((narrow, config.model.experts)))
        self.log_temperature = nnx.Param(jnp.full((), math.log(self.temperature)))

    def __call__(self, x: Hidden) -> Logits:
        return unit(self.project(x)) @ unit(self.embeddings[...].T).T / self.temperature

    def gates(self, logits: Logits) -> Logits:
        return jax.nn.softmax(logits * self.temperature * jnp.exp(-self.log_temperature[...]))


class Routing(NamedTuple):
    """Both are zero at padding. A network stacks its layers' on the axis before the experts."""

    probabilities: Float[Array, "rows length ... experts"]
    usage: Float[Array, "rows length ... experts"]  # 1 for each expert chosen


class Experts(nnx.Module):
    def __init__(self, config: Config, placement: Placement, *, rngs: nnx.Rngs) -> None:
        def matrices(inputs: int, outputs: int, gain: float) -> nnx.Param:
            init = nnx.with_partitioning(fan_in_init(gain, batch_axis=0), ("experts", "inputs", "outputs"))
            return nnx.Param(init(rngs.params(), (config.model.experts, inputs, outputs)))

        self.placement = placement
        self.up = matrices(config.model.width, 2 * config.model.expert_width, 1.0)
        self.down = matrices(config.model.expert_width, config.model.width, residual_gain(config))

    def __call__(self, x: Hidden, chosen: Array, gates: Array) -> Hidden:
        weights = ExpertWeights(self.up[...].astype(x.dtype), self.down[...].astype(x.dtype))
        concepts, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, chosen, gates))
        if self.placement.mesh:
            return sharded_experts(concepts, chosen, gates, weights, self.placement).reshape(x.shape)
        return local_experts(concepts, chosen, gates, weights, kernel=self.placement.matmul).reshape(x.shape)


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: Config, domains: int, placement: Placement, *, rngs: nnx.Rngs) -> None:
        model = config.model
        self.top_k, self.clusters = model.active_experts, tuple(model.cluster_of_expert)
        self.router = ROUTERS[model.router](config, rngs=rngs)
        # Domains start with a slight lean toward different clusters, and learn the rest.
        home = np.eye(model.cluster_count, dtype=np.float32)[np.arange(domains) % model.cluster_count]
        self.domain_bias = nnx.Param(jnp.asarray(0.1 * home))
        self.experts = Experts(config, placement, rngs=rngs)
        sizes, gain = (model.width, model.expert_width), residual_gain(config)
        self.shared = SwiGLU(*sizes, out_gain=gain, rngs=rngs) if model.shared_expert else None
        self.dropout_rate, self.deterministic = config.train.expert_dropout, False
        self.rngs = rngs.dropout.fork() if self.dropout_rate else None

    def __call__(self, x: Hidden, inputs: Inputs) -> tuple[Hidden, Routing]:
        with jax.default_matmul_precision("highest"):  # true float32, since near ties decide
            logits = self.router(x.astype(jnp.float32))
        logits += jax.nn.one_hot(inputs.domain, len(self.domain_bias)) @ self.domain_bias[:, np.array(self.clusters)]
        allowed = jnp.where(self._dropped(), -1e9, logits) if self.dropout_rate and not self.deterministic else logits
        chosen = top_k(allowed, self.top_k)
        picked = jax.nn.one_hot(chosen, logits.shape[-1])
        gates = (picked * getattr(self.router, "gates", jax.nn.softmax)(allowed)[..., None, :]).sum(-1)
        if self.top_k > 1:  # a lone gate of exactly one would leave the router without a gradient
            gates /= gates.sum(-1, keepdims=True)
        real = inputs.real[..., None]
        update = self.experts(x, jnp.where(real, chosen, -1), gates)  # padding goes to no expert
        if self.shared:
            update += self.shared(x)
        return update, Routing(jax.nn.softmax(logits) * real, picked.sum(-2) * real)

    def _dropped(self) -> Bool[Array, " experts"]:
        """Cluster-level expert dropout: the whole batch does without the same share of each cluster, rounded down."""
        assert self.rngs
        mates = np.equal.outer(self.clusters, self.clusters)
        lot = self.rngs.uniform((len(self.clusters),)).argsort()
        return (mates & (lot[:, None] > lot)).sum(-1) < (self.dropout_rate * mates.sum(-1)).astype(int)


def routing_loss(routing: Routing, inputs: Inputs, mask: AttentionMask, config: Config) -> tuple[Array, Metrics]:
    """Load balance over the batch, diversity in each window, and likeness in each cluster."""
    model, weights = config.model, config.loss
    if not model.layers:
        return jnp.zeros(()), {}
    load, clustering = routing.usage / model.active_experts, clustering_loss(routing.probabilities, config).mean(-1)
    metrics = averages(inputs.real, expert_load=load, clustering_loss=clustering)
    means = computed(averages(inputs.real, load=load, probabilities=routing.probabilities))
    balance = model.experts * (means["load"] * means["probabilities"]).sum(-1).mean()
    metrics |= averages(inputs.real.sum(), balance_loss=balance)

    window = Routing(*(jnp.einsum("rqk,rkle->rqle", mask.same_window.astype(jnp.float32), part) for part in routing))
    # A window that uses all of one cluster is diverse enough, so that this does not fight the domain tags.
    enough = math.log(model.experts / model.cluster_count)
    metrics |= averages(
        inputs.real & (inputs.position == 0),
        diversity_loss=jax.nn.relu(enough - entropy(window.probabilities)).mean(-1),
        expert_entropy=entropy(window.usage).mean(-1),
    )
    loss = weighted_sum(
        (weights.balance, balance),
        (weights.diversity, metrics["diversity_loss"].compute()),
        (weights.clustering, metrics["clustering_loss"].compute()),
    )
    return loss, metrics


def clustering_loss(probabilities: Float[Array, "... experts"], config: Config) -> Float[Array, "..."]:
    """MoEC's (Xie et al., 2023): the number of experts, times the mean over clusters of the variance inside each."""
    model = config.model
    member = np.eye(model.cluster_count, dtype=np.float32)[model.cluster_of_expert]

    def by_cluster(values: Array) -> Array:
        return (values[..., None] * member).sum(-2) / member.sum(0)

    means = by_cluster(probabilities)
    variance = by_cluster(jnp.square(probabilities - (means[..., None, :] * member).sum(-1))).mean(-1)
    if config.loss.cluster_gap and model.cluster_count > 1:
        second, best = jnp.unstack(jnp.sort(means)[..., -2:], axis=-1)
        variance *= jnp.exp(-config.loss.cluster_gap * (best - second) / jnp.maximum(best, 1e-9))
    return model.experts * variance
