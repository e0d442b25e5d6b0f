"""What keeps the routers healthy: balance over a batch, diversity in a window, and likeness in a cluster."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vmmoe_jax import metrics
from vmmoe_jax.config import Config
from vmmoe_jax.kernels.attention import same_window
from vmmoe_jax.model.moe import Routing
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.train.tally import Tally


def routing_terms(routing: Routing, rows: Rows, config: Config) -> Tally:
    model = config.model
    per_concept = Tally.of(
        rows.real,
        expert_load=routing.usage / model.active_experts,
        clustering_loss=clustering(routing.probabilities, config).mean(-1),
    )
    attraction = Tally.of(rows.real, probabilities=routing.probabilities).compute()["probabilities"]
    balance = model.experts * (per_concept.compute()["expert_load"] * attraction).sum(-1).mean()

    members = same_window(rows.sequence_id).astype(jnp.float32)
    window = Routing(*(jnp.einsum("rqk,rkle->rqle", members, part) for part in routing))
    # A window that uses all of one cluster is diverse enough, so that this does not fight the domain tags.
    target = math.log(model.experts / model.cluster_count)
    per_window = Tally.of(
        rows.real & (rows.position == 0),
        diversity_loss=jax.nn.relu(target - metrics.entropy(window.probabilities)).mean(-1),
        expert_entropy=metrics.entropy(window.usage).mean(-1),
    )
    return per_concept | per_window | Tally.of(rows.real.sum(), balance_loss=balance)


def clustering(probabilities: Float[Array, "... experts"], config: Config) -> Float[Array, "..."]:
    """MoEC's loss: the number of experts, times the mean over clusters of the variance inside each."""
    model = config.model
    member = jax.nn.one_hot(jnp.array(model.cluster_of_expert), model.cluster_count)

    def by_cluster(values: Array) -> Array:
        return (values[..., None] * member).sum(-2) / member.sum(0)

    means = by_cluster(probabilities)
    variance = by_cluster(jnp.square(probabilities - (means[..., None, :] * member).sum(-1))).mean(-1)
    if config.loss.cluster_gap and model.cluster_count > 1:
        second, best = jnp.unstack(means.sort(-1)[..., -2:], axis=-1)
        variance *= jnp.exp(-config.loss.cluster_gap * (best - second) / jnp.maximum(best, 1e-9))
    return model.experts * variance
