"""The experts as Pallas kernels for a Hopper GPU, through Mosaic GPU. They read each tile's matrix in place, and apply
the SwiGLU and its gradient to a product while that is still in registers.

All are one persistent, warp-specialised matmul, `_launch`. A warpgroup fetches operands, and two multiply half a tile
each. Unused tiles are skipped, and their rows are left unwritten.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from vmmoe_jax.kernels import MOSAIC_TILE as TILE

Tiles = Float[Array, "tiles tile _"]
Owners = Int[Array, " tiles"]  # each tile's matrix. Unused tiles come last, and have the number of matrices
Ref = Any

_SIDE = 64  # a warpgroup's rows, the depth of a step of the sum, and the columns in a store
_WIDEST = 256  # columns of float32 that a warpgroup has registers for
_SHARED_SQUARES = 28  # of `_SIDE` by `_SIDE` in bf16, that fit in shared memory
_STORES = 2  # that a warpgroup has in flight
_SWIZZLED = (plgpu.TilingTransform((8, _SIDE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


class _Operand(NamedTuple):
    """A strip of a matrix, which a sum runs along."""

    matrix: Ref
    sum_axis: int
    width: int
    block: Any  # the strip's place, in widths
    first_step: Any = 0

    def spec(self) -> Any:
        def ordered(along: Any, across: Any) -> tuple[Any, Any]:
            return (across, along) if self.sum_axis else (along, across)

        def place(step: Array) -> tuple[Any, Any]:
            return ordered(self.first_step + step, self.block)

        return plgpu.BlockSpec(ordered(_SIDE, self.width), place, transforms=_SWIZZLED)


class _Job(NamedTuple):
    """`left` times each of `rights`. The products, with any blocks that it `reads`, become those that it `writes`."""

    left: _Operand
    rights: Sequence[_Operand]
    steps: Any
    writes: Sequence[Ref]
    reads: Sequence[Ref] = ()


def _launch(
    job: Callable[..., _Job],
    count: Array | int,
    inputs: Sequence[Array],
    shapes: Sequence[tuple[int, ...]],
    epilogue: Callable[..., Sequence[Array]] = lambda *products: products,
) -> list[Array]:
    """Runs `job(number, *inputs, *outputs)` for `count` numbers."""
    dtype, device = inputs[0].dtype, jax.sharding.get_abstract_mesh().abstract_device
    cores = device.num_cores if device and device.num_cores else getattr(jax.local_devices()[0], "core_count", 1)

    def kernel(count: Ref, *refs: Ref) -> None:
        like = job(0, *refs)
        width, operands = like.rights[0].width, (like.left, *like.rights)
        room = _SHARED_SQUARES - 2 * _STORES - 2 * len(like.reads) * width // _SIDE
        stages = min(room * _SIDE // sum(operand.width for operand in operands), 5)

        def scoped(buffers: Any, outbox: Ref, inbox: Sequence[Ref], arrived: Ref) -> None:
            @pl.loop(lax.axis_index("core"), count[0], step=cores)
            def _(number: Array) -> None:
                own = job(number, *refs)
                finish = functools.partial(_finish, own, epilogue, outbox, inbox, arrived)
                _pipeline(own, stages, finish)(own.left.matrix, *(r.matrix for r in own.rights), allocations=buffers)

        pl.run_scoped(
            scoped,
            _pipeline(like, stages, None).get_allocations(*(operand.matrix for operand in operands)),
            plgpu.SMEM((2, _STORES, _SIDE, _SIDE), dtype, transforms=_SWIZZLED),
            [plgpu.SMEM((2, _SIDE, width), dtype, transforms=_SWIZZLED) for _ in like.reads],
            plgpu.Barrier(num_arrivals=max(len(like.reads), 1), num_barriers=2),
            collective_axes="warpgroup",
        )
        plgpu.wait_smem_to_gmem(0)

    outputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    layout: dict[str, Any] = {"grid": (cores,), "grid_names": ("core",), "num_threads": 3, "thread_name": "warpgroup"}
    call = plgpu.kernel(kernel, out_type=outputs, compiler_params=plgpu.CompilerParams(approx_math=True), **layout)
    return call(jnp.int32(count).reshape(1), *inputs)


def _own_rows() -> Any:
    return pl.ds(lax.axis_index("warpgroup") * _SIDE, _SIDE)


def _pipeline(job: _Job, stages: int, finish: Callable[..., None] | None) -> Any:
    def step(_: Any, left: Ref, *rest: Any) -> Any:
        *rights, totals = rest
        left = left.at[_own_rows()] if job.left.sum_axis else left.at[:, _own_rows()].transpose((1, 0))
        for total, right, operand in zip(totals, rights, job.rights, strict=True):
            plgpu.wgmma(total, left, right.transpose((1, 0)) if operand.sum_axis else right)
        plgpu.wgmma_wait(0)  # before the operands' place is given up. The other warpgroup fills the gap
        return totals

    return plgpu.emit_pipeline_warp_specialized(
        step,
        grid=(job.steps,),
        in_specs=[operand.spec() for operand in (job.left, *job.rights)],
        max_concurrent_steps=stages,
        num_compute_wgs=2,
        wg_axis="warpgroup",
        memory_registers=40,
        compute_context=finish,
    )


def _finish(
    job: _Job, epilogue: Callable[..., Any], outbox: Ref, inbox: Sequence[Ref], arrived: Ref, add_up: Callable[..., Any]
) -> None:
    """A multiplying warpgroup's share of a job."""
    half, width = lax.axis_index("warpgroup"), job.rights[0].width
    for block, box in zip(job.reads, inbox, strict=True):
        plgpu.copy_gmem_to_smem(block.at[_own_rows()], box.at[half], arrived.at[half])

    def multiply(*totals: Ref) -> list[Array]:
        add_up(totals)
        return [total[...] for total in totals]

    products = pl.run_scoped(multiply, *[plgpu.ACC((_SIDE, width)) for _ in job.rights])
    if job.reads:
        plgpu.barrier_wait(arrived.at[half])
    stores = 0
    for start in range(0, width, _SIDE):
        columns = slice(start, start + _SIDE)
        read = [box[half, :, columns].astype(jnp.float32) for box in inbox]
        for block, result in zip(job.writes, epilogue(*(x[:, columns] for x in products), *read), strict=True):
            plgpu.wait_smem_to_gmem(_STORES - 1 if stores else 0, wait_read_only=True)
            outbox[half, stores % _STORES] = result.astype(outbox.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(outbox.at[half, stores % _STORES], block.at[_own_rows(), columns])
            stores += 1


class _Block(NamedTuple):
    """Some columns of one tile."""

    tile: Array
    number: Array
    width: int

    def of(self, tiles: Ref, half: int = 0) -> Ref:
        return tiles.at[self.tile, :, pl.ds(self.number * self.width + half * tiles.shape[2] // 2, self.width)]


def _by_blocks(
    tiles: Tiles,
    weights: Array,
    owner: Owners,
    *,
    transposed: bool,
    places: Callable[..., tuple[Sequence[Ref], ...]],
    out_widths: Sequence[int],
    saved: Sequence[Tiles] = (),
    halves: int = 1,
    **options: Any,
) -> list[Tiles]:
    """Each used tile times its own matrix, or each of its `halves`. `places(block, *saved, *outputs)` is where."""
    columns = weights.shape[1 if transposed else 2] // halves
    width = math.gcd(columns, _WIDEST // (halves + len(saved)))
    blocks = columns // width

    def job(number: Array, tiles: Ref, weights: Ref, owner: Ref, *rest: Ref) -> _Job:
        block = _Block(lax.div(number, blocks), lax.rem(number, blocks), width)
        matrix = weights.at[owner[block.tile]]
        rights = [_Operand(matrix, int(transposed), width, block.number + half * blocks) for half in range(halves)]
        return _Job(_Operand(tiles.at[block.tile], 1, TILE, 0), rights, tiles.shape[2] // _SIDE, *places(block, *rest))

    shapes = [(len(tiles), TILE, out) for out in out_widths]
    return _launch(job, (owner < len(weights)).sum() * blocks, [tiles, weights, owner, *saved], shapes, **options)


@functools.partial(jax.jit, static_argnames="transposed")  # so that all layers share one lowering
def _product(tiles: Tiles, weights: Array, owner: Owners, *, transposed: bool) -> Tiles:
    def places(block: _Block, out: Ref) -> tuple[list[Ref]]:
        return ([block.of(out)],)

    widths = [weights.shape[1 if transposed else 2]]
    return _by_blocks(tiles, weights, owner, transposed=transposed, places=places, out_widths=widths)[0]


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)  # one instruction, where a division takes many


@jax.jit
def _up(tiles: Tiles, up: Array, owner: Owners) -> list[Tiles]:
    """The gate and value side by side, which the gradient needs, and their SwiGLU."""

    def places(block: _Block, both: Ref, hidden: Ref) -> tuple[list[Ref]]:
        return ([block.of(both), block.of(both, 1), block.of(hidden)],)

    def epilogue(gate: Array, value: Array) -> tuple[Array, ...]:
        return gate, value, gate * _sigmoid(gate) * value

    widths = up.shape[2], up.shape[2] // 2
    return _by_blocks(tiles, up, owner, transposed=False, places=places, out_widths=widths, halves=2, epilogue=epilogue)


@jax.jit
def _back_through_down(d_out: Tiles, down: Array, owner: Owners, both: Tiles) -> Tiles:
    """And through the SwiGLU: the gradient of `both`."""

    def places(block: _Block, both: Ref, d_both: Ref) -> tuple[list[Ref], ...]:
        return tuple([block.of(tiles), block.of(tiles, 1)] for tiles in (d_both, both))

    def epilogue(d_hidden: Array, gate: Array, value: Array) -> tuple[Array, ...]:
        sigmoid = _sigmoid(gate)
        return d_hidden * value * sigmoid * (1 + gate * (1 - sigmoid)), d_hidden * gate * sigmoid

    options: dict[str, Any] = {"out_widths": both.shape[2:], "saved": [both], "epilogue": epilogue}
    return _by_blocks(d_out, down, owner, transposed=True, places=places, **options)[0]


@functools.partial(jax.jit, static_argnames="experts")
def _weight_gradient(tiles: Tiles, d_out: Tiles, owner: Owners, experts: int) -> Array:
    """`owner` is sorted."""
    inner, outer = tiles.shape[2], d_out.shape[2]
    width = math.gcd(outer, _WIDEST)
    across, down = outer // width, inner // TILE

    def job(number: Array, tiles: Ref, d_out: Ref, firsts: Ref, out: Ref) -> _Job:
        expert, row, column = (
            lax.div(number, across * down),
            lax.rem(lax.div(number, across), down),
            lax.rem(number, across),
        )
        first = firsts[expert]
        block = out.at[expert, pl.ds(row * TILE, TILE), pl.ds(column * width, width)]
        left, right = _Operand(tiles, 0, TILE, row, first), _Operand(d_out, 0, width, column, first)
        return _Job(left, [right], firsts[expert + 1] - first, [block])

    firsts = (owner < jnp.arange(experts + 1)[:, None]).sum(1) * (TILE // _SIDE)
    inputs = tiles.reshape(-1, inner), d_out.reshape(-1, outer), firsts
    return _launch(job, experts * across * down, inputs, [(experts, inner, outer)])[0]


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
    """Each tile through its own expert. The type is bf16, and all widths are multiples of `TILE`."""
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
