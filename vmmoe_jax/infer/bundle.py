"""A bundle: a model as safetensors and JSON, made to be shared. Only a bank, if asked for, holds corpus text."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from data_prep.checksums import checksum
from data_prep.errors import UserError
from data_prep.files import PARTIAL, read_record, write_record
from data_prep.space import Space
from vmmoe_jax.config import stored_model_config
from vmmoe_jax.infer.bank import Bank, SampledBank
from vmmoe_jax.kernels.placement import Placement
from vmmoe_jax.model.blueprint import Blueprint, Weights
from vmmoe_jax.model.trained import Trained

RECORD, WEIGHTS, BANK_VECTORS, BANK_TEXTS = "bundle.json", "weights.safetensors", "bank.safetensors", "bank.json"
FORMAT = 2


@dataclass(frozen=True)
class Bundle:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        keys = ("model", "space", "domains", "run_id", "step", "longest_window", "parameters", "bank", "sha256")
        return cls(folder, read_record(folder / RECORD, version=FORMAT, keys=keys))

    @property
    def space(self) -> Space:
        return Space(**self.record["space"])

    def trained(self) -> Trained:
        record = self.record
        facts = record["run_id"], record["step"], record["longest_window"]
        return Trained(
            stored_model_config(record["model"]), self.space, tuple(record["domains"]), *facts, self._read_weights
        )

    def bank(self) -> Bank | None:
        if not self.record["bank"]:
            return None
        texts = read_record(self._verified(BANK_TEXTS), version=FORMAT)["texts"]
        return SampledBank(safetensors.numpy.load_file(self._verified(BANK_VECTORS))["vectors"], texts)

    def summary(self) -> dict[str, Any]:
        size = sum(self._verified(name).stat().st_size for name in self.record["sha256"])
        return {"bundle": str(self.folder), "bytes": size} | {k: v for k, v in self.record.items() if k != "sha256"}

    def _read_weights(self, blueprint: Blueprint) -> Weights:
        weights: Weights = {}
        with safetensors.safe_open(self._verified(WEIGHTS), "numpy") as file:
            stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
            if stored != {name: like.shape for name, like in blueprint.shapes.items()}:
                raise UserError(f"{self.folder / WEIGHTS} does not fit the model that {RECORD} describes")
            for name, like in blueprint.shapes.items():
                weights[name] = jax.make_array_from_callback(
                    like.shape, like.sharding, file.get_tensor(name).__getitem__
                )
        return weights

    def _verified(self, name: str) -> Path:
        if checksum(self.folder / name) != self.record["sha256"].get(name):
            raise UserError(f"{self.folder / name} is damaged: its checksum is wrong")
        return self.folder / name


def export(trained: Trained, out: Path, *, bank: SampledBank | None = None) -> Bundle:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists: choose a new or empty folder")
    blueprint = trained.blueprint(Placement.on_one_device("cpu"))
    weights = {name: np.asarray(weight) for name, weight in trained.read_weights(blueprint).items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    # Built beside its place and moved there whole, so a folder of that name is never half a bundle.
    with tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=".", dir=out.parent) as scratch:
        folder = Path(scratch, "bundle")
        folder.mkdir()
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights))
        if bank:
            (folder / BANK_VECTORS).write_bytes(safetensors.numpy.save({"vectors": bank.stored_vectors}))
            write_record(folder / BANK_TEXTS, {"texts": bank.stored_texts}, version=FORMAT)
        record = {
            "model": dataclasses.asdict(trained.config),
            "space": dataclasses.asdict(trained.space),
            "domains": trained.domains,
            "run_id": trained.run_id,
            "step": trained.step,
            "longest_window": trained.longest_window,
            "parameters": {"total": blueprint.parameters(), "active": blueprint.parameters(active=True)},
            "bank": len(bank.stored_texts) if bank else 0,
            "sha256": {file.name: checksum(file) for file in sorted(folder.iterdir())},
        }
        write_record(folder / RECORD, record, version=FORMAT)
        folder.replace(out)
    return Bundle.open(out)
