import functools

import jax
import numpy as np
import pytest

from tests.networks import assert_trees_close
from vmmoe_jax.kernels.experts import ExpertWeights, Sorting, local_experts, reference_experts, tile_rows

CONCEPTS, WIDTH, HIDDEN, EXPERTS = 52, 6, 5, 4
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
@pytest.mark.parametrize("kernel", ["looped", "batched", "ragged_dot", "megablox"])
def test_the_fast_experts_equal_the_reference_in_value_and_gradient(kernel, routing):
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


def test_few_concepts_and_large_experts_equal_the_reference_however_they_are_routed():
    x, gates, weights = normal(12, 128), normal(12, 2), ExpertWeights(normal(8, 128, 256), normal(8, 128, 128))

    def both_passes(experts):
        return jax.jit(jax.value_and_grad(lambda x, w, chosen: (experts(x, chosen, gates, w) * x).sum(), (0, 1)))

    fast, reference = both_passes(functools.partial(local_experts, kernel="looped")), both_passes(reference_experts)
    assert "cond" in str(fast.trace(x, weights, np.zeros((12, 2), int)).jaxpr)
    for chosen in (np.arange(24) % 8, np.arange(24) % 2 + 6, np.arange(24) % 11 - 1, np.arange(24) // 7):
        assert_trees_close(fast(x, weights, chosen.reshape(12, 2)), reference(x, weights, chosen.reshape(12, 2)))
