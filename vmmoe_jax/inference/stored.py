"""Telling a run from a bundle from a data set, for commands that take any of them."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.space import Space
from vmmoe_jax.decoders.nearest import Bank, DatasetBank
from vmmoe_jax.inference import bundle
from vmmoe_jax.model.definition import StoredModel, Weights
from vmmoe_jax.training import run

MEAN, TYPICAL_NORM = "normaliser.mean", "normaliser.typical_norm"  # among a model's weights


def holds_model(path: Path) -> bool:
    return (path / bundle.RECORD).exists() or (path / run.RECORD).exists()


def stored_model(path: Path) -> bundle.Bundle | run.Run:
    if not holds_model(path):
        raise UserError(f"{path} is not a run or a bundle" if path.exists() else f"{path} does not exist")
    return bundle.Bundle.open(path) if (path / bundle.RECORD).exists() else run.Run.open(path)


def stored_space(path: Path) -> Space:
    return stored_model(path).space if holds_model(path) else Dataset(path).space


def stored_bank(path: Path | None, *, training_only: bool) -> Bank:
    if path:
        stored = stored_model(path) if holds_model(path) else None
        if not isinstance(stored, bundle.Bundle):
            return DatasetBank(stored.dataset() if stored else Dataset(path), training_only=training_only)
        if bank := stored.bank():  # of training concepts alone
            return bank
    raise UserError("the nearest decoder has no text to retrieve: name a data set with --data, or another --decoder")


def host_weights(model: StoredModel) -> Weights:
    """In the host's memory, which may hold a model that no accelerator does."""
    return model.weights(lambda model_def: model_def.shapes_on("cpu"))


def named(paths: Sequence[Path]) -> dict[str, Path]:
    """Each folder under the shortest end of its path that no other shares. Names get published, and paths must not."""
    parts = {Path(os.path.normpath(path.absolute())).parts: path for path in paths}

    def ending(own: tuple[str, ...]) -> tuple[str, ...]:
        endings = (own[-size:] for size in range(1, len(own) + 1))
        return next(end for end in endings if sum(other[-len(end) :] == end for other in parts) == 1)

    return {str(Path(*ending(own))): path for own, path in parts.items()}


def stored_centre(path: Path) -> tuple[np.ndarray, float]:
    """The training vectors' mean, and their mean length."""
    if not holds_model(path):
        statistics = Dataset(path).statistics
        return statistics.mean, statistics.typical_norm
    if isinstance(model := stored_model(path), run.Run):
        weights = host_weights(model.model())
        return np.asarray(weights[MEAN]), float(weights[TYPICAL_NORM])
    with safetensors.safe_open(model.verified(bundle.WEIGHTS), "numpy") as file:
        return file.get_tensor(MEAN), file.get_tensor(TYPICAL_NORM).item()
