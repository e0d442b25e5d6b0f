"""A folder from `train-decoder`, and decoding with it."""

import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from jaxtyping import Float, Float32

from data_prep.checksums import digest
from data_prep.errors import UserError
from data_prep.files import read_record, write_atomically, write_record
from data_prep.space import Space
from data_prep.statistics import Statistics
from vmmoe_jax.decoders.networks import (
    InversionModel,
    Rows,
    fill,
    first_guess,
    hollow_inverter,
    in_batches,
    loading,
    norms,
    t5_parts,
)
from vmmoe_jax.decoders.options import TRAINED_RECORD, DecodeOptions, DecoderConfig

WEIGHTS, STATISTICS, BASE = "model.safetensors", "statistics.safetensors", "t5"
STEP, VOCABULARY = "step", "vocabulary"  # stored among the weights, so that all three change at once
FORMAT = 1
_SHRINKAGE = 0.1


@dataclass(frozen=True)
class DecoderRecord:
    config: DecoderConfig
    space: Space
    snapshot: dict[str, Any]  # of the data set

    def write(self, folder: Path) -> None:
        write_record(folder / TRAINED_RECORD, asdict(self), version=FORMAT)

    @classmethod
    def read(cls, folder: Path) -> "DecoderRecord":
        record = read_record(folder / TRAINED_RECORD, version=FORMAT, keys=("config", "space", "snapshot"))
        with loading(str(folder / TRAINED_RECORD)):
            return cls(DecoderConfig.from_flat(record["config"]), Space(**record["space"]), record["snapshot"])


class Whitener:
    """The network sees a vector's direction alone, centred and whitened. So its scale never needs restoring."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics, self._forward = statistics, statistics.whitening(_SHRINKAGE)
        variances, axes = np.linalg.eigh(statistics.covariance)
        self._spread = (axes * np.sqrt(variances.clip(min=0))).T

    def __call__(self, vectors: Float[np.ndarray, "n width"]) -> Float32[np.ndarray, "n width"]:
        rescaled = (vectors * (self._statistics.typical_norm / norms(vectors))).astype(np.float32)
        return (rescaled - self._statistics.mean) @ self._forward

    def noise(self, count: int, rng: np.random.Generator) -> Float32[np.ndarray, "count width"]:
        """Gaussian, with the covariance of the vectors themselves: a prediction errs toward other real texts."""
        return rng.standard_normal((count, len(self._spread)), np.float32) @ self._spread


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    if not (folder / WEIGHTS).exists():
        raise UserError(f"the decoder in {folder} has no checkpoint yet: run its `vmmoe train-decoder` command again")
    return load_tensors(folder / WEIGHTS)


def save_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    write_atomically(path, safetensors.torch.save(tensors, metadata={"crc32": _checksum(tensors)}))


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """A file from before there were checksums has no metadata."""
    with loading(str(path)), safetensors.safe_open(path, "pt") as file:
        tensors, noted = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
    if noted and noted != {"crc32": _checksum(tensors)}:
        raise UserError(f"{path} is damaged: its checksum is wrong")
    return tensors


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    as_bytes = {name: tensor.cpu().reshape(-1).view(torch.uint8).numpy() for name, tensor in tensors.items()}
    return digest({name: zlib.crc32(content) for name, content in as_bytes.items()})


def restore(folder: Path, record: DecoderRecord, weights: dict[str, torch.Tensor]) -> tuple[InversionModel, Whitener]:
    with loading(f"the decoder in {folder}"):
        inverter = hollow_inverter(*t5_parts(folder / BASE), width=record.space.width, slots=record.config.slots)
        fill(inverter, weights)
        return inverter, Whitener(Statistics.load(folder / STATISTICS))


class TrainedDecoder:
    def __init__(self, folder: Path, *, space: Space, options: DecodeOptions) -> None:
        self._record, self._options = DecoderRecord.read(folder), options
        space.require_same(self._record.space, ours="the vectors", theirs=f"the decoder in {folder}")
        weights = read_weights(folder)
        self._inverter, self._whiten = restore(folder, self._record, weights)
        self._unseen = ~weights[VOCABULARY].to(self._inverter.device)

    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        whitened = self._whiten(self._record.space.checked(vectors))
        return in_batches(self._invert, whitened, self._options.batch_size // self._options.beam)

    def _invert(self, vectors: Rows) -> list[str]:
        beam, max_length = self._options.beam, self._record.config.max_tokens + 1
        return first_guess(self._inverter, vectors, beam=beam, max_length=max_length, logits_processor=[self._seen])

    def _seen(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Training never scored the tokens that its texts lack."""
        return scores.masked_fill(self._unseen, -torch.inf)
