"""A run's folder: what it was started with, and the rules for carrying on in it."""

import dataclasses
import json
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep import retries
from data_prep.checksums import digest
from data_prep.dataset import Dataset
from data_prep.errors import Transient, UserError
from data_prep.files import entries, exists, read_bytes, read_record, require_vacant, write_record
from data_prep.lineage import Lineage
from data_prep.space import Space
from vmmoe_jax import migrations
from vmmoe_jax.config import Config
from vmmoe_jax.model.definition import Shapes, StoredModel, Weights
from vmmoe_jax.settings import differences

log = logging.getLogger(__name__)

RECORD, METRICS, TENSORBOARD, TRAINED_ON = "run.json", "metrics.jsonl", "tensorboard", "trained_on"
LATEST, BEST = "checkpoints", "best"
FACTS, SCORE = "facts/metadata", "metrics/metrics"  # a checkpoint's JSON, where Orbax puts it
STUDY_RECORD, STUDY_FORMAT = "study.json", 2

_INTERVALS = ("train.log_every", "train.validate_every", "train.checkpoint_every", "train.checkpoint_minutes")
_MAY_CHANGE = ("mesh.", "train.accumulate", "train.remat", "train.precision", *_INTERVALS)
_OPTIONAL = ("model.reranker", "model.endings", "model.extra_heads")  # which `--init` may add or leave out


class Damaged(UserError):
    """A checkpoint that is read wrong in the same way twice, from a store that answers."""

    def __init__(self, checkpoint: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {checkpoint} is damaged ({cause}): `train` sets it aside")


def saved_steps(folder: Path) -> list[int]:
    """Orbax renames a checkpoint to its bare step number only once it is whole."""
    return sorted(int(entry.name) for entry in entries(folder) if entry.name.isdecimal())


def read_json(checkpoint: Path, name: str) -> dict[str, Any]:
    """Facts or a score. Only bytes that are wrong in the same way on a second read count as damage."""
    path, wrong = checkpoint / name, []
    for wait in (0, retries.FIRST_WAIT):
        time.sleep(wait)
        content, cause = read_bytes(path) if exists(path) else b"", f"{name} is missing or cannot be read"
        with suppress(ValueError):
            record = json.loads(content)
            if not migrations.has_checksums(record) or record.pop("digest", None) == digest(record):
                return record
            cause = f"the checksum of {name} is wrong"
        wrong.append(content)
    raise Damaged(checkpoint, cause) if wrong[0] == wrong[1] else unsteady(path)


def read_facts(checkpoint: Path) -> dict[str, Any]:
    return read_json(checkpoint, FACTS)


def unsteady(path: Path) -> Transient:
    return Transient(f"two reads of {path} disagree, so the storage is at fault: run the same command again")


@dataclass(frozen=True)
class Folder:
    """What training leaves behind, whatever the task."""

    folder: Path

    def has_begun(self) -> bool:
        """A run that failed before it logged or saved anything has nothing to protect."""
        return bool(saved_steps(self.folder / LATEST) or saved_steps(self.folder / BEST) or self.history())

    def history(self) -> list[dict[str, Any]]:
        """The logged steps. A line that a kill cut short is left out."""
        path = self.folder / METRICS
        lines = read_bytes(path).split(b"\n")[:-1] if exists(path) else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{path} has a broken line: {error}") from error

    def summary(self) -> dict[str, Any]:
        history, best = self.history(), self.best_step()
        return {
            "run": str(self.folder),
            "step": max(saved_steps(self.folder / LATEST), default=0),
            "best_step": best,
            "last": history[-1] if history else None,
            "best": next((line for line in history if line["step"] == best), None),
        }

    def best_step(self) -> int | None:
        """There are two best checkpoints from the end of a save until Orbax has deleted the worse."""
        best, steps = self.folder / BEST, saved_steps(self.folder / BEST)
        if len(steps) > 1 and (scored := [step for step in steps if exists(best / str(step) / SCORE)]):
            return max(scored, key=lambda step: (read_json(best / str(step), SCORE)["score"], step))
        return max(steps, default=None)

    def checkpoint(self) -> Path:
        """The best one, or the latest if none has been validated yet."""
        if best := self.best_step():
            return self.folder / BEST / str(best)
        if steps := saved_steps(self.folder / LATEST):
            return self.folder / LATEST / str(steps[-1])
        raise UserError(f"the run in {self.folder} has no checkpoint yet")

    def require_resumable(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """Today's command may differ in its intervals and its use of the hardware, and may be longer."""
        free = (*_MAY_CHANGE, "train.steps") if after["train.steps"] > before["train.steps"] else _MAY_CHANGE
        if changed := differences({key: value for key, value in before.items() if not key.startswith(free)}, after):
            raise UserError(f"{self.folder} holds a run with other settings ({changed}): restore them, or change --out")


@dataclass(frozen=True)
class Study(Folder):
    """A run of any task but next-concept training."""

    settings: dict[str, Any]  # under dotted keys, `train.steps` among them: all that decides the result, data included

    @classmethod
    def open(cls, folder: Path) -> "Study":
        return cls(folder, read_record(folder / STUDY_RECORD, version=STUDY_FORMAT, keys=("settings",))["settings"])

    def require_place(self) -> None:
        """The folder is free, or holds this same study."""
        if not exists(self.folder / STUDY_RECORD):
            require_vacant(self.folder, what="a run of this study")
        elif self.has_begun():
            before = Study.open(self.folder).settings
            self.require_resumable(before, dict.fromkeys(before) | json.loads(json.dumps(self.settings)))

    def save(self) -> None:
        write_record(self.folder / STUDY_RECORD, {"settings": self.settings}, version=STUDY_FORMAT)


@dataclass(frozen=True)
class Run(Folder):
    id: str
    config: Config
    space: Space
    domains: tuple[str, ...]  # the tags that the model knows: those of `--init`, then the data set's new ones
    data: Path
    snapshot: dict[str, Any]
    init: str | None  # the id of the run whose weights this one started from
    trained_on: tuple[str | None, ...]  # the editions of its ancestors' data sets and of its own: see `Lineage`
    predates: tuple[str, ...] = ()  # keys that came after the run began. They stay as the run has always behaved

    @classmethod
    def open(cls, folder: Path) -> "Run":
        keys = ("id", "config", "space", "domains", "data", "snapshot", "init")
        record = migrations.run_record(read_record(folder / RECORD, version=migrations.FORMAT, keys=keys))
        return cls(
            folder,
            record["id"],
            Config.stored(record["config"]),
            Space(**record["space"]),
            tuple(record["domains"]),
            Path(record["data"]),
            record["snapshot"],
            record["init"],
            tuple(record["trained_on"]),
            tuple(record.get("predates", ())),
        )

    @classmethod
    def new(cls, folder: Path, config: Config, dataset: Dataset, init: StoredModel | None) -> "Run":
        if init:
            init.space.require_same(dataset.space, ours="the model in --init", theirs="the data set")
            both_sample, ours = init.config.model.sample_head and config.model.sample_head, config.model_keys()
            fixed = ours.keys() - {*_OPTIONAL, *([] if both_sample else ["model.sample_head"])}
            if changed := differences({k: v for k, v in init.config.model_keys().items() if k in fixed}, ours):
                raise UserError(f"the model in --init has another shape: {changed}")
        domains = tuple(dict.fromkeys([*(init.domains if init else ()), *dataset.domains]))
        trained_on = tuple(dict.fromkeys([*(init.lineage.editions if init else ()), dataset.snapshot["edition"]]))
        origin = dataset.path.resolve(), dataset.snapshot, init.run_id if init else None, trained_on
        return cls(folder, uuid.uuid4().hex, config, dataset.space, domains, *origin)

    def resumed(self, config: Config, data: Path, init: StoredModel | None) -> "Run":
        """This run under today's command."""
        before = self.config.flat()
        after = config.flat() | {key: before[key] for key in self.predates}
        if kept := differences(after, config.flat()):
            log.info("this run began before some settings existed, and goes on without them (%s)", kept)
        self.require_resumable(before, after)
        has_weights = bool(saved_steps(self.folder / LATEST))
        if (init or not has_weights) and (init.run_id if init else None) != self.init:
            raise UserError(f"{self.folder} holds a run that began with another --init: repeat it, or change --out")
        return dataclasses.replace(self, config=Config.from_flat(after), data=data.resolve())

    def dataset(self, path: Path | None = None) -> Dataset:
        """The data set as it was when the run began, wherever it is now."""
        return self.as_begun(Dataset(path or self.data))

    def as_begun(self, dataset: Dataset) -> Dataset:
        self.space.require_same(dataset.space, ours=f"the run in {self.folder}", theirs=f"the data set {dataset.path}")
        return dataset if dataset.snapshot == self.snapshot else Dataset(dataset.path, snapshot=self.snapshot)

    def save(self) -> None:
        record = dataclasses.asdict(self) | {"config": self.config.flat(), "data": str(self.data)}
        del record["folder"]
        write_record(self.folder / RECORD, record, version=migrations.FORMAT)

    @property
    def lineage(self) -> Lineage:
        return Lineage(self.trained_on, self.folder / TRAINED_ON, self.data)

    def remember_training_text(self, dataset: Dataset, init: StoredModel | None) -> None:
        """Its own and its ancestors', which may outlast their data sets and their runs."""
        for lineage in [*([init.lineage] if init else []), self.lineage]:
            lineage.keep(self.folder / TRAINED_ON, dataset)

    def summary(self) -> dict[str, Any]:
        facts = {"space": dataclasses.asdict(self.space), "domains": self.domains, "config": self.config.flat()}
        return super().summary() | facts

    def model(self) -> StoredModel:
        checkpoint = self.checkpoint()

        def read(shapes: Shapes) -> Weights:
            from vmmoe_jax.training.checkpoints import read_weights  # Orbax is slow to import, and bundles need none

            return read_weights(checkpoint, shapes)

        facts = self.space, self.domains, self.id, int(checkpoint.name), read_facts(checkpoint)["longest_window"]
        return StoredModel(
            Config.of_model(self.config.flat()), *facts, read, self.lineage, self.config.train.scan_layers
        )
