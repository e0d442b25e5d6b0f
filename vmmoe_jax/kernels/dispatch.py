"""Taking concepts to experts on other devices and back. Every collective of the expert layer is in this file."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from vmmoe_jax.config import Matmul
from vmmoe_jax.kernels import Placement
from vmmoe_jax.kernels.experts import ExpertWeights, Sorting, local_experts

_USUAL_SKEW = 1.5  # times its even share, which a device of the exchange serves at once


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
        dispatch = by_gathering if placement.dispatch == "all_gather" else by_exchange
        return dispatch(x, chosen, gates, weights, kernel=placement.matmul)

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


def by_exchange(x: Array, chosen: Array, gates: Array, weights: ExpertWeights, *, kernel: Matmul) -> Array:
    """Each concept goes to its own experts' devices alone, so traffic does not grow with the expert axis."""
    peers, me, local = jax.lax.axis_size("expert"), jax.lax.axis_index("expert"), len(weights.up)
    sorting = Sorting.of(chosen, experts=peers * local)
    counts = jax.lax.all_gather(sorting.sizes, "expert").reshape(peers, peers, local)  # by sender, receiver, expert
    sent = counts.sum(-1)
    at_sender, at_receiver = sent.cumsum(1) - sent, sent.cumsum(0) - sent  # where each parcel starts, at either end
    exchange = functools.partial(jax.lax.ragged_all_to_all, axis_name="expert")

    outbox = sorting.spread(x)
    inbox = jnp.zeros((receive_capacity(len(x), chosen.shape[1], peers * local, peers), x.shape[1]), x.dtype)
    inbox = exchange(outbox, inbox, at_sender[me], sent[me], at_receiver[me], sent[:, me])
    run = jnp.searchsorted(counts[:, me].cumsum(), jnp.arange(len(inbox)), side="right", method="compare_all")
    expert = jnp.where(run < peers * local, run % local, -1)[:, None]

    def serve(inbox: Array, expert: Array, weights: ExpertWeights) -> Array:
        return local_experts(inbox, expert, jnp.ones(expert.shape), weights, kernel=kernel)

    def at_once(inbox: Array, weights: ExpertWeights) -> Array:
        return jnp.pad(serve(inbox[:usual], expert[:usual], weights), ((0, len(inbox) - usual), (0, 0)))

    def in_parts(inbox: Array, weights: ExpertWeights) -> Array:
        parts = inbox.reshape(peers, -1, inbox.shape[1]), expert.reshape(peers, -1, 1)
        return jax.lax.map(jax.checkpoint(lambda part: serve(part[0], part[1], weights)), parts).reshape(inbox.shape)

    # The inbox has room for the worst case. Work on all of it only when that comes, and then keep no activations.
    usual = min(int(_USUAL_SKEW * len(outbox)), len(inbox))
    served = jax.lax.cond(sent[:, me].sum() <= usual, at_once, in_parts, inbox, weights)
    returned = exchange(served, jnp.zeros_like(outbox), at_receiver[:, me], sent[:, me], at_sender[:, me], sent[me])
    return sorting.collect(returned, gates)


def receive_capacity(concepts: int, top_k: int, experts: int, peers: int) -> int:
    """The rows that one device must have room for: every peer's concepts may all choose its experts."""
    return peers * concepts * min(top_k, experts // peers)
