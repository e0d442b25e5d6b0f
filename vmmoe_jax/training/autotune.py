"""Choosing kernels. At start-up each runs on the user's devices at the run's shapes, and is compared with a reference
in value and gradient. The fastest that is right is taken."""

import dataclasses
import functools
import logging
import math
import re
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from data_prep.errors import UserError
from vmmoe_jax import prng
from vmmoe_jax.config import Config, Platform
from vmmoe_jax.heads.rank import pool_scores
from vmmoe_jax.kernels import MOSAIC_TILE, PLAIN_MATMUL, Placement
from vmmoe_jax.kernels.attention import fused_attention, same_window
from vmmoe_jax.kernels.dispatch import sharded_experts
from vmmoe_jax.kernels.experts import ExpertWeights, local_experts, reference_experts
from vmmoe_jax.model.layers import attention, top_k
from vmmoe_jax.training import cluster
from vmmoe_jax.training.batches import pool_count
from vmmoe_jax.training.sharding import ROWS

log = logging.getLogger(__name__)

# In order of preference. Plain XLA comes last.
CANDIDATES: dict[Platform, dict[str, tuple[str, ...]]] = {
    "cpu": {"dispatch": ("all_gather",), "matmul": ("looped",), "attention": ("xla",)},
    "gpu": {
        "dispatch": ("ragged_all_to_all", "all_gather"),
        "matmul": ("mosaic", "batched"),
        "attention": ("cudnn", "xla"),
    },
    "tpu": {
        "dispatch": ("ragged_all_to_all", "all_gather"),
        "matmul": ("megablox", "ragged_dot"),
        "attention": ("xla",),
    },
}
TOLERANCE = 0.08  # of `worst_error`. It allows for bfloat16, to which a TPU also rounds float32 operands
_MARGIN = 1.05  # what a later candidate must win by, so that a restart seldom chooses otherwise and compiles anew


def candidates(config: Config, mesh: Mesh | AbstractMesh, platform: Platform) -> dict[str, Sequence[str]]:
    """For each key of `mesh.*` that names a kernel: the one given, or the platform's that suit the shapes."""
    model, length = config.model, config.train.row_length
    widths, is_bf16 = math.gcd(model.width, model.expert_width), config.train.accelerator_type == "bfloat16"
    device = mesh.abstract_mesh.abstract_device
    is_hopper = device is not None and bool(re.search(r"H(20|[128]00)\b", device.device_kind))
    suits = {
        ("dispatch", "ragged_all_to_all"): mesh.shape["expert"] > 1 and model.layers,
        ("matmul", "mosaic"): is_hopper and is_bf16 and widths % MOSAIC_TILE == 0,
        ("matmul", "megablox"): widths % 128 == 0 and length % 16 == 0,
        ("attention", "cudnn"): is_bf16,
    }
    return {
        key: [name for name in names if suits.get((key, name), True)] if given == "auto" else [given]
        for key, names in CANDIDATES[platform].items()
        for given in [getattr(config.mesh, key)]
    }


def preferred_placement(config: Config, mesh: Mesh | AbstractMesh, platform: Platform) -> Placement:
    """Unchecked, for devices that are not at hand. cuDNN is passed over: it compiles only on a device."""
    first: dict[str, Any] = {
        key: next((name for name in names if name != "cudnn"), "cudnn")
        for key, names in candidates(config, mesh, platform).items()
    }
    return Placement(**first, mesh=mesh if mesh.size > 1 else None)


def tuned_placement(config: Config, mesh: Mesh, *, vector_width: int, domains: int) -> Placement:
    """Every process must call it, and all get the same answer."""
    placement = _plain(mesh)
    for key, results, placement in races(config, mesh, vector_width=vector_width, domains=domains):
        log.info("Taking mesh.%s=%s: %s", key, getattr(placement, key), _listed(results))
    return placement


def races(
    config: Config, mesh: Mesh, *, vector_width: int, domains: int
) -> Iterator[tuple[str, dict[str, "Result"], Placement]]:
    """For each key that leaves more than plain XLA: its kernels' results, and the winners so far."""
    placement, model = _plain(mesh), config.model
    for key, names in candidates(config, mesh, mesh.devices.flat[0].platform).items():
        is_used = key != "attention" or "attention" in model.mixers[: model.layers]
        if not is_used or list(names) == [getattr(placement, key)]:
            continue
        trial = (
            attention_trial(config, mesh) if key == "attention" else matmul_trial(config, mesh, vector_width, domains)
        )
        contenders = {name: dataclasses.replace(placement, **{key: cast(Any, name)}) for name in names}
        results = race(trial, contenders)
        if math.isinf(least := min(result.seconds for result in results.values())):
            raise UserError(f"no kernel for mesh.{key} works on these devices: {_listed(results)}")
        placement = next(contenders[name] for name in names if results[name].seconds <= _MARGIN * least)
        yield key, results, placement


def _plain(mesh: Mesh) -> Placement:
    return Placement(PLAIN_MATMUL[mesh.devices.flat[0].platform], mesh=mesh if mesh.size > 1 else None)


def _listed(results: dict[str, "Result"]) -> str:
    return "; ".join(f"{name} {result}" for name, result in results.items())


class Trial(NamedTuple):
    """Both functions take `(inputs, indices)`, and are differentiated by the first."""

    inputs: Any
    indices: Any
    kernel: Callable[[Placement, Any, Any], Any]
    reference: Callable[[Any, Any], Any]


class Result(NamedTuple):
    seconds: float = math.inf  # forward and backward
    error: float = math.nan
    fault: str = ""

    def __str__(self) -> str:
        return self.fault or f"takes {self.seconds * 1e3:.2f} ms"


def race(trial: Trial, placements: dict[str, Placement]) -> dict[str, Result]:
    def both_passes(function: Callable[[Any, Any], Any]) -> Any:
        def run(inputs: Any, indices: Any) -> Any:
            out, pull_back = jax.vjp(lambda inputs: function(inputs, indices), inputs)
            return out, pull_back(jax.tree.map(lambda like: _normal(0, like.shape, like.dtype), out))

        return jax.jit(run).lower(trial.inputs, trial.indices).compile()

    def attempt(placement: Placement) -> Result:
        compiled = _in_every_process("does not compile", both_passes, functools.partial(trial.kernel, placement))

        def run() -> Any:
            return jax.block_until_ready(compiled(trial.inputs, trial.indices))

        if (error := float(worst_error(_in_every_process("fails", run), expected))) > TOLERANCE:
            return Result(error=error, fault=f"is wrong (an error of {error:.2g})")
        seconds = min(timeit.repeat(run, number=1, repeat=5))
        return Result(float(multihost_utils.broadcast_one_to_all(np.float32(seconds))), error)

    expected, results = both_passes(trial.reference)(trial.inputs, trial.indices), {}
    for name, placement in placements.items():
        try:
            results[name] = attempt(placement)
        except _Unusable as error:
            results[name] = Result(fault=str(error))
    return results


class _Unusable(Exception):
    pass


def _in_every_process(fault: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A process that went on alone would wait for ever in the kernel's collectives."""
    result, cause = None, ""
    try:
        result = function(*arguments)
    except Exception as error:  # JAX, Mosaic, cuDNN and XLA each have types of their own
        log.debug("a kernel %s", fault, exc_info=True)
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if cluster.anywhere(bool(cause)):
        raise _Unusable(f"{fault} ({cause or 'in another process'})")
    return result


@jax.jit
def worst_error(actual: Any, expected: Any) -> jax.Array:
    """Row by row, against the larger of its own norm and the typical one. An overall norm would hide one wrong row."""

    def of_array(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        miss, size = (jnp.square(x).sum(-1) for x in (jnp.float32(ours) - theirs, jnp.float32(theirs)))
        return jnp.nan_to_num(jnp.sqrt(miss / jnp.maximum(size, size.mean() + 1e-30)), nan=jnp.inf).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(of_array, actual, expected))).max()


def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(prng.key(seed), shape).astype(dtype)


def _made_on(mesh: Mesh, specs: Any, make: Callable[[], Any]) -> Any:
    return jax.jit(make, out_shardings=jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))()


def matmul_trial(config: Config, mesh: Mesh, vector_width: int, domains: int) -> Trial:
    """One layer's experts, with uneven loads, an idle expert and some padding. And the scores of the negatives."""
    model, train, dtype = config.model, config.train, config.train.accelerator_type
    rows, pools = train.rows // train.accumulate, pool_count(domains)
    concepts, experts = rows * train.row_length, model.experts

    def make() -> Any:
        appeal = (jnp.arange(experts) % 2 / 2).at[experts // 2].set(-1e3)
        chosen = top_k(_normal(1, (concepts, experts), float) + appeal, model.active_experts)
        chosen = jnp.where(jnp.arange(concepts)[:, None] % 61 == 60, -1, chosen)
        up = _normal(2, (experts, model.width, 2 * model.expert_width), dtype) * model.width**-0.5
        down = _normal(3, (experts, model.expert_width, model.width), dtype) * model.expert_width**-0.5
        x, gates = _normal(4, (concepts, model.width), dtype), jax.nn.sigmoid(_normal(5, chosen.shape, float))
        queries = _normal(6, (rows, train.row_length, vector_width), dtype)
        negatives = _normal(7, (pools, config.negatives, vector_width), dtype)
        return (x, gates, ExpertWeights(up, down), queries), (chosen, negatives, jnp.arange(rows) % pools)

    def kernel(placement: Placement, inputs: Any, indices: Any) -> Any:
        (x, gates, weights, queries), (chosen, negatives, pool) = inputs, indices
        scores = pool_scores(queries, negatives, pool, placement)
        if placement.mesh:
            return sharded_experts(x, chosen, gates, weights, placement), scores
        return local_experts(x, chosen, gates, weights, kernel=placement.matmul), scores

    def reference(inputs: Any, indices: Any) -> Any:
        (x, gates, weights, queries), (chosen, negatives, pool) = inputs, indices
        return reference_experts(x, chosen, gates, weights), queries @ negatives[pool].mT

    inputs, indices = _made_on(mesh, ((ROWS, ROWS, P("expert", "fsdp"), ROWS), (ROWS, P(), ROWS)), make)
    return Trial(inputs, indices, kernel, reference)


def attention_trial(config: Config, mesh: Mesh) -> Trial:
    """Rows that hold several windows."""
    model, train = config.model, config.train
    shape = train.rows // train.accumulate, train.row_length, model.heads, model.width // model.heads

    def make() -> Any:
        sequence_id = (_normal(0, shape[:2], float) > 2).cumsum(1)
        return [_normal(seed, shape, train.accelerator_type) for seed in (1, 2, 3)], sequence_id

    def kernel(placement: Placement, inputs: Any, sequence_id: Any) -> Any:
        query, key, value = inputs
        if placement.attention != "xla":
            return fused_attention(query, key, value, sequence_id, placement)
        visible = jnp.tril(same_window(sequence_id)[:, 0])
        return attention(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), visible).swapaxes(1, 2)

    def reference(inputs: Any, sequence_id: Any) -> Any:
        query, key, value = inputs
        return jax.nn.dot_product_attention(query, key, value, mask=same_window(sequence_id), is_causal=True)

    inputs, sequence_id = _made_on(mesh, ROWS, make)
    return Trial(inputs, sequence_id, kernel, reference)
