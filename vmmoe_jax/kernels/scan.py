"""Mamba-2's recurrence, chunk by chunk as matrix products, and step by step as the reference.

For each head, `state = exp(log_decay) * state + outer(value, key)` and `output = state @ query`.
The state is emptied before a position that `resets`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

State = Float32[Array, "rows heads head_width state_width"]
Values = Float[Array, "rows length heads head_width"]

CHUNK = 32


class ScanInputs(NamedTuple):
    query: Float[Array, "rows length state_width"]
    key: Float[Array, "rows length state_width"]
    value: Values
    log_decay: Float32[Array, "rows length heads"]
    resets: Bool[Array, "rows length"]


def stepwise_scan(inputs: ScanInputs, state: State) -> tuple[Values, State]:
    def step(state: State, at: ScanInputs) -> tuple[State, Array]:
        kept = jnp.where(at.resets[:, None], 0, jnp.exp(at.log_decay))
        state = kept[..., None, None] * state + at.value[..., None] * at.key[:, None, None]
        return state, jnp.einsum("rhpn,rn->rhp", state, at.query)

    state, outputs = jax.lax.scan(step, state, jax.tree.map(lambda array: array.swapaxes(0, 1), inputs))
    return outputs.swapaxes(0, 1).astype(inputs.value.dtype), state


def chunked_scan(inputs: ScanInputs, state: State, *, chunk: int = CHUNK) -> tuple[Values, State]:
    """Inside a chunk this is attention with a decay for its softmax. Only the chunks' states pass through a loop."""
    rows, length = inputs.resets.shape
    chunk, dtype = min(chunk, length), inputs.value.dtype

    def chunks(array: Array) -> Array:
        # A position of zeros leaves the state as it is.
        padded = jnp.pad(array, [(0, 0), (0, -length % chunk), *[(0, 0)] * (array.ndim - 2)])
        return padded.reshape(rows, -1, chunk, *array.shape[2:])

    query, key, value, log_decay, resets = map(chunks, inputs)
    value, elapsed = value.swapaxes(2, 3), log_decay.cumsum(2).swapaxes(2, 3)  # heads before positions
    window = resets.cumsum(-1)[:, :, None]  # 0 while the window that entered the chunk goes on

    visible = jnp.tril(window[..., None] == window[..., None, :])
    decay = jnp.exp(jnp.where(visible, elapsed[..., None] - elapsed[..., None, :], -jnp.inf))
    within = (decay.astype(dtype) * (query @ key.mT)[:, :, None]) @ value

    written = jnp.einsum("rchkp,rckn->rchpn", decay[..., -1, :, None].astype(dtype) * value, key)
    kept = jnp.where(window == 0, jnp.exp(elapsed), 0)  # of the state that entered the chunk

    def advance(state: State, of_chunk: tuple[Array, Array]) -> tuple[State, State]:
        return of_chunk[0][..., None, None] * state + of_chunk[1], state

    state, entered = jax.lax.scan(advance, state, (kept[..., -1].swapaxes(0, 1), written.swapaxes(0, 1)))
    carried = kept[..., None].astype(dtype) * jnp.einsum("crhpn,rcqn->rchqp", entered.astype(dtype), query)
    return (within + carried).swapaxes(2, 3).reshape(rows, -1, *inputs.value.shape[2:])[:, :length], state
