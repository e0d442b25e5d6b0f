"""Spoiling the context in training, so that the model can cope with its own output when it generates."""

import jax
import jax.numpy as jnp

from vmmoe_jax.config import TrainConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.layers import Dropout, Vectors
from vmmoe_jax.model.network import Network
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.model.view import View

_FLOW_STEPS = 4


def exposed(vectors: Vectors, rows: Rows, network: Network, train: TrainConfig, noise: Noise) -> Vectors:
    """The normalised inputs. A window's opening and its given ending stay as they are, as they do in generation."""
    generated = (rows.position > (rows.remaining > 0))[..., None]

    def some(share: float) -> jax.Array:
        return generated & (noise.uniform(generated.shape) < share)

    if train.own_predictions:
        outputs = network.read(vectors, rows, Dropout(), View(rows))
        own = outputs.predictions
        if network.sample_head:
            drawn = network.sample_head.sample(outputs.condition, noise.normal(vectors.shape), None, _FLOW_STEPS)
            own = network.normaliser.restore(drawn)
        own = jax.lax.stop_gradient(network.normaliser(own))
        vectors = jnp.where(some(train.own_predictions), jnp.roll(own, 1, axis=1), vectors)
    if train.context_noise:
        vectors += (generated * train.context_noise * noise.normal(vectors.shape)).astype(vectors.dtype)
    if train.context_dropout:
        vectors = jnp.where(some(train.context_dropout), 0, vectors)
    return vectors
