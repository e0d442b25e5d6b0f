import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.networks import assert_trees_close
from vmmoe_jax.kernels.cpu_matmul import COMPILER_OPTIONS, with_cpu_products


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def mixed(function, *, bf16=True):
    return jax.jit(with_cpu_products(function, bf16=bf16), compiler_options=COMPILER_OPTIONS)


def both_passes(function):
    return jax.value_and_grad(lambda a, b: jnp.square(function(a, b)).mean(), (0, 1))


def einsum(formula):
    return lambda a, b: jnp.einsum(formula, a, b)


def in_a_loop_and_a_branch(a, b):
    return jax.lax.scan(lambda x, _: (jax.lax.cond(x[0, 0] < 9, lambda: x @ b / 12, lambda: x), None), a, length=2)[0]


PRODUCTS = {
    "a layer": (einsum("rli,io->rlo"), (4, 64, 96), (96, 128)),
    "a narrow layer": (einsum("ri,io->ro"), (1024, 256), (256, 8)),
    "attention": (einsum("rqhd,rkhd->rhqk"), (2, 96, 3, 64), (2, 80, 3, 64)),
    "summed over two leading axes": (einsum("abi,boa->io"), (16, 24, 64), (24, 96, 16)),
    "control flow": (jax.checkpoint(in_a_loop_and_a_branch), (160, 128), (128, 128)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_rewritten_products_equal_jaxs_own_in_value_and_gradient(name):
    function, *shapes = PRODUCTS[name]
    operands, function = [normal(*shape) for shape in shapes], both_passes(function)
    exact, rounded = jax.jit(function)(*operands), mixed(function)(*operands)
    assert_trees_close(mixed(function, bf16=False)(*operands), exact, tolerance=1e-5)
    assert_trees_close(rounded, exact, tolerance=0.02)
    assert np.allclose(rounded[1][0], exact[1][0], rtol=0, atol=1e-4 * np.abs(exact[1][0]).max()) == ("narrow" in name)


def test_a_product_that_asks_for_a_precision_keeps_it():
    function, operands = (
        both_passes(lambda a, b: jnp.dot(a, b, precision="highest")),
        (normal(256, 96), normal(96, 128)),
    )
    assert_trees_close(mixed(function)(*operands), jax.jit(function)(*operands), tolerance=1e-5)


def test_the_compiler_keeps_bf16_operands_in_all_three_passes():
    program = mixed(both_passes(jnp.matmul)).lower(normal(256, 96), normal(96, 128)).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    operands = re.findall(r" dot\((\S+), (\S+)\)", program)
    assert [types[name] for pair in operands for name in pair] == ["bf16"] * 6
