"""What release 0.1.0 stored still opens. The archive holds its data set, run and bundle, and what it computed.

The run is `vmmoe train tiny` with `SETTINGS`, on seeded random walks.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import vmmoe_jax
from data_prep.errors import UserError

SETTINGS = "model.width=8", "model.expert_width=4", "model.max_window=32"


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["run", "bundle"])
def test_a_model_of_format_1_computes_what_it_did(stored, name):
    model, then = vmmoe_jax.load(stored / name), np.load(stored / "computed.npz")
    np.testing.assert_allclose(model.predict(then["x"], domain="a"), then["predict"], atol=1e-4)
    np.testing.assert_allclose(model.score(then["x"], then["x"]), then["score"], atol=1e-3)
    np.testing.assert_allclose(model.generate(then["x"], 5, raw=True), then["generate"], atol=1e-4)
    with pytest.raises(UserError, match="not trained to reach an ending"):
        model.generate(then["x"], ending=then["x"][0])


def test_a_run_of_format_1_resumes_under_its_own_command_and_can_gain_the_new_heads(vmmoe, stored):
    command = "train", "tiny", *SETTINGS, "--data", stored / "data"
    for steps in (41, 41):  # the second time, from the record that the first has rewritten
        resumed = vmmoe(*command, "--out", stored / "run", f"train.steps={steps}")
    assert resumed["step"] == 41 and not resumed["config"]["model.reranker"]
    vmmoe(
        *command,
        "--out",
        stored / "grown",
        "--init",
        stored / "bundle",
        "train.steps=1",
        "train.learning_rate=1e-9",
        "model.reranker=false",
    )
    grown, then = vmmoe_jax.load(stored / "grown"), np.load(stored / "computed.npz")
    assert grown.config.sample_head
    np.testing.assert_allclose(grown.predict(then["x"], domain="a"), then["predict"], atol=1e-3)
