"""Large matrix products between NumPy arrays. XLA does them, at up to twice the speed of NumPy's BLAS.

A *rough* product takes bf16 operands where the CPU has instructions for them, which doubles that again. It sums in
float32, so a cosine is off by about 1e-4, and equal rows still give equal results.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from vmmoe_jax.kernels.cpu_matmul import has_bf16

LARGE = 2**17  # numbers in a table. With fewer, compiling costs more than it saves
_MOST_SHARED = 0.8  # of the rows' squared length that may lie in their mean. Rounding would drown the rest
_GRAM_ROWS, _GRAM_PARTS = 1024, 4

Products = Callable[[Float[np.ndarray, "n width"]], Float32[np.ndarray, "n rows"]]


def rough_type(table: Float[np.ndarray, "rows width"]) -> Any:
    """The type in which to rank these rows by their inner products."""
    if table.size < LARGE or jax.default_backend() != "cpu" or not has_bf16():
        return jnp.float32
    some = table[:: len(table) // 256 + 1].astype(np.float32)
    return jnp.bfloat16 if np.square(some.mean(0)).mean() < _MOST_SHARED * np.square(some).mean() else jnp.float32


def products_with(table: Float[np.ndarray, "rows width"], *, rough: bool = False) -> Products:
    """`lambda x: x @ table.T`, for any number of calls. A table that is in bf16 already stays so."""
    if table.size < LARGE:
        return lambda x: x.astype(np.float32, copy=False) @ table.astype(np.float32, copy=False).T
    held = jax.device_put(table.astype(rough_type(table)) if rough else table)
    return lambda x: np.asarray(_products(x.astype(held.dtype, copy=False), held))


def rough_gram(x: Float32[np.ndarray, "n width"]) -> Float32[np.ndarray, "width width"]:
    """`x.T @ x`. In float32 NumPy is as quick, since it works out only one triangle."""
    if (dtype := rough_type(x)) == jnp.float32:
        return x.T @ x
    rows = np.zeros((len(x) + -len(x) % _GRAM_ROWS, x.shape[1]), dtype)
    rows[: len(x)] = x
    columns = jnp.transpose(rows)  # in a program of its own, or XLA would fold it into a float32 product
    upper = np.triu(_upper_blocks(columns))
    return upper + np.triu(upper, 1).T


@jax.jit
def _products(x: Array, table: Array) -> Array:
    return jnp.einsum("nd,md->nm", x, table, precision="highest", preferred_element_type=jnp.float32)


@jax.jit
def _upper_blocks(columns: Array) -> Array:
    size = -(-len(columns) // _GRAM_PARTS)
    starts = range(0, len(columns), size)
    return jnp.vstack([jnp.pad(_products(columns[at : at + size], columns[at:]), ((0, 0), (at, 0))) for at in starts])
