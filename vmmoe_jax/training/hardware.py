"""What the hardware can do: the makers' data sheets, a timed peak for the rest, and a CPU's allocator."""

import ctypes
import platform
import timeit
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vmmoe_jax.config import Platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


class Accelerator(NamedTuple):
    device_kind: str  # how JAX's name for it starts
    platform: Platform
    peak_flops: float  # dense, in bf16
    memory: float  # bytes


# A kind that starts with another's name comes before it.
ACCELERATORS = {
    "a100": Accelerator("NVIDIA A100", "gpu", 312e12, 80e9),
    "h100pcie": Accelerator("NVIDIA H100 PCIe", "gpu", 756e12, 80e9),
    "h100nvl": Accelerator("NVIDIA H100 NVL", "gpu", 835e12, 94e9),
    "h100": Accelerator("NVIDIA H100", "gpu", 989e12, 80e9),
    "h200nvl": Accelerator("NVIDIA H200 NVL", "gpu", 835e12, 141e9),
    "h200": Accelerator("NVIDIA H200", "gpu", 989e12, 141e9),
    "v4": Accelerator("TPU v4", "tpu", 275e12, 32e9),
    "v5e": Accelerator("TPU v5 lite", "tpu", 197e12, 16e9),
    "v5p": Accelerator("TPU v5", "tpu", 459e12, 95e9),
    "v6e": Accelerator("TPU v6 lite", "tpu", 918e12, 32e9),
}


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


def keep_freed_memory() -> None:
    """Call it before JAX starts its threads: only the main arena can hold a large block without mapping it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
