"""What the hardware can do: the makers' data sheets, and a timed peak for the rest."""

import functools
import math
import os
import resource
import timeit
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from data_prep.errors import UserError
from vmmoe_jax.config import Platform, TrainConfig
from vmmoe_jax.kernels.cpu_matmul import has_bf16


class Accelerator(NamedTuple):
    device_kind: str  # how JAX's name for it starts
    platform: Platform
    peak_flops: float  # dense, in bf16
    memory: float  # bytes
    memory_bandwidth: float  # bytes a second, as are the next two
    links: float  # what a device can send to its neighbours: NVLink or PCIe, or both ways round one ring of a TPU pod
    network: float = math.inf  # and what a GPU can send to other hosts


GPUS_A_HOST = 8
# A kind that starts with another's name comes before it.
ACCELERATORS = {
    "a100": Accelerator("NVIDIA A100", "gpu", 312e12, 80e9, 2.04e12, 300e9, 25e9),
    "h100pcie": Accelerator("NVIDIA H100 PCIe", "gpu", 756e12, 80e9, 2.0e12, 64e9, 50e9),
    "h100nvl": Accelerator("NVIDIA H100 NVL", "gpu", 835e12, 94e9, 3.9e12, 64e9, 50e9),
    "h100": Accelerator("NVIDIA H100", "gpu", 989e12, 80e9, 3.35e12, 450e9, 50e9),
    "h200nvl": Accelerator("NVIDIA H200 NVL", "gpu", 835e12, 141e9, 4.8e12, 64e9, 50e9),
    "h200": Accelerator("NVIDIA H200", "gpu", 989e12, 141e9, 4.8e12, 450e9, 50e9),
    "v4": Accelerator("TPU v4", "tpu", 275e12, 32e9, 1.2e12, 90e9),
    "v5e": Accelerator("TPU v5 lite", "tpu", 197e12, 16e9, 0.81e12, 90e9),
    "v5p": Accelerator("TPU v5", "tpu", 459e12, 95e9, 2.77e12, 180e9),
    "v6e": Accelerator("TPU v6 lite", "tpu", 918e12, 32e9, 1.6e12, 180e9),
}


def product_type(train: TrainConfig, platform: str) -> str:
    """Of the operands of a step's matrix products."""
    return "bfloat16" if train.precision == "auto" and platform == "cpu" and has_bf16() else train.accelerator_type


@functools.cache
def peak_flops(dtype: str) -> float:
    """Of all devices. One with no data sheet here, such as a CPU, is rated by its best large matrix product."""
    device = jax.local_devices()[0]
    for accelerator in ACCELERATORS.values():
        if device.device_kind.startswith(accelerator.device_kind):
            return accelerator.peak_flops * jax.device_count()
    # A process's simulated CPU devices share its cores.
    side, count = (1024, jax.process_count()) if device.platform == "cpu" else (8192, jax.device_count())
    matrix, product = (
        jnp.ones((side, side), dtype),
        jax.jit(functools.partial(jnp.matmul, preferred_element_type="float32")),
    )
    seconds = min(timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=5))
    return 2 * side**3 / seconds * count


def array_bytes(arrays: Any, *, per_device: bool = False) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if per_device else leaf.shape) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(arrays)
    )


def require_room(state: Any, batch: Any) -> None:
    """Refuses a step that cannot fit even without its activations, before anything is compiled or allocated."""
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if room is None:  # a CPU
        cap = resource.getrlimit(resource.RLIMIT_AS)[0]
        room = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), math.inf if cap < 0 else cap)
    model, rows = array_bytes([state, state.weights], per_device=True), array_bytes(batch, per_device=True)
    if model + rows > room:
        raise UserError(
            f"the step does not fit in memory: a device has {room / 1e9:,.1f} GB. The weights, their gradients and "
            f"the optimiser take {model / 1e9:,.1f} GB (model.width, model.layers, model.experts, mesh.fsdp), and "
            f"a batch {rows / 1e9:,.1f} GB (train.rows, train.row_length, loss.negatives)"
        )
