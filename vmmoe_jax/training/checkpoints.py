"""A run's checkpoints: the latest two in full, and the weights that validated best. Saving is asynchronous."""

import functools
import json
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from data_prep.checksums import digest
from data_prep.errors import UserError
from data_prep.files import write_atomically
from vmmoe_jax import migrations
from vmmoe_jax.model.definition import Weights
from vmmoe_jax.training import cluster
from vmmoe_jax.training.integrity import all_finite, checksums
from vmmoe_jax.training.run import BEST, LATEST, SCORE, Damaged, read_facts, read_json, saved_steps

if TYPE_CHECKING:
    from vmmoe_jax.training.step import TrainState

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_KEEP: dict[str, dict[str, Any]] = {
    LATEST: {"max_to_keep": 2},
    BEST: {"max_to_keep": 1, "best_fn": operator.itemgetter("score"), "best_mode": "max"},
}


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [source locations")[0][:400]


def _read(folder: Path, target: Any) -> Any:
    """One item of a checkpoint, verified, in the shapes and shardings of `target`."""

    def require(sound: bool, cause: str) -> None:
        """Where processes read together, all go on or none does."""
        together = not all(like.sharding.is_fully_addressable for like in jax.tree.leaves(target))
        if cluster.anywhere(not sound) if together else not sound:
            raise Damaged(folder.parent, "another process cannot read it" if sound else cause)

    expected, tree, cause = read_facts(folder.parent).get("checksums"), None, ""
    try:
        arguments = ocp.args.StandardRestore(target)
        tree = ocp.StandardCheckpointHandler().restore(epath.Path(folder.resolve()), args=arguments)
    except Exception as error:  # Orbax and TensorStore have no one type for a damaged file
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise UserError(f"the checkpoint {folder.parent} does not fit in this device's memory") from error
        log.debug("reading %s failed", folder, exc_info=True)
        cause = f"a file in {folder.name}/ is missing or cannot be read"
    require(not cause, cause)
    if expected is None:  # it is from before there were any
        require(all_finite(tree), "it holds NaN or infinity")
    else:
        require(checksums(tree) == expected[folder.name], f"a checksum in {folder.name}/ is wrong")
    return tree


def _format(checkpoint: Path) -> int:
    return migrations.checkpoint_format(read_facts(checkpoint))


def read_weights(checkpoint: Path, shapes: Mapping[str, Any]) -> Weights:
    return migrations.read_weights(functools.partial(_read, checkpoint / "weights"), shapes, _format(checkpoint))


class Checkpoints:
    """Use it in a `with`: leaving waits for the last save, and raises if that failed."""

    def __init__(self, run: Path) -> None:
        self.run = run.resolve()
        self._managers: dict[str, Any] = {}

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        with self._failure_explained():
            for manager in self._managers.values():
                manager.close()
                manager.check_for_errors()

    def restore(self, shapes: "TrainState", score: Callable[[Weights], float]) -> "TrainState | None":
        """The newest state that can be read, if the run has any. A best checkpoint that has no score is given one."""

        def best(folder: Path) -> Path:
            read_weights(folder, shapes.weights)
            if (folder / SCORE).exists():
                read_json(folder, SCORE)
            return folder

        def whole(folder: Path) -> "TrainState":
            read = functools.partial(_read, folder / "rest")
            rest = migrations.read_rest(read, shapes._replace(weights={}), _format(folder))
            return rest._replace(weights=read_weights(folder, shapes.weights))

        found, damaged_best = self._newest(BEST, best)
        state, damaged = self._newest(LATEST, whole)
        if damaged and state is None:
            raise UserError(f"every checkpoint in {self.run / LATEST} is damaged, or cannot be read")
        for folder in [*damaged, *damaged_best] if cluster.is_leader() else ():
            aside = folder.rename(self.run / f"damaged-{folder.name}-{folder.stat().st_mtime_ns}")
            log.warning("the checkpoint %s is damaged, and is now %s", folder, aside)
        if found and cluster.anywhere(not (found / SCORE).exists()):
            metrics = json.dumps({"score": score(read_weights(found, shapes.weights))})
            if cluster.is_leader():
                (found / SCORE).parent.mkdir(exist_ok=True)
                write_atomically(found / SCORE, metrics.encode())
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

    def save(self, step: int, state: "TrainState") -> None:
        self._save(LATEST, step, state, None, rest=state._replace(weights={}))

    def save_scored(self, step: int, state: "TrainState", score: float) -> None:
        """Orbax keeps whichever has scored highest."""
        self._save(BEST, step, state, {"score": score})

    def _save(self, name: str, step: int, state: "TrainState", metrics: dict[str, float] | None, **trees: Any) -> None:
        trees["weights"] = state.weights
        facts = {
            "format": migrations.FORMAT,
            "longest_window": int(state.longest_window),
            "checksums": {item: checksums(tree) for item, tree in trees.items()},
        }
        items = {item: ocp.args.StandardSave(tree) for item, tree in trees.items()}
        items["facts"] = ocp.args.JsonSave(facts | {"digest": digest(facts)})
        with self._failure_explained():
            if name not in self._managers:
                options = ocp.CheckpointManagerOptions(
                    **_KEEP[name],
                    cleanup_tmp_directories=True,
                    multiprocessing_options=ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=name),
                )
                self._managers[name] = ocp.CheckpointManager(self.run / name, options=options)
            if step not in self._managers[name].all_steps():  # a resumed run may pass its best step again
                self._managers[name].save(step, args=ocp.args.Composite(**items), metrics=metrics, force=True)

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
