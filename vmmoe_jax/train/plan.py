"""What a run would cost on hardware that is not at hand."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from data_prep.errors import UserError
from vmmoe_jax.config import Config, Platform
from vmmoe_jax.kernels.dispatch import receive_capacity
from vmmoe_jax.kernels.placement import AUTO, AXES
from vmmoe_jax.model.blueprint import Blueprint
from vmmoe_jax.train.accelerators import ACCELERATORS, Accelerator
from vmmoe_jax.train.flops import flops_per_concept
from vmmoe_jax.train.mesh import mesh_shape, placement_on
from vmmoe_jax.train.step import Trainer

_USABLE = 0.75  # of a device's memory: what JAX reserves on a GPU, and a margin for the estimate on a TPU


def plan(config: Config, target: str, *, vector_width: int) -> dict[str, Any]:
    accelerator, devices = _parse_target(target)
    trainer = abstract_trainer(config, accelerator.platform, devices, vector_width=vector_width)
    platform = "cuda" if accelerator.platform == "gpu" else accelerator.platform
    # The program is thrown away, so it need not be one that later releases of JAX promise to read.
    unstable = [jax.export.DisabledSafetyCheck.custom_call("ragged_all_to_all")]
    lower = jax.export.export(trainer.step, platforms=[platform], disabled_checks=unstable)
    exported = lower(trainer.state_shapes, trainer.batch_shapes())
    blueprint, concepts = trainer.blueprint, config.train.rows * config.train.row_length
    memory, flops = memory_per_device(trainer), flops_per_concept(blueprint) * concepts
    return {
        "target": target,
        "lowered_for": exported.platforms[0],
        "devices": exported.nr_devices,
        "mesh": dict(blueprint.placement.mesh.shape),
        "parameters": {"total": blueprint.parameters(), "active": blueprint.parameters(active=True)},
        "concepts_per_step": concepts,
        "flops_per_step": flops,
        "seconds_per_step_at_peak": flops / (accelerator.peak_flops * devices),
        "checkpoint_bytes": _bytes(trainer.state_shapes),
        "collective_bytes_per_device": collective_bytes(trainer),
        "memory_per_device": memory | {"total": sum(memory.values()), "usable": int(_USABLE * accelerator.memory)},
        "fits": sum(memory.values()) <= _USABLE * accelerator.memory,
    }


def abstract_trainer(config: Config, platform: Platform, devices: int, *, vector_width: int) -> Trainer:
    placement = placement_on(AbstractMesh(mesh_shape(config, devices), AXES, AUTO), platform, config)
    return Trainer(config, Blueprint(config.model, vector_width=vector_width, domains=1, placement=placement))


def memory_per_device(trainer: Trainer) -> dict[str, int]:
    """Bytes. Activations are all that the backward pass asks to have kept, before the compiler fuses any away."""
    config, placement, state = trainer.config, trainer.blueprint.placement, trainer.state_shapes
    period = len(config.model.mixers)

    def heads_and_layer(*, remat: bool) -> tuple[int, int]:
        """From two shallow models, which are much quicker to trace than a deep one."""
        one, two = (_kept(trainer, layers=repeats * period, remat=remat) for repeats in (1, 2))
        return 2 * one - two, (two - one) // period

    heads, layer = heads_and_layer(remat=config.train.remat)
    activations = heads + config.model.layers * layer
    if config.train.remat:  # one layer at a time is worked out again in full
        activations += heads_and_layer(remat=False)[1]
    peers = placement.mesh.shape["expert"]
    capacity = receive_capacity(_local_concepts(trainer), config.model.active_experts, config.model.experts, peers)
    row = 4 * config.model.width + 6 * config.model.expert_width  # through an expert and back, in the worst case
    return {
        "weights": _bytes(state.weights, per_device=True),
        "optimizer": _bytes(state.optimizer, per_device=True),
        "gradients": _bytes(state.weights, per_device=True) * min(config.train.accumulate, 2),
        "batches": 2 * _bytes(trainer.batch_shapes(), per_device=True),
        "activations": activations,
        "dispatch_buffers": capacity * row * _itemsize(trainer) if peers > 1 else 0,
    }


def collective_bytes(trainer: Trainer) -> dict[str, int]:
    """What one device sends in a step, by ring algorithms and under balanced routing."""
    config, shapes = trainer.config, trainer.blueprint.shapes
    data, fsdp, expert = trainer.blueprint.placement.mesh.shape.values()
    experts = sum(shapes[name].size for name in trainer.blueprint.trainable if ".experts." in name)
    others = trainer.blueprint.parameters() - experts
    held, forwards = experts / expert + others, 2 if config.train.remat else 1
    choices = _local_concepts(trainer) * config.model.active_experts * config.model.layers

    def away(parts: int) -> float:
        return (parts - 1) / parts

    numbers = {
        "weight_gathers": forwards * held * away(fsdp),
        "gradient_sums": held * away(fsdp) + 2 * (experts / expert * away(data) + others * away(data * expert)) / fsdp,
        "dispatch": 2 * (forwards + 1) * choices * config.model.width * away(expert),
    }
    return {name: int(count * _itemsize(trainer) * config.train.accumulate) for name, count in numbers.items()}


def _kept(trainer: Trainer, *, layers: int, remat: bool) -> int:
    config, placement = trainer.config, dataclasses.replace(trainer.blueprint.placement, remat=remat)
    model = dataclasses.replace(config.model, layers=layers)
    train = dataclasses.replace(config.train, rows=config.train.rows // config.train.accumulate, accumulate=1)
    blueprint = Blueprint(model, vector_width=trainer.blueprint.vector_width, domains=1, placement=placement)
    variant = Trainer(dataclasses.replace(config, model=model, train=train), blueprint)

    def residuals(weights: Any, batch: Any) -> Any:
        return jax.vjp(lambda weights: variant.loss(weights, batch, 0)[0], weights)[1]

    return _bytes(jax.eval_shape(residuals, blueprint.shapes, variant.batch_shapes())) // placement.mesh.size


def _local_concepts(trainer: Trainer) -> int:
    train = trainer.config.train
    return train.rows * train.row_length // (trainer.blueprint.placement.mesh.size * train.accumulate)


def _itemsize(trainer: Trainer) -> int:
    return np.dtype(trainer.config.train.precision).itemsize


def _bytes(arrays: Any, *, per_device: bool = False) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if per_device else leaf.shape) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(arrays)
    )


def _parse_target(target: str) -> tuple[Accelerator, int]:
    name, _, count = target.lower().replace("v5litepod", "v5e").partition("-")
    if name not in ACCELERATORS or not count.isdecimal() or not 1 <= int(count) <= 65_536:
        raise UserError(f"a target is one of {', '.join(ACCELERATORS)} and a count, such as v6e-16, not '{target}'")
    # These two generations are sold by the core, and a chip has two.
    return ACCELERATORS[name], max(int(count) // 2, 1) if name in ("v4", "v5p") else int(count)
