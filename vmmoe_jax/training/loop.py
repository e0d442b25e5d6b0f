"""Starting or resuming a run, and stepping it to its end."""

import functools
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.files import exists, require_vacant, sole_writer
from data_prep.splits import Split
from vmmoe_jax.config import Config
from vmmoe_jax.model.definition import StoredModel, Weights
from vmmoe_jax.model.network import normaliser_weights
from vmmoe_jax.training import cluster
from vmmoe_jax.training.autotune import preferred_placement, tuned_placement
from vmmoe_jax.training.batches import Batches, Loader
from vmmoe_jax.training.checkpoints import Checkpoints
from vmmoe_jax.training.hardware import peak_flops, product_type, require_room
from vmmoe_jax.training.integrity import all_finite
from vmmoe_jax.training.logs import Log, Meter, diverged
from vmmoe_jax.training.run import RECORD, TENSORBOARD, Run, Study
from vmmoe_jax.training.sharding import device_mesh, local_rows, weight_shapes
from vmmoe_jax.training.step import NextConceptTask, Task, TrainState

log = logging.getLogger(__name__)

_WARM_STEPS, _PROFILED_STEPS = 3, 5

Callback = Callable[[dict[str, Any]], object]  # gets each line of metrics.jsonl, in the first process alone


def train(
    config: Config,
    dataset: Dataset,
    out: Path,
    *,
    init: StoredModel | None = None,
    callbacks: Sequence[Callback] = (),
    profile: bool = False,
) -> Run:
    """Trains to `train.steps`, from the start or from wherever the run in `out` stopped."""
    mesh = device_mesh(config)
    if not exists(out / RECORD):
        require_vacant(out, what="a run")
        Run.new(out, config, dataset, init)  # refuse a wrong --init before making the folder
    with cluster.stop_requests() as stop, sole_writer(out) if cluster.is_leader() else nullcontext():
        if exists(out / RECORD) and (stored := Run.open(out)).has_begun():
            run = stored.resumed(config, dataset.path, init)
            config, dataset = run.config, run.as_begun(dataset)
        else:
            run = Run.new(out, config, dataset, init)
        sizes = {"vector_width": dataset.space.width, "domains": len(run.domains)}
        task = NextConceptTask(config, mesh, preferred_placement(config, mesh, jax.devices()[0].platform), **sizes)
        require_room(task.state_shapes, task.batch_shapes)
        share = local_rows(mesh, config.train.rows)
        training, held_out = (
            Batches(dataset, config, split=split, tags=run.domains, share=share)
            for split in (Split.TRAIN, Split.VALIDATION)
        )
        if not training.streams:
            raise UserError(f"{dataset.path} has no training document of two concepts or more")
        if not held_out.streams:
            log.warning("%s has no validation documents, so this run will keep no best checkpoint", dataset.path)
        with _memory_explained():  # after the refusals above, since this compiles and allocates
            if (placement := tuned_placement(config, mesh, **sizes)) != task.model_def.placement:
                task = NextConceptTask(config, mesh, placement, **sizes)

        def start() -> tuple[Weights, int]:
            if init is None:
                return normaliser_weights(dataset.statistics, config.model), 0
            weights = init.weights(functools.partial(weight_shapes, mesh=mesh))
            return task.model_def.stacked(weights), init.longest_window

        validation = held_out if held_out.streams else None
        remember = functools.partial(run.remember_training_text, dataset, init)
        Trainer(run, task, training, validation, start, begin=remember, callbacks=callbacks, profile=profile).train(
            stop
        )
    return run


def validation_score(metrics: Mapping[str, float]) -> float:
    """MRR, or without the rank head the cosine, or with a plug-in that logs neither the loss."""
    return metrics.get("mrr", metrics.get("cosine", -metrics["loss"]))


@dataclass
class Trainer:
    """Trains any `Task`, with logs, validation and checkpoints. The caller holds the folder's lock."""

    run: Run | Study
    task: Task
    training: Loader
    validation: Loader | None  # without it no best checkpoint is kept
    start: Callable[[], tuple[Weights, int]]  # weights to replace random ones at step 0, and their longest window
    score: Callable[[Mapping[str, float]], float] = validation_score  # the checkpoint with the highest is kept
    unit: str = "concepts"  # what the loss is a mean over
    shown: tuple[str, ...] = ("loss", "cosine", "mrr")  # the metrics that the terminal gets
    begin: Callable[[], None] = lambda: None  # in the first process, once the run has its record
    callbacks: Sequence[Callback] = ()
    profile: bool = False

    def train(self, stop: threading.Event) -> None:
        train = self.task.config.train
        cluster.barrier()  # every process has seen the folder as it was, and the leader has the lock
        with _memory_explained(), Checkpoints(self.run.folder) as checkpoints:
            state = checkpoints.restore(self.task.state_shapes, lambda best: self.score(self.validate(best, 0)))
            state = state or self.task.init(*self.start(), train.seed)
            if cluster.is_leader():
                self.run.save()
                self.begin()
            cluster.barrier()
            if (reached := int(state.step)) == train.steps:
                log.info("the run has already reached step %d: raise train.steps to go on", reached)
            else:
                reached = self.loop(state, checkpoints, stop)
        if reached < train.steps:
            raise cluster.Stopped(f"stopped by SIGTERM and saved at step {reached}: the same command resumes")

    def loop(self, state: TrainState, checkpoints: Checkpoints, stop: threading.Event) -> int:
        """Gives the step that it reached and saved: the last, unless `stop` was set in any process."""
        task, train, start = self.task, self.task.config.train, int(state.step)
        epochs, seed = train.steps / self.training.steps_per_epoch, np.uint32(train.seed)
        size, utilisation = f"{task.model_def.parameters():,} parameters", 0.0
        if isinstance(task, NextConceptTask):
            size += f", {task.model_def.active_parameters():,} active"
            utilisation = task.model_def.flops_per_concept() / peak_flops(product_type(train, jax.default_backend()))
        log.info(f"Training from step {start} to {train.steps} ({epochs:.1f} epochs): {size}")
        train_step = task.train_step.lower(state, task.batch_shapes, seed, task.schedule).compile()
        open_log = functools.partial(Log, resumed_at=start, steps=train.steps, unit=self.unit, shown=self.shown)
        with closing(open_log(self.run)) if cluster.is_leader() else nullcontext() as writer:
            meter, saved_at = Meter(), time.perf_counter()
            for step, batch in enumerate(self.batches(start), start=start + 1):
                # Asked before the step and read after, so that the devices never wait for the answer.
                flags = cluster.poll([stop.is_set(), time.perf_counter() - saved_at > 60 * train.checkpoint_minutes])
                state, metrics = train_step(state, self.on_devices(batch), seed, task.schedule)
                meter.add(metrics, step)
                stopping, overdue = flags()
                logging_due, validation_due, checkpoint_due = (
                    step % interval == 0 or step == train.steps
                    for interval in (train.log_every, train.validate_every, train.checkpoint_every)
                )
                checkpoint_due, values = checkpoint_due or stopping or overdue, {}
                if validation_due or checkpoint_due:
                    meter.settle()
                    if not all_finite(state.weights):
                        raise diverged("a weight", step)
                if logging_due or validation_due:
                    speed = meter.speed()
                    values = meter.averages() | {f"{self.unit}_per_second": speed}
                    values |= ({"mfu": speed * utilisation} if utilisation else {}) | self.training.progress(step)
                    if validation_due and self.validation:
                        scores = self.validate(state.weights, step)
                        values |= {f"validation/{name}": value for name, value in scores.items()}
                        checkpoints.save_scored(step, state, self.score(scores))
                    if writer:
                        writer.write(step, values)
                if checkpoint_due:
                    checkpoints.save(step, state)
                    saved_at = time.perf_counter()
                if values:  # after the save, so that a callback that raises loses nothing
                    for callback in self.callbacks if writer else ():
                        callback({"step": step, **values})
                    meter.restart()
                if stopping:
                    break
        return step

    def batches(self, start: int) -> Iterator[Any]:
        """The rest of the run's. With `profile`, the work on a few of the first is traced for TensorBoard."""
        batches = iter(self.training.prefetched(start, self.task.config.train.steps))
        if self.profile:
            yield from itertools.islice(batches, _WARM_STEPS)
            with jax.profiler.trace(self.run.folder / TENSORBOARD):
                yield from itertools.islice(batches, _PROFILED_STEPS)
        yield from batches

    def validate(self, weights: Weights, step: int) -> dict[str, Any]:
        assert self.validation
        count = min(self.task.config.train.validation_batches, math.ceil(self.validation.steps_per_epoch))
        meter = Meter()
        for batch in self.validation.prefetched(0, count):
            meter.add(self.task.eval_step(weights, self.on_devices(batch)), step)
        return meter.averages()

    def on_devices(self, batch: Any) -> Any:
        def put(local: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.make_array_from_process_local_data(like.sharding, local, like.shape)

        return jax.tree.map(put, batch, self.task.batch_shapes)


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
