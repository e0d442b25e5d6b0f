"""A run's checkpoints: the latest two in full, and the weights that validated best. Saving is asynchronous."""

import errno
import functools
import json
import logging
import operator
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from data_prep import retries
from data_prep.checksums import digest
from data_prep.errors import Transient, UserError
from data_prep.files import entries, exists, write_atomically
from data_prep.retries import error_code, first_line, is_transient, retried
from vmmoe_jax import migrations
from vmmoe_jax.model.definition import Weights
from vmmoe_jax.training import cluster
from vmmoe_jax.training.integrity import all_finite, checksums
from vmmoe_jax.training.run import BEST, LATEST, SCORE, Damaged, read_facts, read_json, saved_steps, unsteady

if TYPE_CHECKING:
    from vmmoe_jax.training.step import TrainState

log = logging.getLogger(__name__)

_KEEP: dict[str, dict[str, Any]] = {
    LATEST: {"max_to_keep": 2},
    BEST: {"max_to_keep": 1, "best_fn": operator.itemgetter("score"), "best_mode": "max"},
}
# Orbax asks `os.path.exists`, which takes any failure for absence. So these say nothing of the store's health.
_INCONCLUSIVE = (None, errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


def _look_over(folder: Path) -> None:
    """Raises if the store does not answer for every file."""
    for entry in entries(folder):
        if exists(entry, stat.S_ISDIR):
            _look_over(entry)


@retried
def _restored(folder: Path, target: Any) -> Any:
    """None if the files, and not the store or this machine, seem to be at fault."""
    try:
        arguments = ocp.args.StandardRestore(target)
        return ocp.StandardCheckpointHandler().restore(epath.Path(folder.resolve()), args=arguments)
    except Exception as error:  # Orbax and TensorStore have no one type for a damaged file
        if error_code(error) not in _INCONCLUSIVE:
            raise UserError(f"the checkpoint {folder.parent} cannot be read ({first_line(error)})") from error
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in f"{error} {first_line(error)}":
            raise UserError(f"the checkpoint {folder.parent} does not fit in this device's memory") from error
        log.debug("reading %s failed", folder, exc_info=True)
    _look_over(folder)
    return None


def _is_shared(target: Any) -> bool:
    return not all(like.sharding.is_fully_addressable for like in jax.tree.leaves(target))


def _read(folder: Path, facts: Mapping[str, Any], target: Any) -> Any:
    """One item of a checkpoint, verified, in the shapes and shardings of `target`.

    Where processes read together, all go on, all read again or all raise the same error.
    """
    shared = _is_shared(target)
    anywhere = cluster.anywhere if shared else bool
    restored, faults = functools.partial(_restored, folder, target), []
    for wait in (0, retries.FIRST_WAIT):
        time.sleep(wait)
        tree, found = cluster.together(restored) if shared else restored(), None
        if anywhere(tree is None):
            unread = f"a file in {folder.name}/ is missing or cannot be read"
            cause = unread if tree is None else "another process cannot read it"
        elif "checksums" in facts:
            found = checksums(tree)
            cause = "" if found == facts["checksums"][folder.name] else f"a checksum in {folder.name}/ is wrong"
        else:  # it is from before there were any
            cause = "" if all_finite(tree) else "it holds NaN or infinity"
        if not cause:
            return tree
        faults.append((cause, found))
        del tree  # the devices may not hold two
    raise unsteady(folder) if anywhere(faults[0] != faults[1]) else Damaged(folder.parent, cause)


def read_weights(checkpoint: Path, shapes: Mapping[str, Any], facts: Mapping[str, Any] | None = None) -> Weights:
    facts = facts or read_facts(checkpoint)
    read = functools.partial(_read, checkpoint / "weights", facts)
    return migrations.read_weights(read, shapes, migrations.checkpoint_format(facts))


def _alike[Item](read: Callable[..., Item], path: Path, *arguments: Any) -> Item:
    """What every process reads at `path`. It is `Damaged` only if it is so to all."""

    def outcome() -> Item | Damaged:
        try:
            return read(path, *arguments)
        except Damaged as error:
            return error

    found = cluster.together(outcome)
    if not cluster.same_everywhere(None if isinstance(found, Damaged) else found):
        raise unsteady(path)
    if isinstance(found, Damaged):
        raise found
    return found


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
            read_weights(folder, shapes.weights, _alike(read_facts, folder))
            if _alike(exists, folder / SCORE):
                _alike(read_json, folder, SCORE)
            return folder

        def whole(folder: Path) -> "TrainState":
            facts = _alike(read_facts, folder)
            read = functools.partial(_read, folder / "rest", facts)
            rest = migrations.read_rest(read, shapes._replace(weights={}), migrations.checkpoint_format(facts))
            return rest._replace(weights=read_weights(folder, shapes.weights, facts))

        found, damaged_best = self._newest(BEST, best)
        state, damaged = self._newest(LATEST, whole)
        if damaged and state is None:
            raise UserError(f"every checkpoint in {self.run / LATEST} is damaged")
        for folder in [*damaged, *damaged_best] if cluster.is_leader() else ():
            aside = folder.rename(self.run / f"damaged-{folder.name}-{folder.stat().st_mtime_ns}")
            log.warning("the checkpoint %s is damaged, and is now %s", folder, aside)
        if found and not _alike(exists, found / SCORE):
            metrics = json.dumps({"score": score(read_weights(found, shapes.weights))})
            if cluster.is_leader():
                retried((found / SCORE).parent.mkdir)(exist_ok=True)
                write_atomically(found / SCORE, metrics.encode())
        return state

    def _newest[Item](self, name: str, read: Callable[[Path], Item]) -> tuple[Item | None, list[Path]]:
        """What the newest checkpoint that is not damaged holds, and the newer ones."""
        damaged: list[Path] = []
        for step in reversed(_alike(saved_steps, self.run / name)):
            folder = self.run / name / str(step)
            with suppress(Damaged):
                return read(folder), damaged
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
        """A save fails in the background, and is heard of at the next one or at the end.

        It is not retried: its state is gone by then, and the other processes may be past Orbax's barriers.
        """
        try:
            yield
        except (OSError, ValueError, jax.errors.JaxRuntimeError) as error:  # TensorStore's full disk is a ValueError
            if isinstance(error, RuntimeError) and not is_transient(error):
                raise
            # After a failed write Orbax waits at a barrier, whose time-out then hides the failure.
            hidden = error_code(error) == errno.ETIMEDOUT and error_code(error.__context__)
            cause = error.__context__ if hidden else error
            kind = Transient if is_transient(cause) or error_code(cause) in _INCONCLUSIVE else UserError
            raise kind(
                f"a checkpoint could not be saved in {self.run} ({first_line(cause)}). "
                "Earlier ones are intact: the same command resumes from them"
            ) from cause
