"""Reading documents as they grow: each step computes only its own concept, and the rest comes from a cache."""

from collections.abc import Generator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from data_prep.document import Role
from vmmoe_jax.infer.predictor import Predictor, Queries, bucket
from vmmoe_jax.model.network import Network, Query
from vmmoe_jax.model.reranker import Context
from vmmoe_jax.model.rows import WITH_ENDING, Rows
from vmmoe_jax.model.sampler import Condition
from vmmoe_jax.model.view import CachedView

Cache = list[Array]
Concepts = Float32[np.ndarray, "rows width"]


class Forecast(NamedTuple):
    """What the network says of each row's next concept. The arrays are on the device, with a length of one."""

    predictions: Float[Array, "rows 1 width"]
    expected: Float[Array, "rows 1 width"]
    query: Query
    condition: Condition
    context: Context

    def queries(self) -> Queries:
        return Queries(jax.device_get(self.query), np.arange(len(self.context)), np.asarray(self.context))


def follow(
    predictor: Predictor,
    openings: Float32[np.ndarray, "rows n width"],
    *,
    steps: int,
    domain: int,
    endings: Concepts | None = None,
) -> Generator[Forecast, Concepts, None]:
    """Yields the forecast, and is sent what came, up to `steps` times. Any `endings` come right after those steps.

    Without endings, the forecasts are those that `Predictor.read` would give.
    """
    said, front = list(openings.swapaxes(0, 1)), [] if endings is None else [endings]
    window = min(predictor.window, max(WITH_ENDING)) if front else predictor.window
    total, room = len(said) + steps, max(window - len(front), 1)
    capacity, stride = -(-(min(total, room) + len(front)) // 16) * 16, max(window // 2, 1)
    while True:
        first = max(-(-(len(said) - room) // stride), 0) * stride
        new = np.stack([*front, *said[first:]], axis=1)
        start, count, cache = 0, new.shape[1], Cache()
        new = np.pad(new, ((0, 0), (0, min(bucket(count, least=1), capacity) - count), (0, 0)))
        while start < room + len(front):
            facts = np.array([start, count, domain, total - first if front else 0], np.int32)
            cache, forecast = predictor.run(_extend, cache, new, facts, capacity, static_argnums=4, donate_argnums=1)
            said.append((yield forecast))
            start, count, new = start + count, 1, said[-1][:, None]


def _extend(network: Network, cache: Cache, vectors: Array, facts: Array, capacity: int) -> tuple[Cache, Forecast]:
    start, count, domain, ending_at = facts  # the last counts from the window's first concept, and is 0 with no ending
    position = jnp.broadcast_to(start + jnp.arange(vectors.shape[1]), vectors.shape[:2])
    role = jnp.where((position == 0) & (ending_at > 0), Role.ENDING, Role.CONTEXT)
    remaining = jnp.where(position > 0, jnp.maximum(ending_at - position, 0), 0)
    rows = Rows(vectors, 1 * (position < start + count), position, role, jnp.full_like(position, domain), remaining)
    view = CachedView(rows, cache, capacity=capacity)
    outputs = network(rows, view=view)
    by_cell = outputs.predictions, outputs.expected, outputs.query, outputs.condition
    last = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, count - 1, 1, axis=1), by_cell)
    return view.cache, Forecast._make([*last, outputs.context])
