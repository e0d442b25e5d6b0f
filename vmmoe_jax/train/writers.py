"""Where a logged step goes: `metrics.jsonl`, TensorBoard and the terminal."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from data_prep.files import write_atomically
from vmmoe_jax.train.run import METRICS, TENSORBOARD, Folder
from vmmoe_jax.train.task import Task
from vmmoe_jax.train.tensorboard import EventWriter, metric_writers

log = logging.getLogger(__name__)


class Log:
    """Steps after `resumed_at` will be trained again, so what was logged of them goes."""

    def __init__(self, run: Folder, task: Task, *, resumed_at: int) -> None:
        self.lines, self.task = run.folder / METRICS, task
        kept = (json.dumps(line) + "\n" for line in run.history() if line["step"] <= resumed_at)
        write_atomically(self.lines, "".join(kept).encode())
        self.events = metric_writers.AsyncWriter(EventWriter(run.folder / TENSORBOARD, resumed_at=resumed_at))

    def close(self) -> None:
        self.events.close()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        with self.lines.open("a") as file:  # closed each time, since a mounted bucket uploads only then
            file.write(json.dumps({"step": step, **values}) + "\n")
        self.events.write_scalars(step, dict(_scalars(values)))
        unit, names = self.task.unit, self.task.shown
        shown = [f"step {step}/{self.task.train.steps}", *(f"{n} {values[n]:.3f}" for n in names if n in values)]
        shown.append(f"{values[f'{unit}_per_second']:,.0f} {unit}/s")
        if validated := [f"{n} {values[f'validation/{n}']:.3f}" for n in names if f"validation/{n}" in values]:
            shown += [f"validation: {validated[0]}", *validated[1:]]
        log.info("  ".join(shown))


def _scalars(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """A curve per expert would drown TensorBoard on a large model, so each layer shows its extremes."""
    for name, value in values.items():
        if np.ndim(value) == 0:
            yield name, value
        else:
            for layer, shares in enumerate(value):
                yield f"{name}/layer_{layer}_busiest", max(shares)
                yield f"{name}/layer_{layer}_idlest", min(shares)
