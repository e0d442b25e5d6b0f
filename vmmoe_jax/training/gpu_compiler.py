"""XLA's GPU compiler, on a machine that need have no GPU. It finds errors, memory and traffic, not times."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from data_prep.errors import UserError
from vmmoe_jax.training.hardware import GPUS_A_HOST, Accelerator

FOLDER = Path(sys.prefix) / "gpu-compiler"  # apart from the other packages, where JAX does not find it unasked
TARGETS = ("h100", "h200")

# XLA's `GpuTargetConfigProto` for the chip that both have.
_HOPPER = """
platform_name: "CUDA"  device_description_str: "{kind}"  dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  device_memory_size: {memory}  memory_bandwidth: {bandwidth}
}}
"""


def absent_gpus(accelerator: Accelerator, count: int) -> list[Any]:
    """Devices that a program can be compiled for, and not run on."""
    sizes = {"memory": int(accelerator.memory), "bandwidth": int(accelerator.memory_bandwidth)}
    target = _HOPPER.format(kind=accelerator.device_kind, **sizes)
    topology = f"1x{-(-count // GPUS_A_HOST)}x{min(count, GPUS_A_HOST)}"

    def devices() -> list[Any]:
        return topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology).devices[:count]

    jax.devices()  # JAX looks for its plug-ins once, and must not come upon ours
    try:
        return devices()
    except NotImplementedError:  # how JAX says that no CUDA plug-in is registered
        _load_plugin()
        return devices()


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    toolkit = FOLDER / "nvidia" / "cu13"
    try:
        return lowered.compile({"xla_gpu_cuda_data_dir": str(toolkit)} if toolkit.exists() else None)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"the step does not compile for this GPU: {str(error).splitlines()[0][:400]}") from error


def _load_plugin() -> None:
    """What JAX does as it starts, but for its search for a driver."""
    sys.path.append(str(FOLDER))
    os.environ.setdefault("MOSAIC_GPU_RUNTIME_LIB_PATH", str(FOLDER / "jax_cuda13_plugin/libmosaic_gpu_runtime.so"))
    try:
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", TF_CPP_MIN_LOG_LEVEL="2"):
            importlib.import_module("jax_plugins.xla_cuda13").initialize()
        libraries = [importlib.import_module(f"jax_cuda13_plugin._{name}") for name in ("linalg", "prng", "solver")]
    except ModuleNotFoundError as error:
        plugin = f"jax-cuda13-pjrt=={jax.__version__} jax-cuda13-plugin=={jax.__version__}"
        raise UserError(
            "--compile needs XLA's GPU compiler, which is for Linux. `make install` brings it, as does "
            f"pip install --no-deps --target {FOLDER} {plugin} nvidia-cuda-nvcc nvidia-nvvm"
        ) from error
    finally:
        sys.path.remove(str(FOLDER))
    for library in libraries:
        for name, target in library.registrations().items():
            jax.ffi.register_ffi_target(name, target, platform="CUDA", api_version=int(name.endswith("_ffi")))
            if name.startswith("cusolver"):
                jax.ffi.register_ffi_target_as_batch_partitionable(name)
