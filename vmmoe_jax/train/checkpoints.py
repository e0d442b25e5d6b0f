"""A run's checkpoints: the latest two in full, and the weights that validated best. Saving is asynchronous."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import orbax.checkpoint as ocp
from etils import epath

from data_prep.errors import UserError
from vmmoe_jax.model.blueprint import Structure, Weights
from vmmoe_jax.train import cluster
from vmmoe_jax.train.step import State

log = logging.getLogger(__name__)

LATEST, BEST = "checkpoints", "best"
Item = TypeVar("Item")


class Damaged(UserError):
    """A checkpoint that cannot be read."""


def saved_steps(folder: Path) -> list[int]:
    """Orbax renames a checkpoint to its bare step number only once it is whole."""
    return sorted(int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal())


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [source locations")[0][:400]


def _read(folder: Path, target: Any = None) -> Any:
    """One item of a checkpoint: JSON, or arrays in the shapes and shardings of `target`."""
    handler = ocp.JsonCheckpointHandler() if target is None else ocp.StandardCheckpointHandler()
    try:
        return handler.restore(
            epath.Path(folder.resolve()), args=None if target is None else ocp.args.StandardRestore(target)
        )
    except Exception as error:  # Orbax and TensorStore have no one type for a damaged file
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise UserError(f"the checkpoint {folder.parent} does not fit in this device's memory") from error
        raise Damaged(f"the checkpoint {folder.parent} is damaged ({_cause(error)}): `train` sets it aside") from error


def read_facts(checkpoint: Path) -> dict[str, Any]:
    """`longest_window` and, for a best checkpoint, its `score`."""
    return _read(checkpoint / "facts")


def read_weights(checkpoint: Path, blueprint: Structure) -> Weights:
    return _read(checkpoint / "weights", blueprint.shapes)


def best_checkpoint(run: Path) -> Path | None:
    """The best one, or the latest if none has been validated yet."""
    for folder in (run / BEST, run / LATEST):
        if steps := saved_steps(folder):
            return folder / str(steps[-1])
    return None


class Checkpoints:
    """Use it in a `with`: leaving waits for the last save, and raises if that failed."""

    def __init__(self, run: Path) -> None:
        self.run = run.resolve()
        self._managers: dict[str, Any] = {}
        self.best_step, self.best_score = 0, -math.inf

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        with self._failure_explained():
            for manager in self._managers.values():
                manager.close()
                manager.check_for_errors()

    def restore(self, shapes: State) -> State | None:
        """The newest state that can be read, if the run has any. Also takes up its best score."""

        def best(folder: Path) -> tuple[int, float]:
            _read(folder / "weights", shapes.weights)
            return int(folder.name), read_facts(folder)["score"]

        def whole(folder: Path) -> State:
            read_facts(folder)
            rest = _read(folder / "rest", shapes._replace(weights={}))
            return rest._replace(weights=_read(folder / "weights", shapes.weights))

        found, damaged_best = self._newest(BEST, best)
        state, damaged = self._newest(LATEST, whole)
        if damaged and state is None:
            raise UserError(f"every checkpoint in {self.run / LATEST} is damaged, or cannot be read")
        for folder in [*damaged, *damaged_best] if cluster.is_leader() else ():
            aside = folder.rename(self.run / f"damaged-{folder.name}-{folder.stat().st_mtime_ns}")
            log.warning("the checkpoint %s is damaged, and is now %s", folder, aside)
        self.best_step, self.best_score = found or (self.best_step, self.best_score)
        return state

    def _newest(self, name: str, read: Callable[[Path], Item]) -> tuple[Item | None, list[Path]]:
        """What the newest checkpoint that every process can read holds, and the newer ones."""
        damaged: list[Path] = []
        for step in reversed(saved_steps(self.run / name)):
            folder, item = self.run / name / str(step), None
            with suppress(Damaged):
                item = read(folder)
            if not cluster.anywhere(item is None):
                return item, damaged
            damaged.append(folder)
        return None, damaged

    def save(self, step: int, state: State) -> None:
        self._save(LATEST, step, state, {}, keep=2, rest=ocp.args.StandardSave(state._replace(weights={})))

    def offer_best(self, step: int, state: State, score: float) -> None:
        # A resumed run may pass over steps that its best has already outlived.
        if score > self.best_score and step > self.best_step:
            self.best_step, self.best_score = step, score
            self._save(BEST, step, state, {"score": score}, keep=1)

    def _save(self, name: str, step: int, state: State, facts: dict[str, float], *, keep: int, **items: Any) -> None:
        items["weights"] = ocp.args.StandardSave(state.weights)
        items["facts"] = ocp.args.JsonSave(facts | {"longest_window": int(state.longest_window)})
        with self._failure_explained():
            if name not in self._managers:
                options = ocp.CheckpointManagerOptions(
                    max_to_keep=keep,
                    cleanup_tmp_directories=True,
                    multiprocessing_options=ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=name),
                )
                self._managers[name] = ocp.CheckpointManager(self.run / name, options=options)
            self._managers[name].save(step, args=ocp.args.Composite(**items), force=True)

    @contextmanager
    def _failure_explained(self) -> Iterator[None]:
        """A save fails in the background, and is heard of at the next one or at the end."""
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise UserError(
                f"a checkpoint could not be saved in {self.run} ({_cause(error)}). "
                "Earlier ones are intact: the same command resumes from them"
            ) from error
