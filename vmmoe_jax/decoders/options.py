"""What a user may set about decoders, and where each kind is kept. Importing this costs nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from data_prep.errors import UserError
from vmmoe_jax.settings import Count, Natural, Positive, Weight, checked_settings

TRAINED_RECORD, SLOTS_RECORD = "decoder.json", "slots.json"  # mark the folders of `train-decoder` and `train-slots`


@dataclass(frozen=True)
class DecodeOptions:
    rounds: int = 8  # of correction, where the decoder has a corrector
    beam: int = 1
    batch_size: int = 64  # texts written at once: a beam takes several of them for each vector

    def __post_init__(self) -> None:
        for name, least, most in (("rounds", 0, 1_000), ("beam", 1, 16), ("batch_size", 1, 65_536)):
            if not isinstance(value := getattr(self, name), int) or not least <= value <= most:
                raise UserError(f"{name.replace('_', ' ')} takes a whole number from {least} to {most}, not {value!r}")


@dataclass(frozen=True)
class DecoderConfig:
    base: str = "google-t5/t5-small"
    steps: Count = 2_000
    seed: Natural = 0
    batch_tokens: Count = 384
    learning_rate: Positive = 0.003  # as a share of each tensor's own size
    noise: Weight = 0.6  # the most that is added, as a share of the vectors' spread
    slots: Count = 8  # input positions that a vector is spread over
    max_tokens: Count = 128
    max_concepts: Count = 1_000_000
    validation_concepts: Count = 500
    checkpoint_every: Count = 200

    @classmethod
    def from_flat(cls, settings: Mapping[str, Any]) -> "DecoderConfig":
        return cls(**checked_settings(settings, get_type_hints(cls, include_extras=True)))


class Pair(NamedTuple):
    """Two vec2text checkpoints: names on the Hugging Face hub, or folders."""

    inverter: str | Path
    corrector: str | Path


PUBLISHED = {
    "jxm": Pair("jxm/gtr__nq__32", "jxm/gtr__nq__32__correct"),
    "ielab": Pair("ielabgroup/vec2text_gtr-base-st_inversion", "ielabgroup/vec2text_gtr-base-st_corrector"),
}


def local_pair(folder: Path) -> Pair | None:
    return Pair(folder / "inverter", folder / "corrector") if (folder / "inverter").is_dir() else None


def slots_folder(name: str) -> Path | None:
    folder = expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
    return Path(folder) if isfile(f"{folder}/{SLOTS_RECORD}") else None  # noqa: PTH113 (Path's raises on a long name)
