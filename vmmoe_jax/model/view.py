"""What each cell may look back on: its window in a packed row, or what earlier calls left in a cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vmmoe_jax.kernels.attention import packed_causal_mask, same_window
from vmmoe_jax.model.rows import Rows


class View:
    """Whole windows at once."""

    def __init__(self, rows: Rows) -> None:
        self.mask = packed_causal_mask(rows.sequence_id)
        self.kin: Array | bool = same_window(rows.sequence_id)  # which keys are of one window
        self._measure(rows, rows.position)

    def _measure(self, rows: Rows, key_position: Int[Array, "#rows keys"]) -> None:
        """`distance` counts the concepts between a key and a cell's target. A given ending lies beyond the target."""
        self.opens = self.mask & (key_position[:, None] == 0)
        remaining, behind = rows.remaining[..., None], jnp.abs(rows.position[..., None] - key_position[:, None])
        self.is_ending = self.opens & (remaining > 0)
        self.distance = jnp.where(self.is_ending, remaining - 1, behind)

    def history(self, x: Float[Array, "rows ... length width"]) -> Float[Array, "rows ... keys width"]:
        """`x` for every cell that the mask may point at."""
        return x

    def recur(self, advance: Callable[[Array], tuple[Array, Array]], empty: Array) -> Array:
        """The output of `advance`, which also turns the state before these cells into the state after them."""
        return advance(empty)[0]


class CachedView(View):
    """New cells of one window a row, all rows in step. A layer's place in `cache` is the order in which it asks."""

    def __init__(self, rows: Rows, cache: list[Array], *, capacity: int) -> None:
        self.mask, self.kin = rows.position[..., None] >= jnp.arange(capacity), True
        self._measure(rows, jnp.arange(capacity)[None])
        self._start, self._earlier, self._capacity = rows.position[0, 0], iter(cache), capacity
        self.cache: list[Array] = []

    def history(self, x: Array) -> Array:
        earlier = next(self._earlier, None)
        if earlier is None:
            earlier = jnp.zeros((*x.shape[:-2], self._capacity, x.shape[-1]), x.dtype)
        self.cache.append(jax.lax.dynamic_update_slice_in_dim(earlier, x, self._start, axis=x.ndim - 2))
        return self.cache[-1]

    def recur(self, advance: Callable[[Array], tuple[Array, Array]], empty: Array) -> Array:
        output, state = advance(next(self._earlier, empty))
        self.cache.append(state)
        return output
