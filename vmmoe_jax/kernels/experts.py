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
from vmmoe_jax.kernels import MOSAIC_TILE

_LARGEST_TILE: dict[Matmul, int] = {"looped": 64, "batched": 512, "ragged_dot": 1, "megablox": 1}
_TILES_AT_ONCE = (8, 2, 1)
_FEW_ROWS, _LARGE_MATRIX = 16, 2**15  # for each expert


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
    if kernel == "looped" and 2 <= chosen.size / experts <= _FEW_ROWS and weights.up[0].size >= _LARGE_MATRIX:
        return _few_concepts(x, chosen, gates, weights)
    return _sorted(x, chosen, gates, weights, kernel=kernel)


def _few_concepts(x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
    """As in a step of decoding, where slicing a matrix out of its stack would cost more than its product.

    One product takes twice the even share of rows through every expert. Those past that go the usual way.
    """
    experts = len(weights.up)
    room, picked = min(2 * chosen.size // experts, len(x)), chosen.reshape(-1, 1) == jnp.arange(experts)
    place = ((picked.cumsum(0) - 1) * picked).sum(1).reshape(chosen.shape)
    fits, slots = (place < room) & (chosen >= 0) & (chosen < experts), experts * room
    slot = jnp.where(fits, chosen * room + place, slots)
    sorting = Sorting(slot, _inverse(slot.reshape(-1), slots), jnp.full(experts, room))
    out = swiglu(sorting.spread(x).reshape(experts, room, -1) @ weights.up) @ weights.down
    out = sorting.collect(out.reshape(slots, -1), gates)

    def with_the_rest() -> Array:
        return out + _sorted(x, jnp.where(fits, -1, chosen), gates, weights, kernel="looped")

    return lax.cond((place >= room).any(), with_the_rest, lambda: out)


def _sorted(x: Array, chosen: Array, gates: Array, weights: ExpertWeights, *, kernel: Matmul) -> Array:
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
    """
    if kernel == "mosaic":
        return MOSAIC_TILE
    wanted = max(rows // (2 * experts), min(rows, 8))
    return min(_LARGEST_TILE[kernel], 1 << wanted.bit_length() - 1)


def _grouped_swiglu(
    x: Float[Array, "rows width"], weights: ExpertWeights, sizes: Int[Array, " experts"], *, kernel: Matmul, tile: int
) -> Float[Array, "rows width"]:
    """`rows` and all `sizes` are multiples of `tile`. Rows past the last run may give anything, in either pass."""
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
    if kernel == "mosaic":
        from vmmoe_jax.kernels.pallas_gpu import tiled_swiglu  # Pallas is slow to import

        return tiled_swiglu(tiles, *weights, owner).reshape(x.shape)
    return _batched(swiglu(_batched(tiles, weights.up, owner)), weights.down, owner).reshape(x.shape)


def _megablox(x: Array, weights: Array, sizes: Array) -> Array:
    """JAX's own grouped matmul for a TPU (Gale et al., 2023)."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    launch = functools.partial(gmm, preferred_element_type=x.dtype, tiling=_megablox_tiling)
    return lax.platform_dependent(x, weights, sizes, cpu=functools.partial(launch, interpret=True), default=launch)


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

    def add_gradient(self, total: Array, inputs: Rows, d_outputs: Rows, *, column: int = 0) -> Array:
        """To the expert's matrix, in place. It is worked out transposed, as JAX's own gradients are."""
        part, corner = lax.dot_general(d_outputs, inputs, (([0], [0]), ([], []))).T[None], (self.expert, 0, column)
        return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, part.shape) + part, corner)


def _over_chunks(body: Callable[[_Chunk, Any], Any], carry: Any, sizes: Array, *, tile: int, rows: int) -> Any:
    """Several tiles at a time while an expert's last, since that is faster. An idle expert is never visited."""

    def loop(size: int, first: Array, turns: Array, carry: Any) -> Any:
        ends = turns.cumsum()

        def turn(number: Array, carry: Any) -> Any:
            expert = (ends <= number).sum()
            return body(_Chunk(expert, (first + (number - ends + turns) * size)[expert], size), carry)

        return lax.fori_loop(0, ends[-1], turn, carry)

    stop, left, usual = sizes.cumsum(), sizes, max(rows // len(sizes), tile)
    for size in (n * tile for n in _TILES_AT_ONCE if n * tile <= usual):  # a loop that would rarely turn is left out
        carry, left = loop(size, stop - left, left // size, carry), left % size
    return carry


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _looped(x: Rows, weights: ExpertWeights, sizes: Array, tile: int) -> Rows:
    """A chunk's whole SwiGLU while it is in a CPU's cache. The loops' lengths are data, so the gradient is by hand."""
    return _looped_forward(x, weights, sizes, tile)[0]


def _looped_forward(x: Rows, weights: ExpertWeights, sizes: Array, tile: int) -> tuple[Rows, Any]:
    def forward(chunk: _Chunk, results: tuple[Rows, ...]) -> tuple[Rows, ...]:
        both = chunk.read(x) @ weights.up[chunk.expert]
        own = swiglu(both) @ weights.down[chunk.expert], *jnp.split(both, 2, axis=1)
        return jax.tree.map(chunk.write, results, own)

    unset = lax.empty((len(x), weights.down.shape[1]), x.dtype)
    out, gate, value = _over_chunks(forward, (jnp.zeros_like(x), unset, unset), sizes, tile=tile, rows=len(x))
    return out, (weights, sizes, x, gate, value)


def _looped_backward(tile: int, saved: Any, d_out: Rows) -> tuple[Rows, ExpertWeights, None]:
    weights, sizes, *by_row = saved

    def backward(chunk: _Chunk, gradients: tuple[Rows, ExpertWeights]) -> tuple[Rows, ExpertWeights]:
        x, gate, value, d_y = map(chunk.read, (*by_row, d_out))
        # The halves stay apart, since XLA does not vectorise a loop that joins them.
        (to_gate, to_value), down = jnp.split(weights.up[chunk.expert], 2, axis=1), weights.down[chunk.expert]
        d_hidden, sigmoid = jnp.einsum("ro,io->ri", d_y, down), jax.nn.sigmoid(gate)
        silu = gate * sigmoid
        d_gate, d_value = d_hidden * value * (sigmoid + silu * (1 - sigmoid)), d_hidden * silu
        d_x = jnp.einsum("ro,io->ri", d_gate, to_gate) + jnp.einsum("ro,io->ri", d_value, to_value)

        d_up, d_down = gradients[1]
        d_up = chunk.add_gradient(chunk.add_gradient(d_up, x, d_gate), x, d_value, column=gate.shape[1])
        return chunk.write(gradients[0], d_x), ExpertWeights(d_up, chunk.add_gradient(d_down, silu * value, d_y))

    nothing = jnp.zeros_like(d_out), jax.tree.map(jnp.zeros_like, weights)
    d_x, d_weights = _over_chunks(backward, nothing, sizes, tile=tile, rows=len(d_out))
    return d_x, d_weights, None


_looped.defvjp(_looped_forward, _looped_backward)
