"""Vectors back to text: finding the decoder that a name stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Float

from data_prep.errors import UserError, needs_extra
from data_prep.space import Encoder, Space
from vmmoe_jax.bridge.layouts import PUBLISHED, TRAINED_RECORD, local_pair
from vmmoe_jax.bridge.options import DecodeOptions
from vmmoe_jax.infer.bank import Bank
from vmmoe_jax.infer.encoding import slots_folder

__all__ = ["NEAREST", "DecodeOptions", "Decoder", "open_decoder"]

NEAREST = "nearest"


class Decoder(Protocol):
    retrieved: bool  # whether its texts are quoted from a corpus, not written

    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        """A text for each row. Takes the space's own vectors, and converts and rescales them as it needs."""
        ...


@dataclass
class NearestDecoder:
    space: Space
    bank: Bank
    retrieved: bool = True

    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        return self.bank.texts(self.bank.nearest(self.space.checked(vectors), 1)[:, 0])


def open_decoder(
    name: str,
    *,
    space: Space,
    typical_norm: float,
    encoder: Callable[[], Encoder],
    bank: Callable[[], Bank],
    options: DecodeOptions = DecodeOptions(),  # noqa: B008 (it is frozen)
) -> Decoder:
    """`name` is `nearest`, `jxm`, `ielab` or a folder. `encoder` and `bank` are called only if they are needed."""
    if name == NEAREST:
        return NearestDecoder(space, bank())
    if pair := PUBLISHED.get(name) or local_pair(Path(name)):
        with needs_extra("decode"):
            from vmmoe_jax.bridge.gtr import GtrDecoder
        return GtrDecoder(pair, space=space, typical_norm=typical_norm, encoder=encoder, options=options)
    if Path(name, TRAINED_RECORD).is_file():
        with needs_extra("decode"):
            from vmmoe_jax.bridge.trained import TrainedDecoder
        return TrainedDecoder(Path(name), space=space, options=options)
    if folder := slots_folder(name):
        from vmmoe_jax.infer.slots import ThoughtSlots

        slots = ThoughtSlots(folder)
        space.require_same(slots.space, ours="the vectors", theirs=f"the decoder in {folder}")
        return slots
    raise UserError(
        f"unknown decoder '{name}': name {NEAREST}, {', '.join(PUBLISHED)}, a folder from `vmmoe train-decoder` "
        "or `vmmoe train-slots`, or a folder that holds vec2text checkpoints in inverter/ and corrector/"
    )
