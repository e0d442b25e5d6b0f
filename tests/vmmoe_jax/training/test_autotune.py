"""The check at start-up. A CPU stands for the accelerator: it has no cuDNN, and like some TPU slices cannot
compile `ragged_all_to_all`."""

import jax
import numpy as np
import pytest

from data_prep.errors import UserError
from tests.networks import mesh, small_config
from vmmoe_jax.config import load_config
from vmmoe_jax.kernels import Placement
from vmmoe_jax.training import autotune
from vmmoe_jax.training.hardware import ACCELERATORS
from vmmoe_jax.training.plan import abstract_task

SHAPES = "model.width=32", "model.expert_width=16", "model.experts=4", "train.rows=4", "train.row_length=16"
SIZES = {"vector_width": 16, "domains": 2}


def raced(monkeypatch, shape, *overrides, **candidates):
    monkeypatch.setitem(autotune.CANDIDATES, "cpu", autotune.CANDIDATES["cpu"] | candidates)
    ((_, results, placement),) = autotune.races(small_config(*SHAPES, *overrides), mesh(shape), **SIZES)
    return results, placement


def test_a_dispatch_that_does_not_compile_gives_way_and_is_refused_if_asked_for(monkeypatch):
    results, placement = raced(monkeypatch, (1, 1, 2), dispatch=autotune.CANDIDATES["tpu"]["dispatch"])
    assert "does not compile" in results["ragged_all_to_all"].fault and placement.dispatch == "all_gather"
    with pytest.raises(UserError, match=r"mesh\.dispatch.*ragged_all_to_all does not compile"):
        raced(monkeypatch, (1, 1, 2), "mesh.dispatch=ragged_all_to_all")


def test_a_gpus_attention_is_checked_in_bfloat16(monkeypatch):
    attention = autotune.CANDIDATES["gpu"]["attention"]
    results, _ = raced(monkeypatch, (1, 1, 1), "train.precision=bfloat16", attention=attention)
    assert "cuDNN" in results["cudnn"].fault
    assert 0 < results["xla"].error < autotune.TOLERANCE / 2


@pytest.mark.parametrize("fault", ["one row", "one gradient", "not a number"])
def test_a_wrong_kernel_is_passed_over_however_fast(fault):
    x = np.random.default_rng(0).normal(size=(4096, 8)).astype(np.float32)

    def kernel(placement, x, _):
        if placement.matmul == "looped":
            return 2 * x
        wrong = {"one row": x[8], "one gradient": jax.lax.stop_gradient(x[7]), "not a number": np.nan}
        return 2 * x.at[7].set(wrong[fault])

    trial = autotune.Trial(x, None, kernel, lambda x, _: x + x)
    results = autotune.race(trial, {name: Placement(name) for name in ("mosaic", "looped")})
    assert "is wrong" in results["mosaic"].fault and results["looped"].seconds < results["mosaic"].seconds


@pytest.mark.parametrize(("seconds", "taken"), [(1.02, "batched"), (2.0, "looped")])
def test_the_faster_kernel_is_taken_but_not_for_a_hair(monkeypatch, seconds, taken):
    monkeypatch.setattr(autotune, "matmul_trial", lambda *_: None)
    monkeypatch.setattr(
        autotune, "race", lambda *_: {"batched": autotune.Result(seconds), "looped": autotune.Result(1)}
    )
    assert raced(monkeypatch, (1, 1, 1), matmul=("batched", "looped"))[1].matmul == taken


@pytest.mark.parametrize(
    ("target", "change", "kernel"),
    [
        ("h100", "train.seed=0", "mosaic"),
        ("h200", "train.seed=0", "mosaic"),
        ("a100", "train.seed=0", "batched"),
        ("h100", "train.precision=float32", "batched"),
        ("h100", "model.expert_width=192", "batched"),
    ],
)
def test_mosaic_is_a_candidate_only_where_it_can_run(target, change, kernel):
    task = abstract_task(load_config("gpu", ["model.layers=0", change]), ACCELERATORS[target], 1, **SIZES)
    assert task.model_def.placement.matmul == kernel
