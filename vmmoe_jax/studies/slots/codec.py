"""A folder from `train-slots`: an encoder into the space of its slots, and a decoder out of it."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Float, Float32, Int

from data_prep.checksums import checksum, digest, is_intact
from data_prep.embedding import BATCH
from data_prep.errors import UserError, needs_extra
from data_prep.files import read_record, write_atomically, write_record
from data_prep.space import Space
from data_prep.token_states import PADDING, TokenEncoder
from vmmoe_jax.decoders.options import SLOTS_RECORD
from vmmoe_jax.inference.encoders import SLOTS_POOLING
from vmmoe_jax.model.definition import Weights
from vmmoe_jax.studies.slots.config import SlotConfig
from vmmoe_jax.studies.slots.model import END, Sizes, autoencoder_def

WEIGHTS = "slots.safetensors"
FORMAT = 1
_ROWS = 128  # at once, and always as many, so that each program compiles once


def save_slots(folder: Path, config: SlotConfig, sizes: Sizes, base: Space, weights: Weights) -> None:
    write_atomically(folder / WEIGHTS, safetensors.numpy.save(jax.device_get(weights)))
    record = {"config": config.flat(), "sizes": sizes._asdict(), "base": asdict(base)}
    write_record(folder / SLOTS_RECORD, record | {"checksum": checksum(folder / WEIGHTS)}, version=FORMAT)


class ThoughtSlots:
    def __init__(self, folder: Path) -> None:
        record = read_record(folder / SLOTS_RECORD, version=FORMAT, keys=("config", "sizes", "base", "checksum"))
        if not is_intact(folder / WEIGHTS, record["checksum"]):
            raise UserError(f"{folder / WEIGHTS} is missing or damaged: run its `vmmoe train-slots` command again")
        self.folder, self.config = folder, SlotConfig.from_flat(record["config"]).model
        self._base_space, weights = Space(**record["base"]), safetensors.numpy.load_file(folder / WEIGHTS)
        self._tokens, self._weights = weights["tokens"], jax.device_put(weights)
        self.space = Space(
            encoder=folder.resolve().name,
            revision=digest([self._base_space.revision, record["checksum"]])[:16],
            pooling=SLOTS_POOLING,
            dense=False,
            normalized=False,
            max_tokens=self.config.max_tokens,
            width=self.config.slots * self.config.slot_width,
        )
        self.model_def = autoencoder_def(self.config, Sizes(**record["sizes"]))
        merge = self.model_def.merge
        self._apply = jax.jit(lambda method, weights, rows: getattr(merge(weights), method)(*rows), static_argnums=0)

    @functools.cached_property
    def base(self) -> TokenEncoder:
        """The frozen encoder."""
        with needs_extra("prep"):
            from data_prep.encoder import encoder_for
        try:
            return encoder_for(self._base_space)
        except UserError as error:
            raise UserError(
                f"the slots in {self.folder} need their encoder, {self._base_space.encoder}: "
                f"run their `vmmoe train-slots` command again, to say where it is ({error})"
            ) from error

    def apply(self, method: str, *arrays: Any) -> np.ndarray:
        """A method of the `Autoencoder`, on one row or more."""
        count = len(arrays[0])
        batches = (np.arange(start, start + _ROWS) % count for start in range(0, count, _ROWS))
        results = [self._apply(method, self._weights, [array[rows] for array in arrays]) for rows in batches]
        return np.concatenate(results)[:count]

    def count_tokens(self, texts: Sequence[str]) -> Int[np.ndarray, " n"]:
        return self.base.count_tokens(texts)

    def encode(self, texts: Sequence[str]) -> Float32[np.ndarray, "n width"]:
        vectors = np.empty((len(texts), self.space.width), np.float32)
        for start in range(0, len(texts), BATCH):
            tokens, states = self.base.token_states(texts[start : start + BATCH])
            vectors[start : start + BATCH] = self.apply("encode", states, tokens != PADDING).reshape(len(tokens), -1)
        return vectors

    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        slots = self.space.checked(vectors).reshape(-1, self.config.slots, self.config.slot_width)
        return self.spell(self.apply("quantised", slots))

    def spell(self, words: Int[np.ndarray, "n length"]) -> list[str]:
        return self.base.detokenize([self._tokens[row[(row == END).cumsum() == 0]].tolist() for row in words])
