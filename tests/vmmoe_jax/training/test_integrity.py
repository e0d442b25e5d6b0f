"""Damage to a checkpoint is noticed on every read."""

import shutil

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import vmmoe_jax
from data_prep.errors import UserError
from tests.networks import mesh
from tests.runs import final_weights, flip_a_weight
from vmmoe_jax.inference.bundle import write_bundle
from vmmoe_jax.training import integrity
from vmmoe_jax.training.run import Run


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_a_checksum_is_the_same_on_any_devices_and_sees_a_bit_and_a_swap(monkeypatch):
    values = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    sharded = jax.device_put(values, NamedSharding(mesh((2, 2, 2)), PartitionSpec("fsdp", "expert")))
    tree = {"w": sharded, "half": sharded.astype("bfloat16"), "step": jax.numpy.int32(3)}
    on_host = integrity.checksums(tree)
    for changed in (values.T, values[::-1], np.where(np.eye(8), -values, values), np.nextafter(values, 9)):
        assert integrity.checksums({"w": jax.device_put(changed)})["['w']"] != on_host["['w']"]
    monkeypatch.setattr(integrity, "_on_host", lambda array: False)
    assert integrity.checksums(tree) == on_host


def test_one_flipped_bit_stops_every_command_that_reads_the_weights(vmmoe, walks, run, tmp_path):
    flip_a_weight(Run.open(run).checkpoint())
    for command in (
        ["export", run, "--out", tmp_path / "bundle"],
        ["evaluate", run, "--data", walks.path],
        ["train", "tiny", "--data", walks.path, "--out", tmp_path / "tuned", "--init", run],
    ):
        assert "a checksum in weights/ is wrong" in vmmoe(*command, fails=True)
    assert not (tmp_path / "bundle").exists()


def test_a_flipped_bit_in_the_optimiser_loses_only_its_interval(vmmoe, walks, run, trained_run):
    flip_a_weight(run / "checkpoints/40", "rest", "step")
    vmmoe("train", "tiny", "--data", walks.path, "--out", run)
    jax.tree.map(np.testing.assert_array_equal, final_weights(run), final_weights(trained_run))
    assert len(list(run.glob("damaged-*"))) == 1


def test_a_flipped_bit_in_any_file_is_a_plain_error_or_changes_nothing(run):
    checkpoint, expected, noticed = Run.open(run).checkpoint(), Run.open(run).model().weights(), 0
    for file in sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.stat().st_size):
        damaged = bytearray(whole := file.read_bytes())
        damaged[len(damaged) * 2 // 3] ^= 1
        file.write_bytes(damaged)
        try:
            jax.tree.map(np.testing.assert_array_equal, Run.open(run).model().weights(), expected)
        except UserError as error:
            noticed += 1
            assert "is damaged" in str(error) and "pybind" not in str(error) and " object at " not in str(error)
        file.write_bytes(whole)
    assert noticed >= 3


def test_a_bundle_that_was_exported_with_nan_does_not_load(trained_run, tmp_path):
    model = Run.open(trained_run).model()
    weights = model.weights()
    write_bundle(model, weights | {"segment": weights["segment"] * np.nan}, tmp_path / "bundle")
    with pytest.raises(UserError, match="segment is not finite"):
        vmmoe_jax.load(tmp_path / "bundle")
