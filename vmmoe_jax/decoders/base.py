"""Vectors back to text: finding the decoder that a name stands for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Float

from data_prep.errors import UserError, needs_extra
from data_prep.space import Encoder, Space
from vmmoe_jax.decoders.nearest import Bank
from vmmoe_jax.decoders.options import PUBLISHED, TRAINED_RECORD, DecodeOptions, Pair, local_pair, slots_folder
from vmmoe_jax.registry import DECODERS

NEAREST = "nearest"


class Decoder(Protocol):
    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        """A text for each row. Takes the space's own vectors, and converts and rescales them as it needs."""
        ...


@dataclass(frozen=True)
class DecoderRequest:
    """What a registered decoder is made from. It calls `encoder` and `bank` only if it needs them."""

    name: str  # as the user gave it: `NAME`, `NAME:ARGUMENT` or a folder
    space: Space
    typical_norm: float
    encoder: Callable[[], Encoder]
    bank: Callable[[], Bank]
    options: DecodeOptions = field(default_factory=DecodeOptions)

    @property
    def argument(self) -> str:
        return self.name.partition(":")[2]


def open_decoder(request: DecoderRequest) -> Decoder:
    name, space = request.name, request.space
    kind, colon, _ = name.partition(":")
    if kind in DECODERS and not (colon and kind in DECODERS.built_in):
        return DECODERS[kind](request)
    if pair := local_pair(Path(name)):
        return _vec2text(pair, request)
    if Path(name, TRAINED_RECORD).is_file():
        with needs_extra("decode"):
            from vmmoe_jax.decoders.trained import TrainedDecoder
        return TrainedDecoder(Path(name), space=space, options=request.options)
    if folder := slots_folder(name):
        from vmmoe_jax.studies.slots.codec import ThoughtSlots

        slots = ThoughtSlots(folder)
        space.require_same(slots.space, ours="the vectors", theirs=f"the decoder in {folder}")
        return slots
    raise UserError(
        f"unknown decoder '{name}': name {', '.join(DECODERS.names())}, a folder from `vmmoe train-decoder` "
        "or `vmmoe train-slots`, or a folder that holds vec2text checkpoints in inverter/ and corrector/"
    )


@dataclass
class NearestDecoder:
    """It quotes a corpus, and writes nothing."""

    space: Space
    bank: Bank

    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        return self.bank.texts(self.bank.nearest(self.space.checked(vectors), 1)[:, 0])


def nearest(request: DecoderRequest) -> Decoder:
    return NearestDecoder(request.space, request.bank())


def published(request: DecoderRequest) -> Decoder:
    return _vec2text(PUBLISHED[request.name], request)


def _vec2text(pair: Pair, request: DecoderRequest) -> Decoder:
    with needs_extra("decode"):
        from vmmoe_jax.decoders.gtr import GtrDecoder
    space, norm = request.space, request.typical_norm
    return GtrDecoder(pair, space=space, typical_norm=norm, encoder=request.encoder, options=request.options)
