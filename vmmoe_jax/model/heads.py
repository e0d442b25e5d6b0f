"""What is read off the backbone: a guess at the next vector, and a score for any candidate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from vmmoe_jax.kernels.attention import attention_weights
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.metrics import unit
from vmmoe_jax.model.layers import Hidden, Linear, Vectors, split_heads
from vmmoe_jax.model.view import View

_COPY_HEAD_WIDTH = 16
_RECENCY = (3.0, 1.5, 0.3)  # how steeply each copy head starts out forgetting, as a power of the distance
_SHARPNESS = 16.0  # a query's length at the start, which is the inverse temperature of its cosines
_PRIOR_WIDTH = 64
_SLOW = 0.2  # scales the layers that would otherwise memorise before the rest has learned


class CopyPath(nnx.Module):
    """Learned mixes of the window's own vectors, at full width. They start as moving averages.

    The next concept resembles the last few in ways that a narrow backbone cannot carry, and would only memorise.
    """

    def __init__(self, width: int, *, noise: Noise) -> None:
        self.query = Linear(width, len(_RECENCY) * _COPY_HEAD_WIDTH, gain=0, noise=noise)
        self.key = Linear(width, len(_RECENCY) * _COPY_HEAD_WIDTH, noise=noise)
        self.gate = Linear(width, len(_RECENCY), gain=0, noise=noise)
        self.recency = nnx.Param(jnp.log(jnp.array(_RECENCY)))

    def __call__(self, hidden: Hidden, view: View) -> list[Float[Array, "rows length keys"]]:
        """Each head's weights over the window."""
        heads = len(_RECENCY)
        bias = -jnp.exp(self.recency[...])[:, None, None] * jnp.log1p(view.distance)[:, None]
        query, key = split_heads(self.query(hidden), heads), split_heads(self.key(hidden), heads)
        weights = attention_weights(query, view.history(key), view.mask, bias)
        weights *= split_heads(1 + _SLOW * self.gate(hidden), heads)
        return [weights[:, head].astype(hidden.dtype) for head in range(heads)]


class MeanHead(nnx.Module):
    """Regression on the backbone and, through a matrix each, on the copy path's mixes."""

    def __init__(self, width: int, vector_width: int, *, copy_path: bool, noise: Noise) -> None:
        self.out = Linear(width, vector_width, gain=0 if copy_path else 1, noise=noise)
        self.copy = CopyPath(width, noise=noise) if copy_path else None
        self.map_gate = Linear(width, len(_RECENCY), gain=0, noise=noise) if copy_path else None
        self.maps = nnx.List([Linear(vector_width, vector_width, gain=0, noise=noise) for _ in _RECENCY * copy_path])

    def __call__(self, hidden: Hidden, context: Vectors, view: View) -> Vectors:
        guess = _SLOW * self.out(hidden)
        if self.copy and self.map_gate:
            gates = 2 * jax.nn.sigmoid(self.map_gate(hidden))  # a map may suit one domain and not another
            for head, weights in enumerate(self.copy(hidden, view)):
                mix = weights @ context
                guess += _SLOW * (mix + gates[..., head, None] * self.maps[head](mix))
        return guess


class Candidates(NamedTuple):
    direction: Float[Array, "... candidates vector_width"]
    prior: Float[Array, "... candidates"]

    def score(self, queries: Float[Array, "... n vector_width"]) -> Float[Array, "... n candidates"]:
        similarity = jnp.einsum("...nd,...cd->...nc", queries, self.direction, preferred_element_type=jnp.float32)
        return similarity + self.prior[..., None, :]


class RankHead(nnx.Module):
    """Scores a candidate by its likeness to a query, plus a prior of its own."""

    def __init__(self, width: int, vector_width: int, *, copy_path: bool, noise: Noise) -> None:
        self.out = Linear(width, vector_width, gain=0 if copy_path else 1, noise=noise)
        self.copy = CopyPath(width, noise=noise) if copy_path else None
        self.sharpness = Linear(width, 1, gain=0, noise=noise)
        self.prior_hidden = Linear(vector_width, _PRIOR_WIDTH, noise=noise)
        self.prior_out = Linear(_PRIOR_WIDTH, 1, gain=0, noise=noise)

    def queries(self, hidden: Hidden, context: Vectors, view: View) -> Vectors:
        direction = _SLOW * self.out(hidden)
        if self.copy:
            direction += sum(self.copy(hidden, view)) / len(_RECENCY) @ context
        length = _SHARPNESS * jnp.exp(_SLOW * self.sharpness(hidden))
        return (unit(direction.astype(jnp.float32)) * length).astype(hidden.dtype)

    def candidates(self, vectors: Float[Array, "... vector_width"]) -> Candidates:
        prior = self.prior_out(jax.nn.gelu(self.prior_hidden(vectors)))[..., 0]
        return Candidates(unit(vectors), prior.astype(jnp.float32))
