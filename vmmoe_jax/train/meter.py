"""Watching the steps go by: their averages and speed, and whether they stay finite."""

import time
from typing import Any

import jax
import numpy as np

from data_prep.errors import UserError
from vmmoe_jax.train.tally import Tally


class Meter:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> float:
        self._pending: tuple[Tally, int] | None = None
        self._total: Tally | None = None
        self._since = time.perf_counter()
        return self._since

    def add(self, tally: Tally, step: int) -> None:
        """Waits only for the step before this one, so that the devices always have work."""
        self.settle()
        self._pending = tally, step

    def settle(self) -> None:
        """Waits for the last step added, and raises if it was not finite."""
        if self._pending:
            (tally, step), self._pending = jax.device_get(self._pending), None
            for name in ("loss", "gradient_norm"):
                if not np.isfinite(tally.totals.get(name, 0)):
                    raise diverged(f"the {name.replace('_', ' ')}", step)
            self._total = self._total.merge(tally) if self._total else tally

    def averages(self) -> dict[str, Any]:
        self.settle()
        return {name: value.tolist() for name, value in self._total.compute().items()} if self._total else {}

    def speed(self) -> float:
        """Of what the loss is an average of, in a second, since the last restart."""
        self.settle()
        return float(self._total.counts["loss"] if self._total else 0) / (time.perf_counter() - self._since)


def diverged(what: str, step: int) -> UserError:
    return UserError(
        f"{what} is not finite at step {step}. Earlier checkpoints are intact: "
        "start a new run with a lower train.learning_rate. `vmmoe train` can begin from them, with --init"
    )
