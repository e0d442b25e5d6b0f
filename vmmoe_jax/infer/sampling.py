"""Drawing concepts from the sample head."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float32

from vmmoe_jax.infer.options import Sampling
from vmmoe_jax.infer.predictor import Predictor, bucket, padded
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.network import Network
from vmmoe_jax.model.sampler import Condition

_DRAWS_A_CALL = 1024


class Drafts(NamedTuple):
    vectors: Float32[np.ndarray, "n drafts width"]  # at the space's typical norm
    estimates: Float32[np.ndarray, "n drafts width"]  # as the head gave them: shorter, by what it leaves undecided


def draw(predictor: Predictor, condition: Condition, sampling: Sampling, turn: int) -> Drafts:
    """For `n` conditions that have a length of one. Each `turn` has its own noise."""
    seeds, guidance = np.array([sampling.seed, turn], np.uint32), None if sampling.guidance == 1 else sampling.guidance
    arguments = condition, seeds, float(sampling.temperature), guidance, sampling.drafts
    return Drafts(*jax.device_get(predictor.run(_draw, *arguments, static_argnums=5)))


def draw_many(predictor: Predictor, condition: Condition, sampling: Sampling) -> Float32[np.ndarray, "n drafts width"]:
    """For any number of positions, a block at a time."""
    count = len(condition.guess)
    block = min(bucket(count, least=1), _DRAWS_A_CALL // sampling.drafts)
    parts = []
    for turn, first in enumerate(range(0, count, block)):
        part = Condition._make(padded(array[first : first + block], block)[:, None] for array in condition)
        parts.append(draw(predictor, part, sampling, turn).vectors)
    return np.concatenate(parts)[:count]


def _draw(
    network: Network, condition: Condition, seeds: Array, temperature: Array, guidance: Array | None, drafts: int
) -> tuple[Array, Array]:
    assert network.sample_head
    start = temperature * Noise(*seeds).normal((len(condition.guess), drafts, condition.guess.shape[-1]))
    samples = network.sample_head.sample(condition, start, guidance)
    return network.normaliser.restore(samples), network.normaliser.undo(samples)
