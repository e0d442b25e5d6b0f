"""Averages of the steps between two log lines, and where a line goes: `metrics.jsonl`, TensorBoard, the terminal."""

import json
import logging
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from data_prep.errors import UserError
from data_prep.files import append, write_atomically
from data_prep.retries import retried
from vmmoe_jax.metrics import Metrics, computed
from vmmoe_jax.training.run import METRICS, TENSORBOARD, Folder
from vmmoe_jax.training.tensorboard import EventWriter, metric_writers

log = logging.getLogger(__name__)


class Meter:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._pending: tuple[Metrics, int] | None = None
        self._total: Metrics | None = None
        self._since = time.perf_counter()

    def add(self, metrics: Metrics, step: int) -> None:
        """Waits only for the step before this one, so that the devices always have work."""
        self.settle()
        self._pending = metrics, step

    def settle(self) -> None:
        """Waits for the last step added, and raises if it was not finite."""
        if self._pending:
            (metrics, step), self._pending = jax.device_get(self._pending), None
            for name in ("loss", "gradient_norm"):
                if name in metrics and not np.isfinite(metrics[name].total):
                    raise diverged(f"the {name.replace('_', ' ')}", step)
            self._total = jax.tree.map(operator.add, self._total, metrics) if self._total else metrics

    def averages(self) -> dict[str, Any]:
        self.settle()
        return {name: value.tolist() for name, value in computed(self._total).items()} if self._total else {}

    def speed(self) -> float:
        """Of what the loss is an average of, in a second, since the last restart."""
        self.settle()
        return float(self._total["loss"].weight if self._total else 0) / (time.perf_counter() - self._since)


def diverged(what: str, step: int) -> UserError:
    return UserError(
        f"{what} is not finite at step {step}. Earlier checkpoints are intact: "
        "start a new run with a lower train.learning_rate. `vmmoe train` can begin from them, with --init"
    )


class Log:
    """Steps after `resumed_at` will be trained again, so what was logged of them goes."""

    def __init__(self, run: Folder, *, resumed_at: int, steps: int, unit: str, shown: Sequence[str]) -> None:
        self.lines, self.steps, self.unit, self.shown = run.folder / METRICS, steps, unit, shown
        kept = (json.dumps(line) + "\n" for line in run.history() if line["step"] <= resumed_at)
        write_atomically(self.lines, "".join(kept).encode())
        events = retried(EventWriter)(run.folder / TENSORBOARD, resumed_at=resumed_at)  # each attempt has its own file
        self.events = metric_writers.AsyncWriter(events)

    def close(self) -> None:
        self.events.close()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        append(self.lines, (json.dumps({"step": step, **values}) + "\n").encode())
        self.events.write_scalars(step, dict(_scalars(values)))
        unit, names = self.unit, self.shown
        shown = [f"step {step}/{self.steps}", *(f"{n} {values[n]:.3f}" for n in names if n in values)]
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
                yield f"{name}/layer_{layer}_busiest", np.max(shares)
                yield f"{name}/layer_{layer}_idlest", np.min(shares)
