"""Starting or resuming a run, and stepping it to its end."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.files import require_vacant, sole_writer
from vmmoe_jax.config import Config
from vmmoe_jax.model.blueprint import Weights
from vmmoe_jax.model.trained import Trained
from vmmoe_jax.train import cluster
from vmmoe_jax.train.checkpoints import Checkpoints, read_weights
from vmmoe_jax.train.mesh import place
from vmmoe_jax.train.meter import Meter, diverged
from vmmoe_jax.train.next_concept import NextConceptTask
from vmmoe_jax.train.run import RECORD, TENSORBOARD, Run, Study
from vmmoe_jax.train.step import Batch, Programs, State
from vmmoe_jax.train.task import Feed, Task
from vmmoe_jax.train.writers import Log

log = logging.getLogger(__name__)

_WARM_STEPS, _PROFILED_STEPS = 3, 5


def train(
    config: Config, data: Path, out: Path, *, init: Trained | None = None, profile: bool = False
) -> dict[str, Any]:
    """Trains to `train.steps`, from the start or from wherever the run in `out` stopped."""
    placement = place(config)
    dataset = Dataset(data)
    if not (out / RECORD).exists():
        require_vacant(out, what="a run")
        Run.new(out, config, dataset, init)  # refuse a wrong --init before making the folder
    with cluster.stop_requests() as stop, sole_writer(out) if cluster.is_leader() else nullcontext():
        if (out / RECORD).exists() and (stored := Run.open(out)).has_begun():
            run = stored.resumed(config, data, init)
            dataset = run.as_begun(dataset)
        else:
            run = Run.new(out, config, dataset, init)
        Loop(run, NextConceptTask(run.config, dataset, run.domains, placement, init), profile=profile).finish(stop)
    return run.summary()


def fit(task: Task, study: Study) -> Weights:
    """Trains any other task in the same way, in one process, and gives the weights that validated best."""
    study.require_place()  # before the lock makes the folder
    with cluster.stop_requests() as stop, sole_writer(study.folder):
        Loop(study, task).finish(stop)
        return read_weights(study.checkpoint(), task.blueprint)


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            "the step does not fit in memory: try fewer train.rows or, "
            "with `vmmoe train`, train.remat=true or a larger train.accumulate"
        ) from error


class Loop:
    def __init__(self, run: Run | Study, task: Task, *, profile: bool = False) -> None:
        self.run, self.task, self.profile = run, task, profile
        self.programs, self.batch_shapes = Programs(task), task.batch_shapes()

    def finish(self, stop: threading.Event) -> None:
        train = self.task.train
        cluster.barrier()  # every process has seen the folder as it was, and the leader has the lock
        with _memory_explained(), Checkpoints(self.run.folder) as checkpoints:
            state = checkpoints.restore(self.programs.state_shapes)
            state = state or self.programs.start(*self.task.start(), train.seed)
            if cluster.is_leader():
                self.run.save()
            cluster.barrier()
            reached = self.train(state, checkpoints, stop)
        if reached < train.steps:
            raise cluster.Stopped(f"stopped by SIGTERM and saved at step {reached}: the same command resumes")

    def train(self, state: State, checkpoints: Checkpoints, stop: threading.Event) -> int:
        """Gives the step that it reached and saved: the last, unless `stop` was set in any process."""
        task, train, start = self.task, self.task.train, int(state.step)
        if start == train.steps:
            log.info("the run has already reached step %d: raise train.steps to go on", start)
            return start
        epochs = train.steps / task.training.steps_per_epoch
        log.info(f"Training from step {start} to {train.steps} ({epochs:.1f} epochs): {task.size()}")
        if task.validation and checkpoints.best_step:  # another release or mesh may have scored it on another scale
            best = read_weights(self.run.checkpoint(), task.blueprint)
            checkpoints.best_score = task.score(self.validate(task.validation, best, start))
            del best
        meter, utilisation = Meter(), task.utilisation()
        step_once = self.programs.step.lower(state, self.batch_shapes).compile()
        with closing(Log(self.run, task, resumed_at=start)) if cluster.is_leader() else nullcontext() as writer:
            saved_at = meter.restart()
            for step, batch in enumerate(self.batches(start), start=start + 1):
                # Asked before the step and read after, so that the devices never wait for the answer.
                flags = cluster.poll([stop.is_set(), time.perf_counter() - saved_at > 60 * train.checkpoint_minutes])
                state, tally = step_once(state, self.on_devices(batch))
                meter.add(tally, step)
                stopping, overdue = flags()
                logging_due, validation_due, checkpoint_due = (
                    step % interval == 0 or step == train.steps
                    for interval in (train.log_every, train.validate_every, train.checkpoint_every)
                )
                checkpoint_due = checkpoint_due or stopping or overdue
                if validation_due or checkpoint_due:
                    meter.settle()
                    if not _all_finite(state.weights):
                        raise diverged("a weight", step)
                if logging_due or validation_due:
                    speed = meter.speed()
                    values = meter.averages() | {f"{task.unit}_per_second": speed}
                    values |= ({"mfu": speed * utilisation} if utilisation else {}) | task.progress(step)
                    if validation_due and task.validation:
                        scores = self.validate(task.validation, state.weights, step)
                        values |= {f"validation/{name}": value for name, value in scores.items()}
                        checkpoints.offer_best(step, state, task.score(scores))
                    if writer:
                        writer.write(step, values)
                    meter.restart()
                if checkpoint_due:
                    checkpoints.save(step, state)
                    saved_at = time.perf_counter()
                if stopping:
                    break
        return step

    def batches(self, start: int) -> Iterator[Batch]:
        """The rest of the run's. With `profile`, the work on a few of the first is traced for TensorBoard."""
        batches = iter(self.task.training.prefetched(start, self.task.train.steps))
        if self.profile:
            yield from itertools.islice(batches, _WARM_STEPS)
            with jax.profiler.trace(self.run.folder / TENSORBOARD):
                yield from itertools.islice(batches, _PROFILED_STEPS)
        yield from batches

    def validate(self, feed: Feed, weights: Weights, step: int) -> dict[str, Any]:
        count = min(self.task.train.validation_batches, math.ceil(feed.steps_per_epoch))
        meter = Meter()
        for batch in feed.prefetched(0, count):
            meter.add(self.programs.validate(weights, self.on_devices(batch)), step)
        return meter.averages()

    def on_devices(self, batch: Batch) -> Batch:
        def put(local: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.make_array_from_process_local_data(like.sharding, local, like.shape)

        return jax.tree.map(put, batch, self.batch_shapes)


@jax.jit
def _all_finite(weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()
