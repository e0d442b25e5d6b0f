import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from tests.networks import assert_trees_close
from vmmoe_jax.kernels.experts import ExpertWeights, Sorting, local_experts, reference_experts, tile_rows

CONCEPTS, WIDTH, HIDDEN, EXPERTS = 50, 6, 5, 4
rng = np.random.default_rng(0)
ROUTINGS = {
    "even": np.argsort(rng.random((CONCEPTS, EXPERTS)))[:, :2],
    "skewed": rng.choice(EXPERTS, (CONCEPTS, 2), p=[0.02, 0.9, 0.0, 0.08]),
    "all to the last": np.full((CONCEPTS, 2), EXPERTS - 1),
    "some elsewhere": rng.integers(-2, EXPERTS + 2, (CONCEPTS, 2)),
    "all elsewhere": np.full((CONCEPTS, 2), -1),
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@functools.cache
def value_and_gradients(kernel):
    experts = reference_experts if kernel is None else functools.partial(local_experts, kernel=kernel)
    weights = ExpertWeights(normal(EXPERTS, WIDTH, 2 * HIDDEN), normal(EXPERTS, HIDDEN, WIDTH))

    @jax.jit
    def run(chosen):
        inputs = jax.tree.map(jax.numpy.asarray, (normal(CONCEPTS, WIDTH), normal(CONCEPTS, 2), weights))
        out, pull_back = jax.vjp(lambda x, gates, weights: experts(x, chosen, gates, weights), *inputs)
        return out, pull_back(normal(CONCEPTS, WIDTH)[::-1])

    return run


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("kernel", ["looped", "batched", "pallas", "ragged_dot"])
def test_the_fast_experts_equal_a_loop_over_concepts_in_value_and_gradient(kernel, routing):
    chosen = ROUTINGS[routing]
    assert_trees_close(value_and_gradients(kernel)(chosen), value_and_gradients(None)(chosen))


@pytest.mark.parametrize("experts", [8, 64])
def test_more_experts_add_only_tile_padding_to_the_work(experts):
    chosen = np.random.default_rng(0).integers(experts, size=(2048, 2))
    tile = tile_rows("looped", rows=chosen.size, experts=experts)
    sizes = jax.jit(functools.partial(Sorting.of, experts=experts, tile=tile))(chosen).sizes
    padding = np.asarray(sizes) - np.bincount(chosen.ravel(), minlength=experts)
    assert padding.min() >= 0 and padding.max() < tile
    assert sizes.sum() < 1.35 * chosen.size


def test_the_compiled_products_do_not_multiply_with_the_experts():
    def flops(experts):
        weights = ExpertWeights(normal(experts, 64, 128), normal(experts, 64, 64))
        inputs = normal(2048, 64), np.zeros((2048, 2), np.int32), normal(2048, 2), weights
        return jax.jit(functools.partial(local_experts, kernel="batched")).lower(*inputs).cost_analysis()["flops"]

    assert flops(64) < 1.5 * flops(8)


def test_the_pallas_kernels_lower_for_cuda_in_both_passes():
    def loss(x, weights, chosen):
        return local_experts(x, chosen, np.ones(chosen.shape), weights, kernel="pallas").sum()

    x, up, down = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(4096, 768), (16, 768, 1024), (16, 512, 768)])
    h100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu"))
    with jax.sharding.use_abstract_mesh(h100):
        inputs = x, ExpertWeights(up, down), np.zeros((4096, 2), np.int32)
        lowered = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*inputs).lower(lowering_platforms=("cuda",))
    assert len(re.findall(r"custom_call @\S*triton", lowered.as_text())) == 6
