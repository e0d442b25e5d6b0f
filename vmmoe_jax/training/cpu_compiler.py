"""How hard XLA's CPU compiler works. For a small model, compiling a program takes as long as hundreds of its calls."""

import os
from typing import Any

import jaxlib.version

_SMALL = 50_000_000  # parameters


def cpu_options(platform: str, parameters: int, *, brief: bool) -> dict[str, Any]:
    """For `jax.jit`. A `brief` program runs a few times: it compiles in a fifth of the time, and runs at half speed."""
    if platform != "cpu" or "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", ""):
        return {}
    unoptimised = brief and parameters < _SMALL
    if not jaxlib.version.__version__.startswith("0.10."):  # only the older emitters run as fast at level 1
        return {"xla_backend_optimization_level": 0} if unoptimised else {}
    return {"xla_backend_optimization_level": 0 if unoptimised else 1, "xla_cpu_use_fusion_emitters": False}
