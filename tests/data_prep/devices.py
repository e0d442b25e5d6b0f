"""An encoder that claims two GPUs, in a module that a worker can import quickly."""

import os
import time
from functools import partial

from tests.synthetic import HashEncoder


class OnGpus(HashEncoder):
    """A worker's copy notes its GPU in `notes`, and waits until `meet` have. After `after` batches it calls `fault`."""

    gpus = 2

    def __init__(self, notes, *, is_copy=False, **options):
        super().__init__()
        self.reload = partial(OnGpus, notes, is_copy=True, **options)
        self.notes, self.options, self.batches = notes, options, 0
        self.gpu = os.environ["CUDA_VISIBLE_DEVICES"] if is_copy else None
        if is_copy and self.gpu == options.get("busy"):
            raise RuntimeError("the device is busy")

    def encode(self, texts):
        if self.gpu:
            (self.notes / f"gpu-{self.gpu}").touch()
            while len(list(self.notes.glob("gpu-*"))) < self.options.get("meet", 0):
                time.sleep(0.01)
            if "fault" in self.options and self.batches == self.options.get("after", 0):
                (self.notes / f"fault-{self.gpu}").touch()
                self.options["fault"]()
            self.batches += 1
        return super().encode(texts)
