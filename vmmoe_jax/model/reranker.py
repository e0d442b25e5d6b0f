"""The second stage of ranking: a correction to the scores of the few candidates that the first stage put on top.

It sees how like each concept of the context a candidate is, and never what the candidate says. So it has no topic to
memorise, and what it learns on one domain carries over to the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.layers import Hidden, Linear
from vmmoe_jax.model.view import View

Context = Float[Array, "rows keys vector_width"]  # normalised, and of length one
Mix = Float[Array, "rows length keys"]

_LAGS = (0, 1, 2)
_DECAYS = (0.5, 0.8, 0.97)
_FEATURES = len(_LAGS) + len(_DECAYS) + 8
_WIDTH = 32
_RIDGE = 0.5  # against cosines, whose diagonal is one
_ECHO = 10.0, 20.0  # how sharply a likeness counts as an echo, and the weight of there being none


class Lens(NamedTuple):
    """How each position looks at a candidate."""

    mixes: Float[Array, "... mixes keys"]  # of its cosines to the context
    visible: Bool[Array, "... keys"]
    setting: Float[Array, "... setting_width"]  # from the backbone


class Shortlist(NamedTuple):
    first: Float[Array, "... k"]  # the first stage's score
    rank: Float[Array, "... k"]  # the rank head's part of that
    prior: Float[Array, "... k"]
    likeness: Float[Array, "... k keys"]  # cosines to the context


class Reranker(nnx.Module):
    def __init__(self, width: int, *, noise: Noise) -> None:
        self.setting = Linear(width, _WIDTH + _FEATURES, gain=0, noise=noise)
        self.resting = nnx.Param(jnp.concatenate([noise.uniform((_WIDTH,)) * 2 - 1, jnp.zeros(_FEATURES)]))
        self.features = Linear(_FEATURES, _WIDTH, noise=noise)
        self.out = Linear(_WIDTH, 1, gain=0, noise=noise)

    def lens(self, hidden: Hidden, context: Context, view: View) -> Lens:
        setting = self.resting[...] + 0.1 * self.setting(jax.lax.stop_gradient(hidden))
        with jax.default_matmul_precision("highest"):  # a repetitive window's cosines nearly cancel
            return Lens(jax.lax.stop_gradient(_mixes(context, view)), view.mask, setting)

    def __call__(self, lens: Lens, shortlist: Shortlist) -> Float[Array, "... k"]:
        """What to add to the first stage's scores. Nothing but the reranker learns from it."""
        first, rank, prior, likeness = jax.lax.stop_gradient(shortlist)
        closest = jnp.where(lens.visible[..., None, :], likeness, -1).max(-1, keepdims=True)
        cosines = jnp.concatenate([likeness @ lens.mixes.mT, closest], axis=-1)
        # Scaled so that each varies by about one over a shortlist.
        scores = jnp.stack([first / 5 - 2, (first - rank) / 3 - 1, prior], axis=-1)
        features = jnp.concatenate([6 * cosines - 1, scores], axis=-1)
        bias, slopes = jnp.split(lens.setting[..., None, :], [_WIDTH], axis=-1)
        return 4 * (self.out(jax.nn.gelu(self.features(features) + bias))[..., 0] + (slopes * features).sum(-1))


def _mixes(context: Context, view: View) -> Float[Array, "rows length mixes keys"]:
    gram = jnp.einsum("rkd,rld->rkl", context, context, preferred_element_type=jnp.float32) * view.kin
    earlier = view.mask & ~view.is_ending
    lags = [1.0 * (earlier & (view.distance == lag)) for lag in _LAGS]
    averages = [jnp.where(view.mask, decay**view.distance, 0) for decay in _DECAYS]
    averages.append(_distinctive(averages[0], gram, view))
    averages = [mix * jax.lax.rsqrt(jax.nn.relu((mix @ gram * mix).sum(-1, keepdims=True)) + 1e-6) for mix in averages]
    # Where the window has said much the same as now, what followed then is likely again.
    echoes = jnp.where(earlier & (view.distance > 0), jnp.exp(_ECHO[0] * lags[0] @ gram), 0)
    echoes /= echoes.sum(-1, keepdims=True) + _ECHO[1]
    return jnp.stack([*lags, 1.0 * view.opens, *averages, echoes, jnp.roll(echoes, 1, axis=-1)], axis=2)


def _distinctive(recent: Mix, gram: Float[Array, "rows keys keys"], view: View) -> Mix:
    """The direction that tells the `recent` concepts from the rest of the context, by ridge regression.

    The Cholesky factor of a window's start is the start of the window's factor, so one serves every position.
    """
    factor = jnp.linalg.cholesky(gram + _RIDGE * jnp.eye(gram.shape[-1]))
    halfway = solve_triangular(factor, recent.mT, lower=True) * view.mask.mT
    return solve_triangular(factor, halfway, lower=True, trans="T").mT * view.mask
