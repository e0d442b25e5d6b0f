"""The operations that differ by platform, each beside a slow reference."""

from dataclasses import dataclass
from typing import Literal

import jax
from jax.sharding import AbstractMesh, Mesh

from vmmoe_jax.config import Platform

Kernel = Literal["looped", "batched", "pallas", "ragged_dot"]

# Off TPU, `ragged_dot` multiplies every row by every expert and masks the result: there it is the reference.
KERNELS: dict[Platform, Kernel] = {"cpu": "looped", "gpu": "batched", "tpu": "ragged_dot"}


@dataclass(frozen=True)
class Placement:
    """Where a model computes, and with which grouped matmul."""

    platform: Platform  # the target, which need not be the machine that traces the program
    kernel: Kernel
    mesh: Mesh | AbstractMesh | None = None  # None on one device

    @classmethod
    def on_one_device(cls) -> "Placement":
        platform = jax.local_devices()[0].platform
        return cls(platform, KERNELS[platform])
