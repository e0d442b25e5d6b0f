"""Options for XLA's CPU compiler. For a small model, compiling a program takes as long as hundreds of its calls."""

from typing import Any

_SMALL = 50_000_000  # parameters
# For products of a few rows, as in a step of decoding. YNNPACK, the default, then walks each matrix column by column.
FEW_ROWS = {"xla_cpu_experimental_ynn_fusion_type": ""}


def cpu_options(platform: str, parameters: int, *, brief: bool) -> dict[str, Any]:
    """For `jax.jit`. A `brief` program runs a few times: it compiles in half the time, and runs at half speed."""
    return {"xla_backend_optimization_level": 0} if brief and platform == "cpu" and parameters < _SMALL else {}
