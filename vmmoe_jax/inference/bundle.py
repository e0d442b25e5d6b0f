"""A bundle: a model as safetensors and JSON, made to be shared. Only a bank, if asked for, holds corpus text."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from data_prep.checksums import checksum, digest
from data_prep.errors import UserError
from data_prep.files import PARTIAL, read_record, read_versioned, sole_writer, write_record
from data_prep.lineage import Lineage
from data_prep.space import Space
from vmmoe_jax import migrations
from vmmoe_jax.config import Config
from vmmoe_jax.decoders.nearest import Bank, SampledBank
from vmmoe_jax.migrations import FORMAT
from vmmoe_jax.model.definition import Shapes, StoredModel, Weights

RECORD, WEIGHTS, BANK_VECTORS, BANK_TEXTS = "bundle.json", "weights.safetensors", "bank.safetensors", "bank.json"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    record: dict[str, Any]
    version: int

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        keys = ("model", "space", "domains", "run_id", "step", "longest_window", "parameters", "bank", "sha256")
        record, version = read_versioned(folder / RECORD, version=FORMAT, keys=keys)
        return cls(folder, migrations.bundle_record(record, version), version)

    @property
    def space(self) -> Space:
        return Space(**self.record["space"])

    def model(self) -> StoredModel:
        record = self.record
        config = Config.of_model({f"model.{key}": value for key, value in record["model"].items()})
        facts = tuple(record["domains"]), record["run_id"], record["step"], record["longest_window"]
        return StoredModel(config, self.space, *facts, self._read_weights, Lineage(tuple(record["trained_on"])))

    def bank(self) -> Bank | None:
        if not self.record["bank"]:
            return None
        texts = read_record(self.verified(BANK_TEXTS), version=FORMAT)["texts"]
        return SampledBank(safetensors.numpy.load_file(self.verified(BANK_VECTORS))["vectors"], texts)

    def summary(self) -> dict[str, Any]:
        size = sum(self.verified(name).stat().st_size for name in self.record["sha256"])
        return {"bundle": str(self.folder), "bytes": size} | {k: v for k, v in self.record.items() if k != "sha256"}

    def _read_weights(self, shapes: Shapes) -> Weights:
        def read(wanted: Shapes) -> Weights:
            with safetensors.safe_open(self.verified(WEIGHTS), "numpy") as file:
                stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
                if stored != {name: like.shape for name, like in wanted.items()}:
                    raise UserError(f"{self.folder / WEIGHTS} does not fit the model that {RECORD} describes")
                weights: Weights = {}
                for name, like in wanted.items():
                    if not np.isfinite(values := file.get_tensor(name)).all():
                        raise UserError(f"{self.folder / WEIGHTS} was damaged before export: {name} is not finite")
                    weights[name] = jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)
                return weights

        return migrations.read_weights(read, shapes, self.version)

    def verified(self, name: str) -> Path:
        if checksum(self.folder / name) != self.record["sha256"].get(name):
            raise UserError(f"{self.folder / name} is damaged: its checksum is wrong")
        return self.folder / name


def write_bundle(model: StoredModel, weights: Weights, out: Path, *, bank: SampledBank | None = None) -> Bundle:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists: choose a new or empty folder")
    keys = {key.removeprefix("model."): v for key, v in model.config.flat().items() if key.startswith("model.")}
    out.parent.mkdir(parents=True, exist_ok=True)
    # Built beside its place and moved there whole, so a folder of that name is never half a bundle.
    with _scratch(out) as folder:
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(jax.device_get(weights)))
        if bank:
            (folder / BANK_VECTORS).write_bytes(safetensors.numpy.save({"vectors": bank.stored_vectors}))
            write_record(folder / BANK_TEXTS, {"texts": bank.stored_texts}, version=FORMAT)
        record = {
            "model": keys,
            "space": dataclasses.asdict(model.space),
            "domains": model.domains,
            "run_id": model.run_id,
            "trained_on": model.lineage.editions,
            "step": model.step,
            "longest_window": model.longest_window,
            "parameters": {"total": model.model_def.parameters(), "active": model.model_def.active_parameters()},
            "bank": len(bank.stored_texts) if bank else 0,
            "sha256": {file.name: checksum(file) for file in sorted(folder.iterdir())},
        }
        write_record(folder / RECORD, record, version=FORMAT)
        folder.replace(out)
    return Bundle.open(out)


@contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """An empty folder beside `out`. Those that killed exports left there, whose locks are free, are removed."""
    for leftover in out.parent.glob(f".export-{'[0-9a-f]' * 32}{PARTIAL}"):
        with suppress(UserError, OSError), sole_writer(leftover):
            shutil.rmtree(leftover)
    with sole_writer(scratch := out.parent / f".export-{digest(out.name)}{PARTIAL}"):
        try:
            (scratch / "bundle").mkdir()
            yield scratch / "bundle"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
