"""The experts as Pallas kernels for a GPU, through Triton. They read each tile's matrix in place, and apply the SwiGLU
and its gradient to a product while that is still in registers.

They have been compiled and interpreted, and have not run on a GPU. `training/autotune.py` checks them before use.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from vmmoe_jax.kernels import interpreted_on_cpu

Tiles = Float[Array, "tiles tile _"]
Owners = Int[Array, " tiles"]  # each tile's matrix, or the number of matrices for an unused tile
Ref = Any

_BLOCK = 128  # the most rows and columns in one product
_DEPTH_BYTES = 128  # of a row, at each turn of the sum. Three turns' operands are in shared memory at once
_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def _launch(kernel: Callable[..., None], grid: tuple[int, ...], shapes: Sequence[Any], *inputs: Array) -> list[Array]:
    def launch(*inputs: Array, interpret: bool) -> list[Array]:
        outputs = [jax.ShapeDtypeStruct(shape, inputs[0].dtype) for shape in shapes]
        params = triton.CompilerParams(num_warps=8, num_stages=3)
        return pl.pallas_call(kernel, outputs, grid=grid, compiler_params=params, interpret=interpret)(*inputs)

    return interpreted_on_cpu(launch, *inputs)


def _products(tiles: Ref, weights: Ref, owner: Ref, *columns: Any, transposed: bool = False) -> list[Array]:
    """Inside a kernel: this program's tile times some blocks of its matrix's columns, in float32."""
    number, (_, rows, inner) = pl.program_id(1), tiles.shape
    matrix, depth = owner[number], math.gcd(inner, _DEPTH_BYTES // tiles.dtype.itemsize)

    def add(turn: Array, totals: list[Array]) -> list[Array]:
        along = pl.ds(turn * depth, depth)
        left = tiles[number, :, along]
        rights = [weights[matrix, own, along].T if transposed else weights[matrix, along, own] for own in columns]
        return [total + _dot(left, right) for total, right in zip(totals, rights, strict=True)]

    turns = (matrix < weights.shape[0]).astype(jnp.int32) * (inner // depth)
    return jax.lax.fori_loop(jnp.int32(0), turns, add, [jnp.zeros((rows, own.size), jnp.float32) for own in columns])


def _over_blocks(kernel: Callable[..., None], width: int, out_widths: Sequence[int], *inputs: Array) -> list[Array]:
    """`kernel(columns, *inputs, *outputs)`, for each tile and each block of `width` columns."""
    (count, rows, _), size = inputs[0].shape, math.gcd(width, _BLOCK)

    def program(*refs: Ref) -> None:
        kernel(pl.ds(pl.program_id(0) * size, size), *refs)

    return _launch(program, (width // size, count), [(count, rows, out) for out in out_widths], *inputs)


def _write(out: Ref, columns: Any, block: Array) -> None:
    out[pl.program_id(1), :, columns] = block.astype(out.dtype)


def _product(tiles: Tiles, weights: Array, owner: Owners, *, transposed: bool) -> Tiles:
    def kernel(columns: Any, tiles: Ref, weights: Ref, owner: Ref, out: Ref) -> None:
        _write(out, columns, *_products(tiles, weights, owner, columns, transposed=transposed))

    width = weights.shape[1 if transposed else 2]
    return _over_blocks(kernel, width, [width], tiles, weights, owner)[0]


def _up(tiles: Tiles, up: Array, owner: Owners) -> list[Tiles]:
    """The gate and value side by side, which the gradient needs, and their SwiGLU."""
    width = up.shape[2] // 2

    def kernel(gates: Any, tiles: Ref, up: Ref, owner: Ref, both: Ref, hidden: Ref) -> None:
        values = pl.ds(gates.start + width, gates.size)
        gate, value = _products(tiles, up, owner, gates, values)
        _write(both, gates, gate)
        _write(both, values, value)
        _write(hidden, gates, gate * jax.nn.sigmoid(gate) * value)

    return _over_blocks(kernel, width, [2 * width, width], tiles, up, owner)


def _back_through_down(d_out: Tiles, down: Array, owner: Owners, both: Tiles) -> Tiles:
    """And through the SwiGLU: the gradient of `both`."""
    width = down.shape[1]

    def kernel(gates: Any, d_out: Ref, down: Ref, owner: Ref, both: Ref, d_both: Ref) -> None:
        values = pl.ds(gates.start + width, gates.size)
        (d_hidden,) = _products(d_out, down, owner, gates, transposed=True)
        gate, value = (both[pl.program_id(1), :, half].astype(jnp.float32) for half in (gates, values))
        sigmoid = jax.nn.sigmoid(gate)
        _write(d_both, gates, d_hidden * value * sigmoid * (1 + gate * (1 - sigmoid)))
        _write(d_both, values, d_hidden * gate * sigmoid)

    return _over_blocks(kernel, width, [2 * width], d_out, down, owner, both)[0]


def _weight_gradient(tiles: Tiles, d_out: Tiles, owner: Owners, experts: int) -> Array:
    """`owner` is sorted."""
    (_, tile, inner), outer = tiles.shape, d_out.shape[2]
    height, width = math.gcd(inner, _BLOCK), math.gcd(outer, _BLOCK)
    depth = math.gcd(tile, _DEPTH_BYTES // tiles.dtype.itemsize)

    def kernel(tiles: Ref, d_out: Ref, firsts: Ref, out: Ref) -> None:
        columns, rows = pl.ds(pl.program_id(0) * width, width), pl.ds(pl.program_id(1) * height, height)
        expert = pl.program_id(2)

        def add(turn: Array, total: Array) -> Array:
            return total + _dot(tiles[turn, :, rows].T, d_out[turn, :, columns])

        total = jax.lax.fori_loop(firsts[expert], firsts[expert + 1], add, jnp.zeros((height, width), jnp.float32))
        out[expert, rows, columns] = total.astype(out.dtype)

    firsts = (owner < jnp.arange(experts + 1)[:, None]).sum(1) * (tile // depth)
    inputs = tiles.reshape(-1, depth, inner), d_out.reshape(-1, depth, outer), firsts
    return _launch(kernel, (outer // width, inner // height, experts), [(experts, inner, outer)], *inputs)[0]


def _swiglu_forward(tiles: Tiles, up: Array, down: Array, owner: Owners) -> tuple[Tiles, Any]:
    both, hidden = _up(tiles, up, owner)
    return _product(hidden, down, owner, transposed=False), (tiles, up, down, owner, both, hidden)


def _swiglu_backward(saved: Any, d_out: Tiles) -> tuple[Tiles, Array, Array, None]:
    tiles, up, down, owner, both, hidden = saved
    d_both = _back_through_down(d_out, down, owner, both)
    d_up, d_down = _weight_gradient(tiles, d_both, owner, len(up)), _weight_gradient(hidden, d_out, owner, len(up))
    return _product(d_both, up, owner, transposed=True), d_up, d_down, None


@jax.custom_vjp
def tiled_swiglu(tiles: Tiles, up: Array, down: Array, owner: Owners) -> Tiles:
    """Each tile through its own expert. `owner` is sorted. On a GPU, all sizes must be multiples of 16."""
    return _swiglu_forward(tiles, up, down, owner)[0]


tiled_swiglu.defvjp(_swiglu_forward, _swiglu_backward)


@jax.custom_vjp
def tiled_scores(tiles: Tiles, vectors: Float[Array, "pools n width"], owner: Owners) -> Float[Array, "tiles tile n"]:
    """Each tile's inner products with its own pool's vectors, which get no gradient."""
    return _product(tiles, vectors, owner, transposed=True)


tiled_scores.defvjp(
    lambda tiles, *rest: (tiled_scores(tiles, *rest), rest),
    lambda rest, d_out: (_product(d_out, *rest, transposed=False), None, None),
)
