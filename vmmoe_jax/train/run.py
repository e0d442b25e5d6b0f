"""A run's folder: what it was started with, and the rules for carrying on in it."""

import dataclasses
import functools
import json
import logging
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.files import read_record, require_vacant, write_record
from data_prep.space import Space
from vmmoe_jax.config import FORMAT_1, Config
from vmmoe_jax.model.trained import Trained
from vmmoe_jax.settings import differences
from vmmoe_jax.train import checkpoints

log = logging.getLogger(__name__)

RECORD, METRICS, TENSORBOARD = "run.json", "metrics.jsonl", "tensorboard"
FORMAT = 2
STUDY_RECORD, STUDY_FORMAT = "study.json", 1

_INTERVALS = ("train.log_every", "train.validate_every", "train.checkpoint_every", "train.checkpoint_minutes")
_MAY_CHANGE = ("mesh.", "train.accumulate", "train.remat", *_INTERVALS)
_PARTS = ("reranker", "sample_head", "endings")  # of a model, which `--init` may add or leave out


@dataclass(frozen=True)
class Folder:
    """What training leaves behind, whatever the task."""

    folder: Path

    def has_begun(self) -> bool:
        """A run that failed before it logged or saved anything has nothing to protect."""
        return bool(checkpoints.best_checkpoint(self.folder) or self.history())

    def history(self) -> list[dict[str, Any]]:
        """The logged steps. A line that a kill cut short is left out."""
        path = self.folder / METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{path} has a broken line: {error}") from error

    def summary(self) -> dict[str, Any]:
        history, best = self.history(), checkpoints.saved_steps(self.folder / checkpoints.BEST)
        return {
            "run": str(self.folder),
            "step": max(checkpoints.saved_steps(self.folder / checkpoints.LATEST), default=0),
            "best_step": best[-1] if best else None,
            "last": history[-1] if history else None,
            "best": next((line for line in history if best and line["step"] == best[-1]), None),
        }

    def checkpoint(self) -> Path:
        """The best one, or the latest if none has been validated yet."""
        if found := checkpoints.best_checkpoint(self.folder):
            return found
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
        if not (self.folder / STUDY_RECORD).exists():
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
    predates: tuple[str, ...] = ()  # keys that came after the run began. They stay as the run has always behaved

    @classmethod
    def open(cls, folder: Path) -> "Run":
        keys = tuple(field.name for field in dataclasses.fields(cls) if field.name not in ("folder", "predates"))
        record = read_record(folder / RECORD, version=FORMAT, keys=keys)
        config = Config.from_flat(FORMAT_1 | record["config"])
        return cls(
            folder,
            record["id"],
            config,
            Space(**record["space"]),
            tuple(record["domains"]),
            Path(record["data"]),
            record["snapshot"],
            record["init"],
            tuple(key for key in config.flat() if key not in record["config"]),
        )

    @classmethod
    def new(cls, folder: Path, config: Config, dataset: Dataset, init: Trained | None) -> "Run":
        if init:
            init.space.require_same(dataset.space, ours="the model in --init", theirs="the data set")
            free = _PARTS if init.config.sample_head and config.model.sample_head else (*_PARTS, "sample_width")
            shape = {f"model.{k}": value for k, value in dataclasses.asdict(init.config).items() if k not in free}
            if changed := differences(shape, config.flat()):
                raise UserError(f"the model in --init has another shape: {changed}")
        domains = tuple(dict.fromkeys([*(init.domains if init else ()), *dataset.domains]))
        run_id, data = uuid.uuid4().hex, dataset.path.resolve()
        return cls(
            folder, run_id, config, dataset.space, domains, data, dataset.snapshot, init.run_id if init else None
        )

    def resumed(self, config: Config, data: Path, init: Trained | None) -> "Run":
        """This run under today's command."""
        before = self.config.flat()
        after = config.flat() | {key: before[key] for key in self.predates}
        if kept := differences(after, config.flat()):
            log.info("this run began before some settings existed, and goes on without them (%s)", kept)
        self.require_resumable(before, after)
        has_weights = bool(checkpoints.saved_steps(self.folder / checkpoints.LATEST))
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
        settings = {key: value for key, value in self.config.flat().items() if key not in self.predates}
        record = dataclasses.asdict(self) | {"config": settings, "data": str(self.data)}
        del record["folder"], record["predates"]
        write_record(self.folder / RECORD, record, version=FORMAT)

    def summary(self) -> dict[str, Any]:
        facts = {"space": dataclasses.asdict(self.space), "domains": self.domains, "config": self.config.flat()}
        return super().summary() | facts

    def trained(self) -> Trained:
        checkpoint = self.checkpoint()
        window = checkpoints.read_facts(checkpoint)["longest_window"]
        read = functools.partial(checkpoints.read_weights, checkpoint)
        return Trained(self.config.model, self.space, self.domains, self.id, int(checkpoint.name), window, read)
