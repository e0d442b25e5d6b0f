"""From `mesh.*` settings to devices, and from a weight's logical axes to those of the mesh."""

from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from data_prep.errors import UserError
from vmmoe_jax.allocator import keep_freed_memory
from vmmoe_jax.config import Config
from vmmoe_jax.model.definition import Axes, ModelDef, Shapes

AXES = ("data", "fsdp", "expert")
AUTO = (AxisType.Auto,) * len(AXES)  # the compiler shards what is not spelled out. JAX's default varies by version
ROWS = P(AXES)  # of a batch, and of activations

# A mesh axis goes to the first of a weight's logical axes that it divides. Any other axis is replicated.
MESH_AXIS_OF = {"experts": "expert", "inputs": "fsdp", "outputs": "fsdp"}


def weight_spec(axes: Axes, shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> P:
    spec: list[str | None] = []
    for logical, size in zip(axes, shape, strict=True):
        axis = MESH_AXIS_OF.get(logical or "")
        spec.append(axis if axis and axis not in spec and size % mesh.shape[axis] == 0 else None)
    return P(*spec)


def weight_shapes(model: ModelDef, mesh: Mesh | AbstractMesh) -> Shapes:
    return {
        name: like.update(sharding=NamedSharding(mesh, weight_spec(model.axes[name], like.shape, mesh)))
        for name, like in model.shapes.items()
    }


def shard_like(tree: Any, weights: Shapes, mesh: Mesh | AbstractMesh) -> Any:
    """A leaf that has a weight's name and shape, such as an optimiser's moment, is sharded like it."""

    def sharded(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        named = (weights.get(getattr(step, "key", "")) for step in path)
        same = (weight.sharding for weight in named if weight is not None and weight.shape == leaf.shape)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=next(same, NamedSharding(mesh, P())))

    return jax.tree.map_with_path(sharded, tree)


def batch_array(mesh: Mesh | AbstractMesh, dtype: Any, *shape: int) -> Any:
    """The shape of one of a batch's arrays. Its first axis is the rows."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, ROWS))


def mesh_shape(config: Config, devices: int) -> tuple[int, int, int]:
    """The (data, fsdp, expert) sizes, provided that they fill the devices and divide the model and the batch."""
    mesh, model = config.mesh, config.model
    data = mesh.data or max(devices // (mesh.fsdp * mesh.expert), 1)
    if data * mesh.fsdp * mesh.expert != devices:
        raise UserError(
            f"mesh.data={data} x mesh.fsdp={mesh.fsdp} x mesh.expert={mesh.expert} does not match the {devices} "
            f"device{'s' if devices > 1 else ''} at hand"
        )
    for key, size, divisor, parts in (
        ("model.experts", model.experts, "mesh.expert", mesh.expert),
        ("model.width", model.width, "mesh.fsdp", mesh.fsdp),
        ("model.expert_width", model.expert_width, "mesh.fsdp", mesh.fsdp),
        (
            "train.rows",
            config.train.rows,
            "the number of devices x train.accumulate",
            devices * config.train.accumulate,
        ),
    ):
        if size % parts:
            raise UserError(f"{key}={size} is not a multiple of {divisor} ({parts})")
    return data, mesh.fsdp, mesh.expert


def device_mesh(config: Config) -> Mesh:
    if config.mesh.platform in ("any", "cpu"):
        keep_freed_memory()
    platform = jax.devices()[0].platform
    if config.mesh.platform not in ("any", platform):
        extra = {"gpu": "install the 'cuda' or 'cuda12' extra, or ", "tpu": "install the 'tpu' extra, or "}
        raise UserError(
            f"this configuration is for a {config.mesh.platform.upper()}, and JAX found a {platform.upper()}: "
            f"{extra.get(config.mesh.platform, '')}add mesh.platform={platform} to run on it anyway"
        )
    # `jax.make_mesh` refuses GPUs on several hosts, and axes that are not the sides of a v6e pod's torus.
    devices = mesh_utils.create_device_mesh(mesh_shape(config, jax.device_count()), allow_split_physical_axes=True)
    return Mesh(devices, AXES, AUTO)


def one_device_mesh() -> Mesh:
    return Mesh(np.full((1, 1, 1), jax.local_devices()[0]), AXES, AUTO)


def local_rows(mesh: Mesh, rows: int) -> list[int]:
    """The rows of a batch that live on this process's devices."""
    shares = NamedSharding(mesh, ROWS).addressable_devices_indices_map((rows,)).values()
    return sorted(row for share in shares if share for row in np.arange(rows)[share].tolist())
