"""Taking concepts to experts on other devices and back. Every collective of the expert layer is in this file."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from vmmoe_jax.config import Matmul
from vmmoe_jax.kernels import Placement
from vmmoe_jax.kernels.experts import ExpertWeights, Sorting, local_experts

USUAL_SKEW = 1.5  # times its even share, which a device of the exchange has room for


def sharded_experts(
    x: Float[Array, "concepts width"],
    chosen: Int[Array, "concepts k"],
    gates: Float[Array, "concepts k"],
    weights: ExpertWeights,
    placement: Placement,
) -> Float[Array, "concepts width"]:
    """`local_experts` over a mesh. Weights are gathered over fsdp only: over the expert axis, the concepts travel."""
    mesh = placement.mesh
    assert mesh

    def on_device(x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
        # A collective over an axis of one device would still copy its operand.
        if mesh.shape["fsdp"] > 1:
            weights = jax.lax.all_gather(weights, "fsdp", axis=1, tiled=True)
        if mesh.shape["expert"] == 1:
            return local_experts(x, chosen, gates, weights, kernel=placement.matmul)
        if placement.dispatch == "all_gather":
            return by_gathering(x, chosen, gates, weights, kernel=placement.matmul)
        return by_exchange(x, chosen, gates, weights, kernel=placement.matmul, axes=mesh.axis_names)

    # Naming a data axis of one device splits nothing, and spares the gradients a sum over it.
    weight_spec = P(("data", "expert") if mesh.shape["data"] == 1 else "expert", "fsdp")
    rows = P(mesh.axis_names)
    specs = (rows, rows, rows, weight_spec)
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)(
        x, chosen, gates, weights
    )


def by_gathering(x: Array, chosen: Array, gates: Array, weights: ExpertWeights, *, kernel: Matmul) -> Array:
    """Every device sees all concepts of its expert axis and serves its own experts' share of them."""
    x, chosen, gates = jax.lax.all_gather((x, chosen, gates), "expert", tiled=True)
    first = jax.lax.axis_index("expert") * len(weights.up)
    return jax.lax.psum_scatter(local_experts(x, chosen - first, gates, weights, kernel=kernel), "expert", tiled=True)


def by_exchange(x: Array, chosen: Array, gates: Array, weights: ExpertWeights, *, kernel: Matmul, axes: Any) -> Array:
    """Each concept goes to its own experts' devices alone, so traffic does not grow with the expert axis."""
    peers, local = jax.lax.axis_size("expert"), len(weights.up)
    worst, usual = peers * len(x) * min(chosen.shape[1], local), int(USUAL_SKEW * chosen.size)
    exchange = functools.partial(_exchange, kernel=kernel)
    if worst <= usual:
        return exchange(x, chosen, gates, weights, room=worst)

    def in_rounds(x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
        """A few concepts at a time, with room for all to choose one device, and keeping no activations."""
        rounds = math.gcd(len(x), peers)
        parts = [array.reshape(rounds, -1, array.shape[1]) for array in (x, chosen, gates)]
        one_round = jax.checkpoint(lambda part: exchange(part[0], part[1], part[2], weights, room=worst // rounds))
        return jax.lax.map(one_round, parts).reshape(x.shape)

    # All devices take one branch, since there are collectives in both.
    received = jax.lax.psum((chosen.reshape(-1, 1) // local == jnp.arange(peers)).sum(0), "expert")
    is_even = jax.lax.pmax(received.max(), axes) <= usual
    return jax.lax.cond(is_even, functools.partial(exchange, room=usual), in_rounds, x, chosen, gates, weights)


def _exchange(x: Array, chosen: Array, gates: Array, weights: ExpertWeights, *, kernel: Matmul, room: int) -> Array:
    """No device may be sent more than `room` rows."""
    peers, me, local = jax.lax.axis_size("expert"), jax.lax.axis_index("expert"), len(weights.up)
    sorting = Sorting.of(chosen, experts=peers * local)
    counts = jax.lax.all_gather(sorting.sizes, "expert").reshape(peers, peers, local)  # by sender, receiver, expert
    sent = counts.sum(-1)
    at_sender, at_receiver = sent.cumsum(1) - sent, sent.cumsum(0) - sent  # where each parcel starts, at either end
    send = functools.partial(jax.lax.ragged_all_to_all, axis_name="expert")

    outbox = sorting.spread(x)
    inbox = send(outbox, jnp.zeros((room, x.shape[1]), x.dtype), at_sender[me], sent[me], at_receiver[me], sent[:, me])
    run = jnp.searchsorted(counts[:, me].cumsum(), jnp.arange(room), side="right", method="compare_all")
    expert = jnp.where(run < peers * local, run % local, -1)[:, None]
    served = local_experts(inbox, expert, jnp.ones((room, 1)), weights, kernel=kernel)
    returned = send(served, jnp.zeros_like(outbox), at_receiver[:, me], sent[:, me], at_sender[:, me], sent[me])
    return sorting.collect(returned, gates)
