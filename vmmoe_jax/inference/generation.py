"""Continuing documents: at each step, sample drafts, turn them into proposals, choose one and read it back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from data_prep.space import Encoder
from vmmoe_jax.decoders.nearest import Bank
from vmmoe_jax.inference.decoding import Cache, Concepts, Prediction, Sequences, decode_step
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.inference.predictor import Predictor, bucket, padded, require_numbers, scoring_head
from vmmoe_jax.metrics import unit
from vmmoe_jax.model.network import Network

_CHOICE_TEMPERATURE = 0.3  # as a share of the spread of the proposals' scores
_NEIGHBOURS = 256  # real concepts near the drafts, for the rank head to choose among
_SAME_CONCEPT, _SAME_TEXT = 0.95, 0.9  # cosines at which a real concept repeats another, and a decoded text rewords one
_PERTURBED_DRAFTS = 4
_PERTURBATIONS = (0.0, 0.5, 1.0, 2.0)  # how far from the drafts to decode, in their lengths, until a text is new


class Proposals(NamedTuple):
    """What one row may say next."""

    vectors: Float32[np.ndarray, "n width"]
    texts: Sequence[str] = ()  # where a decoder wrote them


# From each row's drafts, and the concepts so far, to its proposals.
Proposer = Callable[[Sequences, Sequence[Concepts]], list[Proposals]]
# From a step's number and its choices, to what the model reads back in their place, if anything.
Feedback = Callable[[int, Concepts], Concepts | None]


def generate(
    predictor: Predictor,
    cache: Cache,
    openings: Sequences,
    sampling: Sampling,
    *,
    propose: Proposer | None = None,
    feedback: Feedback | None = None,
    may_stop: bool = False,
) -> tuple[Sequences, list[list[str]]]:
    """Fills an empty cache to its length. Gives each row's new concepts, and the texts of those that had one.

    All rows stop when one has nothing left to say. With `may_stop`, they also stop where the model ends the first.
    """
    rng, can_sample = np.random.default_rng(sampling.seed), bool(predictor.config.sample_head)
    may_stop = may_stop and can_sample and cache.endings is None
    so_far = [*([] if cache.endings is None else [cache.endings]), *openings.swapaxes(0, 1)]
    x, generated, texts = openings, [openings[:, :0]], [list[str]() for _ in openings]
    for step in range(cache.length - openings.shape[1]):
        cache, prediction = decode_step(predictor, cache, x)
        if can_sample and sampling.temperature:
            drafts, unstretched = predictor.sample(prediction.heads["sample"], sampling, step)
        else:
            drafts = unstretched = require_numbers(np.asarray(prediction.predictions))
        proposals = propose(drafts, so_far) if propose else [Proposals(row) for row in drafts]
        if not all(len(row.vectors) for row in proposals):
            break
        best, end_chance = _choose(predictor, prediction, [row.vectors for row in proposals], rng, needs_end=may_stop)
        chosen = np.stack([row.vectors[index] for row, index in zip(proposals, best, strict=True)])
        generated.append(chosen[:, None])
        for said, row, index in zip(texts, proposals, best, strict=True):
            said += row.texts[index : index + 1]
        if may_stop and rng.random() < end_chance[0]:
            break
        # Stretching a sample also stretches what it took from its context, and read back, that would compound.
        own = chosen if propose else unstretched[np.arange(len(best)), best]
        replaced = feedback(step, chosen) if feedback else None
        so_far.append(own if replaced is None else replaced)
        x = so_far[-1][:, None]
    return np.concatenate(generated, axis=1), texts


def from_bank(bank: Bank) -> Proposer:
    """Real concepts near the drafts that repeat nothing."""

    def unsaid(drafts: np.ndarray, ids: np.ndarray, said: np.ndarray) -> Proposals:
        neighbours = bank.vectors(np.unique(ids[ids >= 0])).astype(np.float32)
        fresh = neighbours[(unit(neighbours) @ unit(said).T).max(axis=1) < _SAME_CONCEPT]
        if len(fresh) or (ids < 0).any():
            return Proposals(fresh)
        return unsaid(drafts, bank.nearest(drafts, 4 * ids.shape[-1]), said)

    def propose(drafts: Sequences, so_far: Sequence[Concepts]) -> list[Proposals]:
        ids = bank.nearest(np.concatenate(drafts), _NEIGHBOURS // drafts.shape[1]).reshape(*drafts.shape[:2], -1)
        return [unsaid(*row) for row in zip(drafts, ids, np.stack(so_far, axis=1), strict=True)]

    return propose


def from_decoder(decode: Callable[[np.ndarray], list[str]], encoder: Encoder, *, seed: int) -> Proposer:
    """For one document: the drafts as new texts. The model then reads what was written, and not what it meant."""
    rng = np.random.default_rng(seed)

    def propose(drafts: Sequences, so_far: Sequence[Concepts]) -> list[Proposals]:
        said, lone = unit(np.concatenate(so_far)), drafts.shape[1] == 1
        near = np.repeat(drafts[0], _PERTURBED_DRAFTS if lone else 1, axis=0)
        for spread in _PERTURBATIONS[lone:]:  # a lone draft leaves the rank head no choice unless it is perturbed
            noise = spread * rng.uniform(size=(len(near), 1)) * unit(rng.normal(size=near.shape))
            written = decode(unit(unit(near) + noise) * np.linalg.norm(near[0]))
            fits = encoder.count_tokens(written) <= encoder.space.max_tokens  # a decoder may run on, or say nothing
            texts = [text.strip() for text, short in zip(written, fits, strict=True) if short and text.strip()]
            vectors = encoder.encode(texts)
            if len(fresh := np.flatnonzero((unit(vectors) @ said.T).max(axis=1) < _SAME_TEXT)):
                break
        return [Proposals(vectors[fresh], [texts[index] for index in fresh])]

    return propose


def _choose(
    predictor: Predictor,
    prediction: Prediction,
    choices: Sequence[np.ndarray],
    rng: np.random.Generator,
    *,
    needs_end: bool,
) -> tuple[Int[np.ndarray, " rows"], Float32[np.ndarray, " rows"]]:
    """Each row's choice, by Gumbel-max sampling on the rank head's scores, and the chance that its text ends there."""
    counts = np.array([len(row) for row in choices])
    if counts.max() == 1 and not needs_end:
        return np.zeros(len(choices), int), np.zeros(len(choices), np.float32)
    size = bucket(int(counts.max()), least=8)
    table, real = np.stack([padded(row, size) for row in choices]), np.arange(size) < counts[:, None]
    scores, end_chances = jax.device_get(predictor.run(_weigh, prediction, table, real))
    noisy = scores + _CHOICE_TEMPERATURE * scores.std(-1, where=real, keepdims=True) * rng.gumbel(size=scores.shape)
    best = np.where(real, noisy, -np.inf).argmax(-1)
    return best, end_chances[np.arange(len(best)), best]


def _weigh(network: Network, prediction: Prediction, choices: Array, real: Array) -> tuple[Array, Array]:
    name, normalised = scoring_head(network.heads), network.normaliser(choices)
    head = network.heads[name]
    scores = head.score(prediction.heads[name], prediction.context, head.candidates(normalised), real)[:, 0]
    if "sample" not in network.heads:
        return scores, jnp.zeros_like(scores)
    return scores, jax.nn.sigmoid(network.heads["sample"].end_logit(prediction.heads["sample"], normalised))
