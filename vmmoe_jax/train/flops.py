"""The two sides of model FLOPs utilisation (MFU)."""

import timeit

import jax
import jax.numpy as jnp

from vmmoe_jax.model.blueprint import Blueprint
from vmmoe_jax.train.accelerators import ACCELERATORS


def flops_per_concept(blueprint: Blueprint) -> int:
    """Forward and backward through the active matrices. Attention and ranking scores earn no credit."""
    looked_up = sum(
        like.size for name, like in blueprint.shapes.items() if name in ("position", "segment", "remaining")
    )
    return 6 * (blueprint.parameters(active=True) - looked_up)


def peak_flops(dtype: str) -> float:
    """Of all devices. One with no data sheet here, such as a CPU, is rated by its best large matrix product."""
    device = jax.local_devices()[0]
    for accelerator in ACCELERATORS.values():
        if device.device_kind.startswith(accelerator.device_kind):
            return accelerator.peak_flops * jax.device_count()
    # A process's simulated CPU devices share its cores.
    side, count = (1024, jax.process_count()) if device.platform == "cpu" else (8192, jax.device_count())
    matrix, product = jnp.ones((side, side), dtype), jax.jit(jnp.matmul)
    seconds = min(timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=5))
    return 2 * side**3 / seconds * count
