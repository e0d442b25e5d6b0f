"""The exchange that GPUs and TPUs use. A CPU lacks its collective, so an emulation takes that one's place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.networks import assert_trees_close, mesh
from vmmoe_jax.kernels import Placement
from vmmoe_jax.kernels.dispatch import sharded_experts
from vmmoe_jax.kernels.experts import ExpertWeights, reference_experts

CONCEPTS, WIDTH, EXPERTS = 64, 6, 8
rng = np.random.default_rng(0)
X, GATES, PULL, UP, DOWN = (
    rng.normal(size=shape).astype(np.float32)
    for shape in [(CONCEPTS, WIDTH), (CONCEPTS, 2), (CONCEPTS, WIDTH), (EXPERTS, WIDTH, 8), (EXPERTS, 4, WIDTH)]
)
BALANCED = np.arange(2 * CONCEPTS).reshape(-1, 2) % EXPERTS
RANDOM = np.argsort(rng.random((CONCEPTS, EXPERTS)))[:, :2]
ROUTINGS = [BALANCED, RANDOM, np.tile([7, 6], (CONCEPTS, 1)), np.where(rng.random((CONCEPTS, 1)) < 0.4, -1, RANDOM)]


@pytest.fixture
def traffic(monkeypatch):
    """Emulates `ragged_all_to_all` as JAX documents it, and lists the rows that a device sends in each call."""
    rows_sent = []

    def emulated(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
        jax.debug.callback(lambda sizes: rows_sent.append(int(sizes.sum())), send_sizes)
        me, row = jax.lax.axis_index(axis_name), jnp.arange(len(output))
        everyone = jax.lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
        for sender, (rows, starts, sizes, places) in enumerate(zip(*everyone, strict=True)):
            offset = row - places[me]
            output = jnp.where(((offset >= 0) & (offset < sizes[me]))[:, None], rows[starts[me] + offset], output)
            output = jnp.where(
                (recv_sizes[sender] == sizes[me]) & (places[me] + sizes[me] <= len(row)), output, jnp.nan
            )
        return output

    monkeypatch.setattr(jax.lax, "ragged_all_to_all", emulated)
    return rows_sent


def exchanged(shape):
    return lambda *inputs: sharded_experts(
        *inputs, Placement("ragged_dot", dispatch="ragged_all_to_all", mesh=mesh(shape))
    )


def with_gradients(experts):
    @jax.jit
    def run(chosen):
        out, pull_back = jax.vjp(lambda x, g, w: experts(x, chosen, g, w), X, GATES, ExpertWeights(UP, DOWN))
        return out, pull_back(PULL)

    return run


@pytest.mark.parametrize("shape", [(1, 2, 4), (1, 1, 8)])
def test_the_exchange_drops_nothing_in_value_or_gradient(traffic, shape):
    fast, slow = with_gradients(exchanged(shape)), with_gradients(reference_experts)
    for chosen in ROUTINGS:
        assert_trees_close(fast(chosen), slow(chosen))
    assert traffic


@pytest.mark.parametrize("shape", [(4, 1, 2), (1, 1, 8)])
def test_a_device_sends_only_its_own_choices_however_long_the_expert_axis(traffic, shape):
    jax.block_until_ready(jax.jit(exchanged(shape))(X, BALANCED, GATES, ExpertWeights(UP, DOWN)))
    jax.effects_barrier()
    assert set(traffic) == {2 * CONCEPTS // 8}
