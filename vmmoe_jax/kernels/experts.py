"""One device's experts: sort the concepts by expert, run the SwiGLUs as grouped matmuls, and put the results back.

No concept is dropped. Each expert's run of rows is padded to whole tiles, so a tile needs one matrix, and the work is
the rows' plus at most a tile per expert, however many experts there are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from vmmoe_jax.config import Matmul
from vmmoe_jax.kernels import interpreted_on_cpu

_LARGEST_TILE: dict[Matmul, int] = {"looped": 64, "batched": 512, "triton": 128, "ragged_dot": 1, "megablox": 1}
_TILES_AT_ONCE = (8, 2, 1)


class ExpertWeights(NamedTuple):
    up: Float[Array, "experts width 2*expert_width"]  # the SwiGLU's gate and value, side by side
    down: Float[Array, "experts expert_width width"]


class Sorting(NamedTuple):
    """Where each choice of an expert goes in a buffer sorted by expert. An index past the end means "nowhere"."""

    slot: Int[Array, "concepts k"]
    choice: Int[Array, " slots"]  # the inverse of `slot`, flattened
    sizes: Int[Array, " experts"]

    @classmethod
    def of(cls, chosen: Int[Array, "concepts k"], *, experts: int, tile: int = 1) -> "Sorting":
        """Pads each expert's run to whole tiles. A choice outside `range(experts)` gets no slot."""
        flat = jnp.where(chosen < 0, experts, chosen).reshape(-1)
        slots = (flat.size + experts * (tile - 1)) // tile * tile
        counts = (flat[:, None] == jnp.arange(experts)).sum(0)
        padding = -counts % tile
        place = _inverse(jnp.argsort(flat), flat.size)
        slot = jnp.where(flat < experts, place + (jnp.cumsum(padding) - padding)[flat], slots)
        return cls(slot.reshape(chosen.shape), _inverse(slot, slots), counts + padding)

    def spread(self, x: Float[Array, "concepts width"]) -> Float[Array, "slots width"]:
        return _take(x, self.choice // self.slot.shape[1], self.slot)

    def collect(self, y: Float[Array, "slots width"], gates: Float[Array, "concepts k"]) -> Array:
        """Each concept's gated sum of its slots."""
        picked = _take(y, self.slot.reshape(-1), self.choice[:, None]).reshape(*gates.shape, -1)
        return sum((picked[:, i] * gates[:, i, None].astype(y.dtype) for i in range(gates.shape[1])), jnp.array(0))


def _inverse(index: Int[Array, " n"], size: int) -> Int[Array, " size"]:
    return jnp.full(size, index.size).at[index].set(jnp.arange(index.size), mode="drop")


@jax.custom_vjp
def _take(x: Float[Array, "n width"], index: Int[Array, " m"], readers: Int[Array, "n k"]) -> Array:
    """`x[index]`. Knowing which outputs read each row makes the gradient a gather, not a slow scatter-add."""
    return x.at[index].get(mode="fill", fill_value=0)


def _take_backward(readers: Array, d_out: Array) -> tuple[Array, None, None]:
    first, *rest = (d_out.at[column].get(mode="fill", fill_value=0) for column in readers.T)
    return sum(rest, first), None, None


_take.defvjp(lambda x, index, readers: (_take(x, index, readers), readers), _take_backward)


def swiglu(both: Float[Array, "... 2*expert_width"]) -> Float[Array, "... expert_width"]:
    gate, value = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gate) * value


def local_experts(
    x: Float[Array, "concepts width"],
    chosen: Int[Array, "concepts k"],
    gates: Float[Array, "concepts k"],
    weights: ExpertWeights,
    *,
    kernel: Matmul,
) -> Float[Array, "concepts width"]:
    """The gated sum of the chosen experts' outputs. A choice that is not among `weights` adds nothing."""
    experts = len(weights.up)
    tile = tile_rows(kernel, rows=chosen.size, experts=experts)
    sorting = Sorting.of(chosen, experts=experts, tile=tile)
    return sorting.collect(_grouped_swiglu(sorting.spread(x), weights, sorting.sizes, kernel=kernel, tile=tile), gates)


def reference_experts(x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
    """`local_experts`, with every concept through every expert."""

    @jax.checkpoint
    def add(total: Array, expert: tuple[Array, ExpertWeights]) -> tuple[Array, None]:
        number, (up, down) = expert
        gate = jnp.where(chosen == number, gates, 0).sum(-1, keepdims=True)
        return total + gate * (swiglu(x @ up) @ down), None

    return lax.scan(add, jnp.zeros(x.shape), (jnp.arange(len(weights.up)), weights))[0].astype(x.dtype)


def tile_rows(kernel: Matmul, *, rows: int, experts: int) -> int:
    """The largest power of two that the kernel gains from, while an expert's average run still spans two tiles.

    Below 8 rows a product only waits for its matrix, so a smaller tile would read that more often and save nothing.
    Triton multiplies no fewer than 16.
    """
    wanted = max(rows // (2 * experts), 16 if kernel == "triton" else min(rows, 8))
    return min(_LARGEST_TILE[kernel], 1 << wanted.bit_length() - 1)


def _grouped_swiglu(
    x: Float[Array, "rows width"], weights: ExpertWeights, sizes: Int[Array, " experts"], *, kernel: Matmul, tile: int
) -> Float[Array, "rows width"]:
    """`rows` and all `sizes` are multiples of `tile`. Rows past the last run give zero, and get no gradient."""
    if kernel in ("ragged_dot", "megablox"):
        # A native kernel may leave those rows unwritten, in either pass.
        used = (jnp.arange(len(x)) < sizes.sum())[:, None]

        def ragged(x: Array, matrices: Array) -> Array:
            multiply = _megablox if kernel == "megablox" else lax.ragged_dot
            return jnp.where(used, multiply(jnp.where(used, x, 0), matrices, sizes), 0)

        return ragged(swiglu(ragged(x, weights.up)), weights.down)
    owner = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(0, len(x), tile), side="right", method="compare_all")
    tiles = x.reshape(-1, tile, x.shape[-1])
    if kernel == "triton":
        from vmmoe_jax.kernels.pallas_gpu import tiled_swiglu  # Pallas is slow to import

        return tiled_swiglu(tiles, *weights, owner).reshape(x.shape)
    tiled = _looped if kernel == "looped" else _batched
    return tiled(swiglu(tiled(tiles, weights.up, owner)), weights.down, owner).reshape(x.shape)


def _megablox(x: Array, weights: Array, sizes: Array) -> Array:
    """JAX's own grouped matmul for a TPU (Gale et al., 2023)."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    def launch(*inputs: Array, interpret: bool) -> Array:
        return gmm(*inputs, x.dtype, _megablox_tiling, interpret=interpret)

    return interpreted_on_cpu(launch, x, weights, sizes)


def _megablox_tiling(rows: int, inner: int, outer: int) -> tuple[int, int, int]:
    """MaxText's, as far as the matrices reach."""
    return math.gcd(rows, 512), min(inner, 1024), min(outer, 1024)


Tiles = Float[Array, "tiles tile _"]
Owners = Int[Array, " tiles"]  # each tile's expert, or the number of experts for an unused tile


def _batched(tiles: Tiles, weights: Array, owner: Owners) -> Tiles:
    """One large product, at the price of a copy of the matrix for every tile."""
    return jnp.einsum("tri,tio->tro", tiles, weights.at[owner].get(mode="fill", fill_value=0))


def _runs(owner: Owners, experts: int) -> tuple[Array, Array]:
    """Each expert's first tile, and the one after its last."""
    bounds = (owner < jnp.arange(experts + 1)[:, None]).sum(1)
    return bounds[:-1], bounds[1:]


def _over_run(first: Array, stop: Array, usual: int, body: Callable[[Array, int, Array], Array], carry: Array) -> Array:
    """`body(start, count, carry)` over a run of tiles: several at a time while they last, since that is faster."""
    for count in (n for n in _TILES_AT_ONCE if n <= max(usual, 1)):  # a loop that would rarely turn is not compiled
        turns = (stop - first) // count
        carry = lax.fori_loop(0, turns, lambda i, carry, f=first, n=count: body(f + i * n, n, carry), carry)
        first += turns * count
    return carry


def _rows(tiles: Tiles, start: Array, count: int) -> Array:
    return lax.dynamic_slice_in_dim(tiles, start, count).reshape(-1, tiles.shape[-1])


def _products(tiles: Tiles, weights: Array, owner: Owners, *, transposed: bool) -> Tiles:
    def expert(out: Tiles, run: tuple[Array, Array, Array]) -> tuple[Tiles, None]:
        first, stop, number = run

        def multiply(out: Tiles) -> Tiles:
            matrix = weights[number]

            def write(start: Array, count: int, out: Tiles) -> Tiles:
                product = jnp.einsum("ro,io->ri" if transposed else "ri,io->ro", _rows(tiles, start, count), matrix)
                return lax.dynamic_update_slice_in_dim(out, product.reshape(count, *out.shape[1:]), start, 0)

            return _over_run(first, stop, len(tiles) // len(weights), write, out)

        return lax.cond(first < stop, multiply, lambda out: out, out), None  # an idle expert's matrix is never read

    out = jnp.zeros((*tiles.shape[:2], weights.shape[1 if transposed else 2]), tiles.dtype)
    return lax.scan(expert, out, (*_runs(owner, len(weights)), jnp.arange(len(weights))))[0]


@jax.custom_vjp
def _looped(tiles: Tiles, weights: Array, owner: Owners) -> Tiles:
    """Small products, which stay in a CPU's cache. The loops' lengths are data, so the gradient is written out."""
    return _products(tiles, weights, owner, transposed=False)


def _looped_backward(saved: tuple[Tiles, Array, Owners], d_out: Tiles) -> tuple[Tiles, Array, None]:
    tiles, weights, owner = saved

    def add(start: Array, count: int, total: Array) -> Array:
        inputs, d_rows = _rows(tiles, start, count), _rows(d_out, start, count)
        return total + jnp.matmul(inputs.T, d_rows, preferred_element_type=jnp.float32)

    nothing = jnp.zeros(weights.shape[1:], jnp.float32)
    d_weights = lax.map(
        lambda run: _over_run(run[0], run[1], len(tiles) // len(weights), add, nothing), _runs(owner, len(weights))
    )
    return _products(d_out, weights, owner, transposed=True), d_weights.astype(weights.dtype), None


_looped.defvjp(lambda *inputs: (_looped(*inputs), inputs), _looped_backward)
