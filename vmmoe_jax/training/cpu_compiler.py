"""How hard XLA's CPU compiler works. For a small model, compiling a program takes as long as hundreds of its calls."""

from typing import Any

_SMALL = 50_000_000  # parameters


def cpu_options(platform: str, parameters: int, *, brief: bool) -> dict[str, Any]:
    """For `jax.jit`. A `brief` program runs a few times: it compiles in half the time, and runs at half speed."""
    return {"xla_backend_optimization_level": 0} if brief and platform == "cpu" and parameters < _SMALL else {}
