"""Autoregressive decoding: `decode_step` computes only the new concepts, and the rest comes from a cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, UInt8

from data_prep.document import Role
from data_prep.errors import UserError
from vmmoe_jax.inference.predictor import Predictor, Queries, bucket, scoring_head
from vmmoe_jax.model.inputs import WITH_ENDING, Inputs
from vmmoe_jax.model.network import Network, NetworkCache
from vmmoe_jax.training.cpu_compiler import FEW_ROWS

Concepts = Float32[np.ndarray, "rows width"]
Sequences = Float32[np.ndarray, "rows n width"]


class Cache(NamedTuple):
    """Some documents, all in step, as far as they have been read."""

    length: int  # the most concepts that each will have. Any ending comes right after them
    domain: int
    endings: Concepts | None = None
    roles: UInt8[np.ndarray, "#rows length"] | None = None  # of every concept, read or to come. None is context
    dropped: int = 0  # the concepts that the window has slid past
    window: tuple[Concepts, ...] = ()  # those since, to read again when it next slides
    network: NetworkCache | None = None  # the KV cache, on the device


class Prediction(NamedTuple):
    """Of each row's next concept. The arrays are on the device, with a length of one."""

    predictions: Float[Array, "rows 1 width"]  # at the space's typical norm
    expected: Float[Array, "rows 1 width"]
    heads: dict[str, Any]
    context: Float[Array, "rows keys width"]

    def queries(self) -> Queries:
        query = jax.device_get(self.heads[scoring_head(self.heads)])
        return Queries(query, np.arange(len(self.context)), np.asarray(self.context))


def decode_step(predictor: Predictor, cache: Cache, x: Sequences) -> tuple[Cache, Prediction]:
    """Reads a prompt, or one more concept. The old cache's memory goes to the new one, so use that from then on.

    Without an ending, the prediction is that of `Predictor.read`, whose window slides in the same way.
    """
    front = () if cache.endings is None else (cache.endings,)
    size = min(predictor.window, max(WITH_ENDING)) if front else predictor.window
    room, stride = max(size - len(front), 1), max(size // 2, 1)
    capacity = -(-(min(cache.length, room) + len(front)) // 16) * 16
    if (read := cache.dropped + len(cache.window) + x.shape[1]) > cache.length:
        raise UserError(f"this cache was made for {cache.length} concepts, and these make {read}")

    dropped = max(-(-(read - room) // stride), 0) * stride
    window = (*cache.window, *x.swapaxes(0, 1))[dropped - cache.dropped :]
    network, start = cache.network, len(front) + len(cache.window)
    if network is None or dropped > cache.dropped:  # the window starts afresh, with any ending before it
        network, start, x = None, 0, np.stack([*front, *window], axis=1)

    count = x.shape[1]
    padding = (0, 0), (0, min(bucket(count, least=1), capacity - start) - count)
    roles = np.full((len(x), count), Role.CONTEXT, np.int32)
    if cache.roles is not None:
        roles[:, max(len(front) - start, 0) :] = cache.roles[:, dropped + max(start - len(front), 0) : read]
    x, roles = np.pad(x, (*padding, (0, 0))), np.pad(roles, padding)
    facts = np.array([start, count, cache.domain, cache.length - dropped if front else 0], np.int32)
    options: dict[str, Any] = {"static_argnums": 5, "donate_argnums": 1, "compiler_options": FEW_ROWS}
    network, prediction = predictor.run(_extend, network, x, roles, facts, capacity, **options)
    return cache._replace(dropped=dropped, window=window, network=network), prediction


def _extend(
    network: Network, cache: NetworkCache | None, vectors: Array, roles: Array, facts: Array, capacity: int
) -> tuple[NetworkCache | None, Prediction]:
    start, count, domain, ending_at = facts  # the last counts from the window's first concept, and is 0 with no ending
    place = jnp.broadcast_to(start + jnp.arange(vectors.shape[1]), vectors.shape[:2])
    real, position = place < start + count, place.clip(max=network.config.model.max_window - 1)  # only padding is past
    role = jnp.where((position == 0) & (ending_at > 0), Role.ENDING, roles)
    remaining = jnp.where(position > 0, jnp.maximum(ending_at - position, 0), 0)
    inputs = Inputs(vectors, real, 1 * real, position, role, jnp.full_like(position, domain), remaining)
    outputs, cache = network(inputs, cache or network.init_cache(len(vectors), capacity))
    by_position = outputs.predictions, outputs.expected, outputs.heads
    last = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, count - 1, 1, axis=1), by_position)
    return cache, Prediction._make([*last, outputs.context.vectors])
