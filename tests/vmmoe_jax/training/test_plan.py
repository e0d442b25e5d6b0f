import pytest

from tests.networks import LEAN, task_on
from vmmoe_jax.cli.plan import render
from vmmoe_jax.config import load_config, presets
from vmmoe_jax.training.hardware import ACCELERATORS
from vmmoe_jax.training.plan import abstract_task, collective_bytes, memory_per_device

TARGETS = {"gpu": "h100-1"} | {name: name.removeprefix("tpu-") for name in presets() if name.startswith("tpu-")}


@pytest.mark.parametrize(("preset", "target"), TARGETS.items())
@pytest.mark.slow
def test_each_accelerator_preset_lowers_for_its_target_and_fits(vmmoe, preset, target):
    heads = () if target == "v6e-256" else LEAN  # every pod has the same, and a GPU's are compiled
    result = vmmoe("plan", preset, "--target", target, *heads)
    assert (result["lowered_for"], result["devices"]) == (
        "cuda" if preset == "gpu" else "tpu",
        int(target.split("-")[1]),
    )
    assert result["fits"] and result["limited_by"] == "arithmetic"
    assert result["checkpoint_bytes"] == pytest.approx(12 * result["parameters"]["total"], rel=0.01)


def test_a_model_too_large_is_said_not_to_fit_and_to_wait_for_its_links(vmmoe):
    result = vmmoe("plan", "tiny", "--target", "h100-8", "mesh.expert=4", "model.width=65536", *LEAN)
    assert result["collective_bytes_per_device"]["dispatch"] > 0
    assert "does not fit" in render(result) and "The links are the limit" in render(result)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--target v6e-16 mesh.expert=8", "model.experts=4"),
        ("--target v6e-16 mesh.fsdp=3", "16 devices"),
        ("--target v6e-16", "train.rows=8"),
        ("--target v9-16", "v6e-16"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(vmmoe, words, cause):
    assert cause in vmmoe("plan", "tiny", *words.split(), fails=True)


@pytest.mark.slow
def test_the_memory_estimate_is_near_what_the_compiler_allots():
    config = load_config("cpu", ["model.layers=1", "train.rows=32", "mesh.fsdp=2"])
    task = task_on(config, (4, 2, 1), vector_width=64, domains=1)
    compiled = task.train_step.lower(task.state_shapes, task.batch_shapes, 0, task.schedule).compile().memory_analysis()
    allotted = compiled.argument_size_in_bytes + compiled.temp_size_in_bytes
    assert 0.8 < sum(memory_per_device(task).values()) / allotted < 2


def test_rematerialising_and_accumulating_save_memory_and_one_device_sends_nothing():
    plain, remat, halves = (
        abstract_task(load_config("tiny", ["model.layers=4", change, *LEAN]), ACCELERATORS["h100"], 1, vector_width=16)
        for change in ("train.remat=false", "train.remat=true", "train.accumulate=2")
    )
    kept = [memory_per_device(task)["activations"] for task in (plain, remat, halves)]
    assert max(kept[1:]) < 0.7 * kept[0]
    assert not any(collective_bytes(plain).values())
