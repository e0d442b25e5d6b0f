"""Continuing documents, one concept at a time."""

from collections.abc import Callable, Generator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from vmmoe_jax.infer.bank import Bank
from vmmoe_jax.infer.following import Concepts, Forecast, follow
from vmmoe_jax.infer.options import Sampling
from vmmoe_jax.infer.predictor import Predictor, bucket, padded
from vmmoe_jax.infer.sampling import draw
from vmmoe_jax.metrics import unit
from vmmoe_jax.model.network import Network

Lines = Float32[np.ndarray, "rows n width"]
# From each row's drafts, and the concepts that it already holds, to the concepts that it may say next.
Quantiser = Callable[[Lines, Sequence[Concepts]], Sequence[np.ndarray]]
# Yields each step's concepts. Any that it is sent are fed back in their place.
Continuation = Generator[Concepts, Concepts | None, None]

_SHORTLIST = 256  # concepts near the drafts that the rank head chooses among
_REPEAT = 0.95  # a cosine at which two concepts say the same
_WAVERING = 0.3  # of the choice, as a share of the spread of the scores


def continuation(
    predictor: Predictor,
    openings: Lines,
    *,
    steps: int,
    domain: int,
    sampling: Sampling,
    quantise: Quantiser | None = None,
    endings: Concepts | None = None,
    may_stop: bool = False,
) -> Continuation:
    """Each step makes drafts, quantises them if asked, and feeds back the one that the rank head prefers.

    All rows stop when one has nothing left to say. With `may_stop`, they also stop where the model ends the first.
    """
    rng = np.random.default_rng(sampling.seed)
    follower = follow(predictor, openings, steps=steps, domain=domain, endings=endings)
    held = [*([] if endings is None else [endings]), *openings.swapaxes(0, 1)]
    has_head = predictor.blueprint.config.sample_head
    may_stop = may_stop and has_head and endings is None
    for step in range(steps):
        forecast = follower.send(held[-1]) if step else next(follower)
        if has_head and sampling.temperature:
            drafts, estimates = draw(predictor, forecast.condition, sampling, step)
        else:
            drafts = estimates = np.asarray(forecast.predictions)
        choices = quantise(drafts, held) if quantise else list(drafts)
        if not all(map(len, choices)):
            return
        best, end_chance = _choose(predictor, forecast, choices, rng, needs_end=may_stop)
        concepts = np.stack([row[index] for row, index in zip(choices, best, strict=True)])
        sent = yield concepts
        # Stretching a sample also stretches what it took from its context, and fed back, that would compound.
        own = concepts if quantise else estimates[np.arange(len(best)), best]
        held.append(own if sent is None else sent)
        if may_stop and rng.random() < end_chance[0]:
            return


def unsaid_neighbours(bank: Bank) -> Quantiser:
    """Real concepts near the drafts that repeat nothing."""

    def unsaid(drafts: np.ndarray, ids: np.ndarray, said: np.ndarray) -> np.ndarray:
        neighbours = bank.vectors(np.unique(ids[ids >= 0])).astype(np.float32)
        fresh = neighbours[(unit(neighbours) @ unit(said).T).max(axis=1) < _REPEAT]
        if len(fresh) or (ids < 0).any():
            return fresh
        return unsaid(drafts, bank.nearest(drafts, 4 * ids.shape[-1]), said)

    def quantise(drafts: Lines, held: Sequence[Concepts]) -> list[np.ndarray]:
        ids = bank.nearest(np.concatenate(drafts), _SHORTLIST // drafts.shape[1]).reshape(*drafts.shape[:2], -1)
        return [unsaid(*row) for row in zip(drafts, ids, np.stack(held, axis=1), strict=True)]

    return quantise


def _choose(
    predictor: Predictor,
    forecast: Forecast,
    choices: Sequence[np.ndarray],
    rng: np.random.Generator,
    *,
    needs_end: bool,
) -> tuple[Int[np.ndarray, " rows"], Float32[np.ndarray, " rows"]]:
    """Each row's choice, and the chance that its document ends there."""
    counts = np.array([len(row) for row in choices])
    if counts.max() == 1 and not needs_end:
        return np.zeros(len(choices), int), np.zeros(len(choices), np.float32)
    size = bucket(int(counts.max()), least=8)
    table, real = np.stack([padded(row, size) for row in choices]), np.arange(size) < counts[:, None]
    scores, end_chances = jax.device_get(predictor.run(_weigh, forecast, table, real))
    wavered = scores + _WAVERING * scores.std(-1, where=real, keepdims=True) * rng.gumbel(size=scores.shape)
    best = np.where(real, wavered, -np.inf).argmax(-1)
    return best, end_chances[np.arange(len(best)), best]


def _weigh(network: Network, forecast: Forecast, choices: Array, real: Array) -> tuple[Array, Array]:
    normalised = network.normaliser(choices)
    scores = network.score(forecast.query, forecast.context, network.candidates(normalised), real)[:, 0]
    if not network.sample_head:
        return scores, jnp.zeros_like(scores)
    return scores, jax.nn.sigmoid(network.sample_head.end_logit(forecast.condition, normalised))
