"""What a run would cost on hardware that is not at hand."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from data_prep.errors import UserError
from vmmoe_jax import prng
from vmmoe_jax.config import Config
from vmmoe_jax.kernels.dispatch import USUAL_SKEW
from vmmoe_jax.training import gpu_compiler
from vmmoe_jax.training.autotune import preferred_placement
from vmmoe_jax.training.hardware import ACCELERATORS, GPUS_A_HOST, Accelerator, array_bytes
from vmmoe_jax.training.hlo import work
from vmmoe_jax.training.sharding import AUTO, AXES, mesh_shape
from vmmoe_jax.training.step import NextConceptTask

_USABLE = 0.75  # of a device's memory: what JAX reserves on a GPU, and a margin for the estimate on a TPU


def plan(
    config: Config, target: str, *, vector_width: int, domains: int, compile: bool = False, hlo: Path | None = None
) -> dict[str, Any]:
    name, devices = _parse_target(target)
    accelerator, sizes = ACCELERATORS[name], {"vector_width": vector_width, "domains": domains}
    if compile and name not in gpu_compiler.TARGETS:
        raise UserError(
            f"--compile is for {' and '.join(gpu_compiler.TARGETS)}, not {name}: leave it out to lower only"
        )
    task = abstract_task(config, accelerator, devices, **sizes)
    model, concepts = task.model_def, config.train.rows * config.train.row_length
    flops, sent = model.flops_per_concept() * concepts, collective_bytes(task)
    at_peak = flops / (accelerator.peak_flops * devices)
    # Recomputing a block is one forward pass more, where a step is three.
    bounds = {
        "arithmetic": at_peak * (4 / 3 if config.train.remat else 1),
        "links": _link_seconds(sent, task, accelerator),
    }
    platform = "cuda" if accelerator.platform == "gpu" else accelerator.platform
    result: dict[str, Any] = {
        "target": target,
        "lowered_for": platform,
        "devices": devices,
        "mesh": dict(task.mesh.shape),
        "kernels": {key: getattr(model.placement, key) for key in ("matmul", "attention", "dispatch")},
        "parameters": {"total": model.parameters(), "active": model.active_parameters()},
        "concepts_per_step": concepts,
        "flops_per_step": flops,
        "seconds_per_step_at_peak": at_peak,
        "checkpoint_bytes": array_bytes(task.state_shapes),
        "collective_bytes_per_device": sent,
    }
    if compile:
        result["compiled"] = found = _compiled(config, accelerator, devices, hlo, **sizes)
        memory = found.pop("memory")
        found["memory_bytes"] = sum(memory.values())
        bounds["memory"] = found["traffic_bytes"] / accelerator.memory_bandwidth
        bounds["links"] *= found["sent_bytes"] / max(sum(sent.values()), 1)
        found["seconds"] = bounds
    else:
        _lower(task, platform)
        memory = memory_per_device(task)
    usable = int(_USABLE * accelerator.memory)
    return result | {
        "least_seconds_per_step": bounds,
        "limited_by": max(bounds, key=bounds.__getitem__),
        "memory_per_device": memory | {"total": sum(memory.values()), "usable": usable},
        "fits": sum(memory.values()) <= usable,
    }


def abstract_task(config: Config, accelerator: Accelerator, devices: int, **sizes: int) -> NextConceptTask:
    device = AbstractDevice(accelerator.device_kind, 1, accelerator.platform)  # Pallas asks what it lowers for
    mesh = AbstractMesh(mesh_shape(config, devices), AXES, AUTO, abstract_device=device)
    return NextConceptTask(config, mesh, preferred_placement(config, mesh, accelerator.platform), **sizes)


def _lower(task: NextConceptTask, platform: str) -> None:
    # The program is thrown away, so it need not be one that later releases of JAX promise to read.
    unstable = map(jax.export.DisabledSafetyCheck.custom_call, ("ragged_all_to_all", "mosaic_gpu_v2"))
    lower = jax.export.export(task.train_step, platforms=[platform], disabled_checks=list(unstable))
    with jax.sharding.use_abstract_mesh(task.mesh):
        lower(task.state_shapes, task.batch_shapes, np.uint32(0), task.schedule)


def _compiled(config: Config, accelerator: Accelerator, devices: int, hlo: Path | None, **sizes: int) -> dict[str, Any]:
    mesh = Mesh(np.reshape(gpu_compiler.absent_gpus(accelerator, devices), mesh_shape(config, devices)), AXES, AUTO)
    task = NextConceptTask(config, mesh, preferred_placement(config, mesh, "gpu"), **sizes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = gpu_compiler.compiled(
            task.train_step.lower(task.state_shapes, task.batch_shapes, np.uint32(0), task.schedule)
        )
    text, allotted = str(program.as_text()), program.memory_analysis()
    assert allotted
    if hlo:
        hlo.write_text(text, "utf-8")
    memory = {
        "state_and_batch": allotted.argument_size_in_bytes,
        "results": allotted.output_size_in_bytes - allotted.alias_size_in_bytes,
        "temporaries": allotted.temp_size_in_bytes,
    }
    return work(text) | {"memory": memory}


def _link_seconds(sent: dict[str, int], task: NextConceptTask, accelerator: Accelerator) -> float:
    """Across hosts, a ring for the weights has the network cards of all a host's GPUs that hold the same experts."""
    peers, links, network = task.mesh.shape["expert"], accelerator.links, accelerator.network
    dispatch = links if peers <= GPUS_A_HOST else min(links, network)
    weights = links if task.mesh.size <= GPUS_A_HOST else min(links, network * max(GPUS_A_HOST // peers, 1))
    return sum(size / (dispatch if name == "dispatch" else weights) for name, size in sent.items())


def memory_per_device(task: NextConceptTask) -> dict[str, int]:
    """Bytes. Activations are all that the backward pass asks to have kept, before the compiler fuses any away."""
    config, state = task.config, task.state_shapes
    period, heads = len(config.model.mixers), _kept(task, layers=0, remat=False)

    def layer(*, remat: bool) -> int:
        """From a shallow model, which is much quicker to trace than a deep one."""
        return (_kept(task, layers=period, remat=remat) - heads) // period

    activations = heads + config.model.layers * layer(remat=config.train.remat)
    if config.train.remat:  # one layer at a time is worked out again in full
        activations += layer(remat=False)
    row = 4 * config.model.width + 6 * config.model.expert_width  # through an expert and back
    buffers = int(USUAL_SKEW * _local_concepts(task) * config.model.active_experts * row)
    return {
        "weights": array_bytes(state.weights, per_device=True),
        "optimizer": array_bytes(state.optimizer, per_device=True),
        "gradients": array_bytes(state.weights, per_device=True) * min(config.train.accumulate, 2),
        "batches": 2 * array_bytes(task.batch_shapes, per_device=True),
        "activations": activations,
        "dispatch_buffers": buffers * _itemsize(task) if task.mesh.shape["expert"] > 1 else 0,
    }


def collective_bytes(task: NextConceptTask) -> dict[str, int]:
    """What one device sends in a step, by ring algorithms and under balanced routing."""
    config, experts = task.config, task.model_def.expert_parameters()
    data, fsdp, expert = task.mesh.shape.values()
    others = task.model_def.parameters() - experts
    held, forwards = experts / expert + others, 2 if config.train.remat else 1
    copies = expert if task.model_def.placement.dispatch == "all_gather" else config.model.active_experts
    choices = _local_concepts(task) * copies * config.model.layers

    def away(parts: int) -> float:
        return (parts - 1) / parts

    numbers = {
        "weight_gathers": forwards * held * away(fsdp),
        "gradient_sums": held * away(fsdp) + 2 * (experts / expert * away(data) + others * away(data * expert)) / fsdp,
        "dispatch": 2 * (forwards + 1) * choices * config.model.width * away(expert),
    }
    return {name: int(count * _itemsize(task) * config.train.accumulate) for name, count in numbers.items()}


def _kept(task: NextConceptTask, *, layers: int, remat: bool) -> int:
    config, rows = task.config, task.config.train.rows // task.config.train.accumulate
    train = dataclasses.replace(config.train, rows=rows, accumulate=1, remat=remat, scan_layers=False)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, layers=layers), train=train)
    model_def = task.model_def
    variant = NextConceptTask(
        config, task.mesh, model_def.placement, vector_width=model_def.vector_width, domains=model_def.domains
    )

    def loss(weights: Any, batch: Any) -> Any:
        return variant.loss(variant.model_def.merge(weights, prng.key(0)), batch, nnx.Rngs(prng.key(1)))[0]

    def residuals(weights: Any, batch: Any) -> Any:
        return jax.vjp(lambda weights: loss(weights, batch), weights)[1]

    return array_bytes(jax.eval_shape(residuals, variant.state_shapes.weights, variant.batch_shapes)) // task.mesh.size


def _local_concepts(task: NextConceptTask) -> int:
    train = task.config.train
    return train.rows * train.row_length // (task.mesh.size * train.accumulate)


def _itemsize(task: NextConceptTask) -> int:
    return np.dtype(task.model_def.placement.activation_type(task.config.train)).itemsize


def _parse_target(target: str) -> tuple[str, int]:
    name, _, count = target.lower().replace("v5litepod", "v5e").partition("-")
    if name not in ACCELERATORS or not count.isdecimal() or not 1 <= int(count) <= 65_536:
        raise UserError(f"a target is one of {', '.join(ACCELERATORS)} and a count, such as v6e-16, not '{target}'")
    # These two generations are sold by the core, and a chip has two.
    return name, max(int(count) // 2, 1) if name in ("v4", "v5p") else int(count)
