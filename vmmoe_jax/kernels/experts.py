"""One device's experts: sort the concepts by expert, run the SwiGLUs as grouped matmuls, and put the results back.

No concept is dropped. Each expert's run of rows is padded to whole tiles, so a tile needs one matrix, and the work is
the rows' plus at most a tile per expert, however many experts there are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
    if kernel == "looped":
        return _looped(x, weights, sizes, tile)
    owner = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(0, len(x), tile), side="right", method="compare_all")
    tiles = x.reshape(-1, tile, x.shape[-1])
    if kernel == "triton":
        from vmmoe_jax.kernels.pallas_gpu import tiled_swiglu  # Pallas is slow to import

        return tiled_swiglu(tiles, *weights, owner).reshape(x.shape)
    return _batched(swiglu(_batched(tiles, weights.up, owner)), weights.down, owner).reshape(x.shape)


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


Rows = Float[Array, "rows _"]


class _Chunk(NamedTuple):
    """Neighbouring rows of one expert."""

    expert: Int[Array, ""]
    start: Int[Array, ""]
    size: int

    def read(self, rows: Rows) -> Rows:
        return lax.dynamic_slice_in_dim(rows, self.start, self.size, allow_negative_indices=False)

    def write(self, rows: Rows, own: Rows) -> Rows:
        return lax.dynamic_update_slice_in_dim(rows, own, self.start, 0, allow_negative_indices=False)

    def matrices(self, weights: ExpertWeights) -> tuple[Array, ...]:
        """The gate's, the value's and the output's."""
        return *jnp.split(weights.up[self.expert], 2, axis=1), weights.down[self.expert]


def _over_chunks(body: Callable[[_Chunk, Any], Any], carry: Any, sizes: Array, tile: int, rows: int) -> Any:
    """Several tiles at a time while an expert's last, since that is faster. An idle expert is never visited."""
    stop = sizes.cumsum()
    first = stop - sizes
    for size in (n * tile for n in _TILES_AT_ONCE if n <= max(rows // tile // len(sizes), 1)):  # others would rarely be used
        turns = (stop - first) // size
        ends = turns.cumsum()

        def turn(number: Array, carry: Any, size: int = size, ends: Array = ends, base: Array = first - (ends - turns) * size) -> Any:
            expert = (ends <= number).sum()
            return body(_Chunk(expert, base[expert] + number * size, size), carry)

        carry = lax.fori_loop(0, ends[-1], turn, carry)
        first += turns * size
    return carry


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _looped(x: Rows, weights: ExpertWeights, sizes: Array, tile: int) -> Rows:
    """A chunk's whole SwiGLU while it is in a CPU's cache. The loops' lengths are data, so the gradient is by hand."""
    return _looped_forward(x, weights, sizes, tile)[0]


def _looped_forward(x: Rows, weights: ExpertWeights, sizes: Array, tile: int) -> tuple[Rows, Any]:
    def forward(chunk: _Chunk, results: Any) -> Any:
        rows, (to_gate, to_value, down) = chunk.read(x), chunk.matrices(weights)
        gate, value = rows @ to_gate, rows @ to_value
        return jax.tree.map(chunk.write, results, ((jax.nn.silu(gate) * value) @ down, gate, value))

    unset = lax.empty((len(x), weights.down.shape[1]), x.dtype)
    out, *inner = _over_chunks(forward, (jnp.zeros_like(x), unset, unset), sizes, tile, len(x))
    return out, (x, weights, sizes, inner)


def _looped_backward(tile: int, saved: Any, d_out: Rows) -> tuple[Rows, Any, None]:
    x, weights, sizes, inner = saved

    def backward(chunk: _Chunk, gradients: Any) -> Any:
        rows, d_y, gate, value = map(chunk.read, (x, d_out, *inner))
        to_gate, to_value, down = chunk.matrices(weights)
        d_hidden, opening = jnp.einsum("ro,io->ri", d_y, down), jax.nn.sigmoid(gate)
        silu = gate * opening
        d_gate, d_value = d_hidden * value * (opening + silu * (1 - opening)), d_hidden * silu
        d_x = jnp.einsum("ro,io->ri", d_gate, to_gate) + jnp.einsum("ro,io->ri", d_value, to_value)

        def added(total: Array, inputs: Array, d_outputs: Array, column: int = 0) -> Array:
            part = lax.dot_general(d_outputs, inputs, (([0], [0]), ([], [])), preferred_element_type=jnp.float32).T[None]
            at = chunk.expert, 0, column
            return lax.dynamic_update_slice(total, lax.dynamic_slice(total, at, part.shape) + part, at)

        d_up, d_down = gradients[1]
        d_up = added(added(d_up, rows, d_gate), rows, d_value, gate.shape[1])
        return chunk.write(gradients[0], d_x), ExpertWeights(d_up, added(d_down, silu * value, d_y))

    nothing = jnp.zeros_like(x), jax.tree.map(lambda like: jnp.zeros(like.shape), weights)
    d_x, d_weights = _over_chunks(backward, nothing, sizes, tile, len(x))
    return d_x, jax.tree.map(lambda part: part.astype(x.dtype), d_weights), None


_looped.defvjp(_looped_forward, _looped_backward)
