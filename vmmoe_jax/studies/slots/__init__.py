"""Thought slots: an autoencoder from the token states of a text to a fixed matrix, as an encoder and a decoder."""

from pathlib import Path
from typing import Any

from data_prep.errors import needs_extra
from data_prep.files import local_path
from vmmoe_jax.studies.slots.config import SlotConfig


def run(data: Path, out: Path, *, recipe: str, overrides: list[str], encoder: str | None, split: str) -> dict[str, Any]:
    config = SlotConfig.of(recipe, overrides)  # before the slow imports, so that a typo costs no wait
    with needs_extra("prep"):
        from vmmoe_jax.studies.slots.study import train_slots
    return train_slots(config, local_path(data), local_path(out), encoder=encoder, held_out=split)
