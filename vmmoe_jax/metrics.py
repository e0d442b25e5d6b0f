"""Pure measures, shared by training, validation and evaluation. Each takes NumPy or JAX arrays and keeps their kind."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def unit[Array: (np.ndarray, jax.Array)](x: Array) -> Array:
    """Rows scaled to length one. A zero row stays zero, with a finite gradient."""
    return x * ((x * x).sum(-1, keepdims=True) + 1e-12) ** -0.5


def cosine[Array: (np.ndarray, jax.Array)](a: Array, b: Array) -> Array:
    return (unit(a) * unit(b)).sum(-1)


def entropy[Array: (np.ndarray, jax.Array)](usage: Array) -> Array:
    """`-sum(p log p)` in nats, where `p` is the last axis's counts or probabilities as shares. No usage gives zero."""
    xp = usage.__array_namespace__()
    share = usage / xp.maximum(usage.sum(-1, keepdims=True), 1e-9)
    return -(share * xp.log(xp.maximum(share, 1e-9))).sum(-1)


def rank[Array: (np.ndarray, jax.Array)](true_score: Array, scores: Array, negatives: Array) -> Array:
    """Each row's place, from 1, among the columns that `negatives` marks. Ties count against it."""
    return 1 + ((scores >= true_score[..., None]) & negatives).sum(-1)


class Average(NamedTuple):
    """Adding two leaf by leaf merges them. Unlike CLU's and NNX's, it keeps trailing axes and may be of nothing."""

    total: jax.Array
    weight: jax.Array

    def compute(self) -> jax.Array:
        return self.total / self.weight.clip(min=1)


Metrics = dict[str, Average]


def averages(weight: jax.Array | int, /, **values: jax.Array) -> Metrics:
    """Of each of `values`, over the leading axes that `weight` spans. A mask is a weight."""
    weight = jnp.asarray(weight, jnp.float32)
    axes = tuple(range(weight.ndim))
    return {name: Average((value.T * weight.T).T.sum(axes), weight.sum()) for name, value in values.items()}


def computed(metrics: Metrics) -> dict[str, jax.Array]:
    return {name: average.compute() for name, average in metrics.items()}


def weighted_sum(*terms: tuple[float, jax.Array]) -> jax.Array:
    """A term of weight zero is left out, so that its gradient is never computed."""
    return sum((weight * term for weight, term in terms if weight), jnp.zeros(terms[0][1].shape))
