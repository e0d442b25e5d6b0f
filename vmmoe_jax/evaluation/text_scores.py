"""Decodes a sample, and scores the text beside its ceiling and its floor."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32

from data_prep.space import Encoder
from vmmoe_jax import metrics
from vmmoe_jax.decoders.nearest import Bank
from vmmoe_jax.evaluation.sample import CEILING, FLOOR, Sample

type Vectors = Float32[np.ndarray, "n width"]
type RoundTrip = Callable[[Vectors], tuple[list[str], Vectors]]  # the texts, and their own vectors


@dataclass(frozen=True)
class Decoded:
    texts: list[list[str]]  # by system, then by position
    vectors: Float32[np.ndarray, "systems positions width"]  # of those texts


def by_retrieval(bank: Bank) -> RoundTrip:
    """A retrieved text's vector is stored with it, so this needs no encoder."""

    def round_trip(vectors: Vectors) -> tuple[list[str], Vectors]:
        ids = bank.nearest(vectors, 1)[:, 0]
        return bank.texts(ids), bank.vectors(ids).astype(np.float32)

    return round_trip


def by_decoding(decode: Callable[[Vectors], list[str]], encoder: Encoder) -> RoundTrip:
    def round_trip(vectors: Vectors) -> tuple[list[str], Vectors]:
        texts = decode(vectors)
        return texts, encoder.encode([_within_budget(text, encoder) for text in texts])

    return round_trip


def decode_sample(sample: Sample, round_trip: RoundTrip) -> Decoded:
    """The floor is the previous concept as it was written, and does not pass through the decoder."""
    vectors = sample.vectors
    texts, again = zip(*map(round_trip, vectors[:FLOOR]), strict=True)
    previous = [position.context[-1] for position in sample.positions]
    return Decoded([*texts, previous], np.stack([*again, vectors[FLOOR]]))


def text_scores(sample: Sample, decoded: Decoded) -> dict[str, Any]:
    """The first model's scores, with every system's beside them. docs/text-scores.md defines them."""
    from vmmoe_jax.decoders.overlap import bleu, rouge_l

    references = [position.reference for position in sample.positions]
    vectors = sample.vectors
    truth = vectors[CEILING]
    accuracy = np.mean([position.contrastive_accuracy for position in sample.positions], axis=0)
    # A ratio of means: a single position's divisor can be zero or negative.
    likeness = np.mean([position.context_cosine for position in sample.positions], axis=0)
    scores = [
        {
            "bleu": bleu(texts, references),
            "rouge_l": rouge_l(texts, references),
            "cosine": float(metrics.cosine(own, truth).mean()),
            "round_trip_cosine": float(metrics.cosine(again, truth).mean()),
            "l2": float(np.linalg.norm(own - truth, axis=1).mean()),
            "round_trip_l2": float(np.linalg.norm(again - truth, axis=1).mean()),
            "contrastive_accuracy": float(accurate),
            "paraphrasing": float(like / likeness[CEILING]) if likeness[CEILING] > 0 else None,
        }
        for texts, own, again, accurate, like in zip(
            decoded.texts, vectors, decoded.vectors, accuracy, likeness, strict=True
        )
    ]
    return {"positions": len(references), **scores[0], **sample.by_system(scores)}


def _within_budget(text: str, encoder: Encoder) -> str:
    """A decoder may run on for longer than the encoder reads. The opening then stands for the whole."""

    def too_long(end: int) -> bool:
        return bool(encoder.count_tokens([text[:end]])[0] > encoder.space.max_tokens)

    return text[: bisect_left(range(len(text)), True, key=too_long) - 1] if too_long(len(text)) else text
