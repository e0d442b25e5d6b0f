"""The few largest of each row, by repeated maxima, which need no sort and stay on the device that holds the row."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def top_k(values: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """The indices that `jax.lax.top_k` gives, as far as the values are above minus infinity."""
    indices = []
    for _ in range(k):
        indices.append(values.argmax(-1))
        values = jnp.where(indices[-1][..., None] == jnp.arange(values.shape[-1]), -jnp.inf, values)
    return jnp.stack(indices, -1)


def best_of_groups(values: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """Nearly the same in one pass: the largest of every `k`th value, from each of the first `k`."""
    padded = jnp.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % k)], constant_values=-jnp.inf)
    return (padded.reshape(*values.shape[:-1], -1, k).argmax(-2) * k + jnp.arange(k)).clip(max=values.shape[-1] - 1)


def pick(table: Float[Array, "rows n ..."], chosen: Int[Array, "rows length k"]) -> Float[Array, "rows length k ..."]:
    """From each row's own table."""
    return jax.vmap(lambda entries, indices: entries[indices])(table, chosen)
