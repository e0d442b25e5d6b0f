"""The Mosaic GPU kernels, in JAX's simulation of a GPU's memories and barriers. Unwritten memory reads as NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from vmmoe_jax.heads.rank import pool_scores
from vmmoe_jax.kernels import Placement
from vmmoe_jax.kernels.experts import ExpertWeights, local_experts, reference_experts
from vmmoe_jax.training.autotune import worst_error


@pytest.fixture(autouse=True)
def simulated():
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape) / 8, jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(function, *inputs):
    out, pull_back = jax.vjp(function, *inputs)
    return out, pull_back(normal(*out.shape)[::-1].astype(out.dtype))


def error(kernel, reference, *inputs):
    return worst_error(both_passes(kernel, *inputs), both_passes(reference, *jax.tree.map(jnp.float32, inputs)))


def test_the_experts_equal_the_reference_with_an_idle_one_padding_and_unused_tiles():
    chosen = np.random.default_rng(0).choice([-1, 0, 2], (130, 2), p=[0.1, 0.7, 0.2])

    def through(experts):
        return lambda x, weights: experts(x, chosen, normal(130, 2), weights)

    weights = ExpertWeights(normal(3, 128, 512), normal(3, 256, 128))
    mosaic = functools.partial(local_experts, kernel="mosaic")
    assert 0 < error(through(mosaic), through(reference_experts), normal(130, 128), weights) < 0.02


def test_each_row_is_scored_against_its_own_pool():
    pools, pool = normal(2, 128, 128), np.int32([1, 0])

    def scores(kernel):
        return lambda x: pool_scores(x, pools.astype(x.dtype), pool, Placement(kernel))

    assert 0 < error(scores("mosaic"), scores("batched"), normal(2, 128, 128)) < 0.02
