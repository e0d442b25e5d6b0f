"""The operations that differ by platform, each beside a slow reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from vmmoe_jax.config import Attention, Dispatch, Matmul, Platform, TrainConfig

# Off TPU, `ragged_dot` multiplies every row by every expert and masks the result.
PLAIN_MATMUL: dict[Platform, Matmul] = {"cpu": "looped", "gpu": "batched", "tpu": "ragged_dot"}
MOSAIC_TILE = 128  # the rows that a GPU's kernels multiply at once


@jax.tree_util.register_static
@dataclass(frozen=True)
class Placement:
    """Where a model computes, and with which kernels. The defaults are plain XLA, which needs no check."""

    matmul: Matmul
    attention: Attention = "xla"
    dispatch: Dispatch = "all_gather"
    mesh: Mesh | AbstractMesh | None = None  # None on one device

    @classmethod
    def on_one_device(cls) -> "Placement":
        return cls(PLAIN_MATMUL[jax.local_devices()[0].platform])

    def activation_type(self, train: TrainConfig) -> str:
        """A CPU has bf16 for products alone, and would convert to float32 and back around all else."""
        return "float32" if self.matmul == PLAIN_MATMUL["cpu"] else train.accelerator_type

    def by_rows(self, kernel: Callable[..., Any], *arrays: Any, shared: tuple[Any, ...] = ()) -> Any:
        """`kernel(*arrays, *shared)` on each device's own rows. XLA cannot divide a kernel that it did not write."""
        if self.mesh is None:
            return kernel(*arrays, *shared)
        rows = P(self.mesh.axis_names)
        specs = (rows,) * len(arrays) + (P(),) * len(shared)
        return jax.shard_map(kernel, mesh=self.mesh, in_specs=specs, out_specs=rows, check_vma=False)(*arrays, *shared)
