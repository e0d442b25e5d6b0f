"""CLU's metric writers without TensorFlow.

`clu.metric_writers` reaches TensorFlow through one module, `summary_writer`. Registering a stand-in under that name
first keeps it out, and TensorBoard's own event writer does the job.
"""

import importlib
import io
import sys
import time
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from data_prep.files import append


class EventWriter:
    """The part of CLU's `MetricWriter` that training uses. Hides what earlier writers logged after `resumed_at`."""

    def __init__(self, folder: Path, *, resumed_at: int = 0) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.vmmoe"
        self._write(file_version="brain.Event:2")
        self._write(step=resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def flush(self) -> None:
        """Every write closes the file, so nothing is ever held back."""

    close = flush

    def _write(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append(self._path, record.getvalue())


_stand_in = types.ModuleType("clu.metric_writers.summary_writer")
vars(_stand_in)["SummaryWriter"] = EventWriter
sys.modules.setdefault(_stand_in.__name__, _stand_in)
metric_writers = importlib.import_module("clu.metric_writers")
