"""Timings. Run each from the checkout, as `python -m benchmarks.NAME`."""

import os

from vmmoe_jax.allocator import keep_freed_memory

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
keep_freed_memory()  # as `train` does, and before either library has threads, so that both gain
