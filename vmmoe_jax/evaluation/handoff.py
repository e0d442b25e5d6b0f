"""An evaluation and its sample, as text scores and the report take them: from memory, or from another machine."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import UserError
from data_prep.files import read_record, require_vacant, write_record
from data_prep.space import Space
from vmmoe_jax.evaluation.report.charts import Curves
from vmmoe_jax.evaluation.sample import Position, Sample
from vmmoe_jax.evaluation.vector_files import read_vectors

RECORD = "sample.json"
FORMAT = 1


@dataclass(frozen=True)
class Handoff:
    evaluation: dict[str, Any]
    sample: Sample
    curves: dict[str, Curves]  # by model

    def save(self, folder: Path) -> None:
        require_handoff_place(folder)
        folder.mkdir(parents=True, exist_ok=True)
        sample, vectors = self.sample, self.sample.vectors
        for name, own in zip(vector_files(len(sample.models)), vectors, strict=True):
            np.save(folder / name, own)
        record = {
            "space": dataclasses.asdict(sample.space),
            "typical_norm": sample.typical_norm,
            "models": sample.models,
            "positions": [{k: v for k, v in vars(position).items() if k != "vectors"} for position in sample.positions],
            "evaluation": self.evaluation,
            "curves": self.curves,
        }
        # Last, so a folder that has its record is whole.
        write_record(folder / RECORD, record | {"sha256": _digest(record, vectors)}, version=FORMAT)

    @classmethod
    def open(cls, folder: Path) -> "Handoff":
        if not (folder / RECORD).exists():
            raise UserError(f"{folder} was not written by `evaluate --save-vectors`: it has no {RECORD}")
        record = read_record(folder / RECORD, version=FORMAT, keys=("models", "sha256"))
        space, expected = _space(folder), record.pop("sha256")
        arrays = [read_vectors(folder / name, space) for name in vector_files(len(record["models"]))]
        # Some scores were taken from the vectors when they were saved, so other vectors would give a mixed table.
        if _digest(record, np.concatenate(arrays)) != expected:
            raise UserError(f"{folder} is damaged or was edited: its checksum is wrong")
        vectors = np.stack(arrays, axis=1)
        positions = [Position(**rest, vectors=own) for rest, own in zip(record["positions"], vectors, strict=True)]
        sample = Sample(space, record["typical_norm"], record["models"], positions)
        return cls(record["evaluation"], sample, record["curves"])


def require_handoff_place(folder: Path) -> None:
    require_vacant(folder, what="empty")
    require_writable(folder)


def require_writable(folder: Path) -> None:
    """Refuses now a folder that could not be made or written to once the slow work is done."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not a folder that can be written to")


def space_saved_with(file: Path) -> Space | None:
    """Known only for the files of a saved folder."""
    is_ours = all((file.parent / name).exists() for name in (RECORD, *vector_files(1)))
    return _space(file.parent) if is_ours and file.name.startswith(("predictions", "references", "previous")) else None


def _space(folder: Path) -> Space:
    try:
        return Space(**read_record(folder / RECORD, version=FORMAT, keys=("space",))["space"])
    except TypeError as error:
        raise UserError(f"{folder / RECORD} is damaged ({error})") from error


def vector_files(models: int) -> list[str]:
    """By system. Models are numbered, because their names need not be fit for a file."""
    later = [f"predictions-{number}.npy" for number in range(2, models + 1)]
    return ["predictions.npy", *later, "references.npy", "previous.npy"]


def _digest(record: dict[str, Any], vectors: np.ndarray) -> str:
    return hashlib.sha256(json.dumps(record).encode() + vectors.astype("<f4").tobytes()).hexdigest()
