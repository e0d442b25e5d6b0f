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
from data_prep.splits import Split
from vmmoe_jax.config import Config
from vmmoe_jax.kernels.placement import ROWS, Placement
from vmmoe_jax.model.blueprint import Blueprint
from vmmoe_jax.model.trained import Trained
from vmmoe_jax.train import cluster
from vmmoe_jax.train.batches import Batch, Batches
from vmmoe_jax.train.checkpoints import Checkpoints
from vmmoe_jax.train.flops import flops_per_concept, peak_flops
from vmmoe_jax.train.mesh import local_rows, place
from vmmoe_jax.train.meter import Meter, diverged
from vmmoe_jax.train.run import RECORD, TENSORBOARD, Run
from vmmoe_jax.train.step import State, Trainer, normaliser_weights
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
            dataset = run.dataset()
        else:
            run = Run.new(out, config, dataset, init)
        loop = Loop(run, dataset, placement, profile=profile)
        cluster.barrier()  # every process has seen the folder as it was, and the leader has the lock
        with _memory_explained(), Checkpoints(out) as checkpoints:
            state = checkpoints.restore(loop.trainer.state_shapes) or loop.first_state(init)
            if cluster.is_leader():
                run.save()
            cluster.barrier()
            reached = loop.train(state, checkpoints, stop)
    if reached < config.train.steps:
        raise cluster.Stopped(f"stopped by SIGTERM and saved at step {reached}: the same command resumes")
    return run.summary()


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            "the step does not fit in memory: try train.remat=true, a larger train.accumulate or fewer train.rows"
        ) from error


class Loop:
    def __init__(self, run: Run, dataset: Dataset, placement: Placement, *, profile: bool = False) -> None:
        self.run, self.config, self.dataset, self.profile = run, run.config, dataset, profile
        self.blueprint = Blueprint(
            run.config.model, vector_width=run.space.width, domains=len(run.domains), placement=placement
        )
        self.trainer = Trainer(run.config, self.blueprint)
        self.batch_shapes = self.trainer.batch_shapes()
        share = local_rows(placement.sharding(ROWS), run.config.train.rows)
        self.training, self.held_out = (
            Batches(dataset, run.config, split=split, tags=run.domains, share=share)
            for split in (Split.TRAIN, Split.VALIDATION)
        )
        if not self.training.streams:
            raise UserError(f"{dataset.path} has no training document of two concepts or more")
        if not self.held_out.streams:
            log.warning("%s has no validation documents, so this run will keep no best checkpoint", dataset.path)

    def first_state(self, init: Trained | None) -> State:
        if init is None:
            given, window = normaliser_weights(self.dataset.statistics, whiten=self.config.model.whiten), 0
        else:
            given, window = init.read_weights(init.blueprint(self.blueprint.placement)), init.longest_window
        return self.trainer.start(given, window, self.config.train.seed)

    def train(self, state: State, checkpoints: Checkpoints, stop: threading.Event) -> int:
        """Gives the step that it reached and saved: the last, unless `stop` was set in any process."""
        train, start = self.config.train, int(state.step)
        if start == train.steps:
            log.info("the run has already reached step %d: raise train.steps to go on", start)
            return start
        log.info(
            f"Training from step {start} to {train.steps} ({train.steps / self.training.steps_per_epoch:.1f} epochs): "
            f"{self.blueprint.parameters():,} parameters, {self.blueprint.parameters(active=True):,} active"
        )
        meter = Meter(flops_per_concept(self.blueprint) / peak_flops(train.precision))
        step_once = self.trainer.step.lower(state, self.batch_shapes).compile()
        with closing(Log(self.run, resumed_at=start)) if cluster.is_leader() else nullcontext() as writer:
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
                    values = meter.read() | self.progress(step)
                    if validation_due and self.held_out.streams:
                        scores = self.validate(state, step)
                        values |= {f"validation/{name}": value for name, value in scores.items()}
                        checkpoints.offer_best(step, state, scores.get("mrr", scores["cosine"]))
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
        batches = iter(self.training.prefetched(start, self.config.train.steps))
        if self.profile:
            yield from itertools.islice(batches, _WARM_STEPS)
            with jax.profiler.trace(self.run.folder / TENSORBOARD):
                yield from itertools.islice(batches, _PROFILED_STEPS)
        yield from batches

    def progress(self, step: int) -> dict[str, float]:
        return {"curriculum_stage": self.training.stage(step - 1), "epoch": step / self.training.steps_per_epoch}

    def validate(self, state: State, step: int) -> dict[str, Any]:
        count = min(self.config.train.validation_batches, math.ceil(self.held_out.steps_per_epoch))
        meter = Meter()
        for batch in self.held_out.prefetched(0, count):
            meter.add(self.trainer.validate(state.weights, self.on_devices(batch)), step)
        return meter.averages()

    def on_devices(self, batch: Batch) -> Batch:
        def put(local: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.make_array_from_process_local_data(like.sharding, local, like.shape)

        return jax.tree.map(put, batch, self.batch_shapes)


@jax.jit
def _all_finite(weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()
