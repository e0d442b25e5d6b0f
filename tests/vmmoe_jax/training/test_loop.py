import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vmmoe_jax
from data_prep.files import sole_writer
from tests.networks import LEAN
from tests.runs import contents, final_weights, results
from tests.synthetic import write_dataset
from vmmoe_jax.cli.evaluate import render
from vmmoe_jax.training.batches import Batches
from vmmoe_jax.training.run import Run, saved_steps


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits_without_torch_or_tensorflow(walks, tmp_path):
    program = """import sys; from vmmoe_jax.cli import main; status = main()
assert not {"torch", "tensorflow"} & sys.modules.keys(); sys.exit(status)"""
    command = [sys.executable, "-c", program, "train", "tiny", "--data", walks.path, *LEAN, "train.steps=120"]
    command.append("--out")
    subprocess.run([*command, tmp_path / "unbroken"], check=True, capture_output=True)
    with subprocess.Popen([*command, tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 50/") for line in process.stderr)
        process.kill()
    assert 0 < saved_steps(tmp_path / "killed/checkpoints")[-1] < 120
    subprocess.run([*command, tmp_path / "killed"], check=True, capture_output=True)
    jax.tree.map(
        np.testing.assert_array_equal, final_weights(tmp_path / "killed"), final_weights(tmp_path / "unbroken")
    )
    assert results(tmp_path / "killed") == results(tmp_path / "unbroken")


@pytest.mark.slow
def test_the_model_learns_a_sequence_that_no_baseline_can(vmmoe, tmp_path):
    # Each symbol is the sum of the last two, modulo 7. The sum is no linear function of their vectors.
    rng = np.random.default_rng(0)
    symbols, documents = rng.normal(size=(7, 16)), []
    for _ in range(300):
        sequence = list(rng.integers(7, size=2))
        while len(sequence) < 16:
            sequence.append((sequence[-1] + sequence[-2]) % 7)
        documents.append(symbols[sequence] + 0.05 * rng.normal(size=(16, 16)))
    data = write_dataset(tmp_path / "data", {"sums": documents}).path
    settings = ["train.steps=400", "train.learning_rate=0.01", "train.dropout=0", "loss.rank=0.1", *LEAN]
    settings += [f"train.{interval}_every=400" for interval in ("log", "validate", "checkpoint")]
    vmmoe("train", "tiny", "--data", data, "--out", tmp_path / "run", *settings)
    result = vmmoe("evaluate", tmp_path / "run", "--data", data, "--rollouts", 0)
    assert result["model"]["cosine"] > 0.85 and result["best_baseline"]["cosine"] < 0.65


def test_metrics_reach_the_log_and_tensorboard(trained_run):
    lines = [json.loads(line) for line in (trained_run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["curriculum_stage"]) for line in lines] == [(10, 1), (20, 2), (30, 2), (40, 2)]
    assert all(0.9 < line["packing_efficiency"] <= 1 and 0 < line["mfu"] < 1 for line in lines)
    np.testing.assert_allclose(np.sum(lines[-1]["expert_load"], axis=-1), 1, rtol=1e-5)
    events = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    for name in ("loss", "concepts_per_second", "expert_entropy", "validation/mrr"):
        logged = {line["step"]: pytest.approx(line[name]) for line in lines if name in line}
        assert {event.step: event.value for event in events.Scalars(name)} == logged


def test_the_best_checkpoint_is_kept_and_loaded_when_later_ones_are_worse(vmmoe, walks, run, monkeypatch):
    best = Run.open(run).summary()["best_step"]
    monkeypatch.setattr("vmmoe_jax.training.loop.Trainer.validate", lambda *_: {"loss": 9.0, "cosine": 0.0, "mrr": 0.0})
    often = "train.validate_every=2", "train.checkpoint_every=2"
    summary = vmmoe("train", "tiny", "--data", walks.path, "--out", run, "train.steps=44", *often)
    assert (summary["step"], summary["best_step"], vmmoe_jax.load(run).step) == (44, best, best)
    assert saved_steps(run / "checkpoints") == [42, 44]


def test_a_kill_before_orbax_deletes_a_worse_checkpoint_does_not_make_it_the_best(run):
    best = Run.open(run).checkpoint()
    (shutil.copytree(best, run / "best/60") / "metrics/metrics").write_text('{"score": 0.0}')
    assert Run.open(run).checkpoint() == best


def test_a_non_finite_loss_stops_the_run_and_spares_its_checkpoints(vmmoe, walks, run, monkeypatch):
    before, healthy = contents(run / "checkpoints") | contents(run / "best"), Batches.at

    def poisoned(self, step):
        batch = healthy(self, step)
        batch.inputs.vectors[0, 0] *= np.nan if step == 41 else 1
        return batch

    monkeypatch.setattr(Batches, "at", poisoned)
    message = vmmoe("train", "tiny", "--data", walks.path, "--out", run, "train.steps=44", fails=True)
    assert "not finite at step 42" in message
    assert contents(run / "checkpoints") | contents(run / "best") == before


def test_a_truncated_checkpoint_loses_only_its_interval(vmmoe, walks, run, trained_run):
    for file in [*run.glob("checkpoints/40/weights/**/d/*"), *run.glob("best/*/weights/**/d/*")]:
        file.write_bytes(file.read_bytes()[:100])
    vmmoe("train", "tiny", "--data", walks.path, "--out", run)
    jax.tree.map(np.testing.assert_array_equal, final_weights(run), final_weights(trained_run))
    assert results(run) == results(trained_run) and len(list(run.glob("damaged-*"))) == 2
    assert vmmoe_jax.load(run).step == 40


def test_a_model_of_no_layers_trains_and_is_reported_without_experts(vmmoe, walks, tmp_path):
    vmmoe("train", "tiny", "--data", walks.path, "--out", tmp_path / "run", "model.layers=0", *LEAN)
    result = vmmoe(
        "evaluate", tmp_path / "run", "--data", walks.path, "--rollouts", 0, "--report", tmp_path / "it.html"
    )
    assert result["experts"] is None and result["model"]["mrr"] > 5 * result["baselines"]["mean"]["mrr"]
    assert "Expert use" not in (tmp_path / "it.html").read_text() and "run" in render(result)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ("model.width=1000000", "model.width takes"),
        ("train.rows=1000000000", "train.rows takes"),
        ("model.layers=1000000", "model.layers takes"),
        ("model.width=131072 model.expert_width=131072 model.experts=512", "does not fit in memory"),
        ("train.rows=131072 train.row_length=131072 loss.negatives=1", "does not fit in memory"),
    ],
)
def test_what_no_machine_could_hold_is_refused_before_it_is_built(vmmoe, walks, tmp_path, sizes, cause):
    assert cause in vmmoe("train", "tiny", "--data", walks.path, "--out", tmp_path, *sizes.split(), *LEAN, fails=True)


@pytest.mark.parametrize("change", ["model.experts=8", "train.seed=1", "train.steps=30", "loss.rank=2"])
def test_a_run_refuses_other_settings_by_key_and_is_untouched(vmmoe, walks, run, change):
    before = contents(run)
    assert change.split("=")[0] in vmmoe("train", "tiny", "--data", walks.path, "--out", run, change, fails=True)
    assert contents(run) == before


@pytest.mark.parametrize(("revision", "cause"), [("synthetic", "not the data set"), ("other", "different spaces")])
def test_a_run_refuses_another_data_set(vmmoe, run, tmp_path, revision, cause):
    documents = {"a": list(np.random.default_rng(5).normal(size=(40, 4, 16)))}
    other, before = write_dataset(tmp_path / "other", documents, revision=revision), contents(run)
    assert cause in vmmoe("train", "tiny", "--data", other.path, "--out", run, fails=True)
    assert contents(run) == before


def test_a_foreign_or_busy_folder_is_refused(vmmoe, walks, run, tmp_path):
    assert "is not a run" in vmmoe("train", "tiny", "--data", walks.path, "--out", tmp_path, fails=True)
    with sole_writer(run):
        assert "another process" in vmmoe("train", "tiny", "--data", walks.path, "--out", run, fails=True)


def test_a_corrupt_shard_is_one_message(vmmoe, walks, tmp_path):
    data = shutil.copytree(walks.path, tmp_path / "data")
    for shard in data.rglob("*vectors*"):
        shard.write_bytes(shard.read_bytes()[:-1000])
    assert "damaged" in vmmoe("train", "tiny", "--data", data, "--out", tmp_path / "run", fails=True)


def test_an_accelerator_preset_does_not_fall_back_to_the_cpu(vmmoe, walks, tmp_path):
    assert "mesh.platform=cpu" in vmmoe("train", "gpu", "--data", walks.path, "--out", tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_fine_tuning_keeps_the_weights_and_normaliser_and_adds_new_tags(vmmoe, trained_run, tmp_path):
    documents = list(np.random.default_rng(5).normal(size=(40, 4, 16)) + 9)
    data = write_dataset(tmp_path / "data", {"new": documents, "b": documents[::-1]}).path
    command = ["train", "tiny", "--data", data, "--out", tmp_path / "tuned", "--init", trained_run]
    assert "model.layers" in vmmoe(*command, "model.layers=2", fails=True)
    assert vmmoe(*command, "train.steps=1", "train.learning_rate=1e-7")["domains"] == ["a", "b", "new"]
    before, after = (vmmoe_jax.load(run).predict(documents[0], domain="b") for run in (trained_run, tmp_path / "tuned"))
    np.testing.assert_allclose(after, before, atol=1e-3)


def test_a_bucket_is_not_mistaken_for_a_local_folder(vmmoe, walks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "mount" in vmmoe("train", "tiny", "--data", walks.path, "--out", "gs://bucket/run", fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_checkpoints_can_be_timed_and_steps_profiled(vmmoe, walks, run):
    settings = ["train.steps=44", "train.checkpoint_minutes=1e-9", "--profile"]
    vmmoe("train", "tiny", "--data", walks.path, "--out", run, *settings)
    assert [trace.stat().st_size > 0 for trace in run.glob("tensorboard/plugins/profile/*/*.xplane.pb")] == [True]
    assert saved_steps(run / "checkpoints") == [43, 44]


def test_running_out_of_memory_is_one_message_and_leaves_the_folder_usable(vmmoe, walks, tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 80 GB")

    command = ["train", "tiny", "--data", walks.path, "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr("vmmoe_jax.training.loop.Trainer.loop", exhausted)
        assert "train.remat" in vmmoe(*command, "train.rows=64", fails=True)
    assert vmmoe(*command)["step"] == 40
