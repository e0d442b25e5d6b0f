"""What earlier releases stored still opens. Each archive holds a data set, a run and a bundle, and what they computed.

The runs are `vmmoe train tiny` with `SETTINGS` or `SETTINGS_2`, on seeded random walks. The second archive also has
the log line that its release wrote on resuming to step 44, and thought slots with their stand-in encoder.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vmmoe_jax
from data_prep.checksums import digest
from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.manifest import Manifest
from data_prep.prepare import prepare
from data_prep.splits import Split, split_of_key
from tests.synthetic import HashEncoder, ListSource, document, one_concept_a_passage, write_dataset
from vmmoe_jax.config import load_config
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.inference.encoders import load_encoder
from vmmoe_jax.training.run import Run

pytestmark = pytest.mark.slow

SETTINGS = "model.width=8", "model.expert_width=4", "model.max_window=32"
SETTINGS_2 = """model.sample_width=8 model.layers=2 model.mixers=[mamba,attention] model.state_width=4 model.router=xmoe
model.shared_expert=true train.dropout=0 train.clip=1e9 train.learning_rate=0.02"""
SLOTS = "model.slots=2 model.slot_width=4 model.width=8 model.max_tokens=6 train.rows=8 train.validation_batches=1"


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
        model.generate(then["x"], ending=then["x"][0], raw=True)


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


@pytest.fixture
def second(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    return tmp_path


def test_a_model_of_format_2_computes_what_it_did_seeded_samples_included(second):
    model, then = vmmoe_jax.load(second / "bundle"), np.load(second / "computed.npz")
    x = then["x"]
    now = {
        "predict": model.predict(x, domain="a"),
        "score": model.scorer(then["bank"], shortlist=True)(model.read_documents([x]).queries),
        "sample": model.sample(x[:5], 3, seed=7),
        "generate": model.generate(x[:30], 6, raw=True, seed=3, may_stop=False),
        "to_ending": model.generate(x[:3], 4, raw=True, ending=x[7]),
        "snapped": model.generate(x[:3], 6, may_stop=False),
    }
    for name, values in now.items():
        np.testing.assert_allclose(values, then[name], atol=1e-3, err_msg=name)
    vmmoe_jax.export(second / "run", second / "again")
    scores, best = vmmoe_jax.load(second / "again").score(x, then["bank"]), np.argsort(-then["score"])[:, :128]
    np.testing.assert_allclose(*(np.take_along_axis(each, best, 1) for each in (scores, then["score"])), atol=1e-3)


def test_an_old_data_set_keeps_its_splits_when_it_grows_and_an_old_run_knows_it(second):
    before = Dataset(second / "data")
    write_dataset(
        second / "data",
        {"new": list(np.random.default_rng(0).normal(size=(30, 5, before.space.width)))},
        revision=before.space.revision,
    )
    np.testing.assert_array_equal(
        Dataset(second / "data").documents.split[: len(before.documents)], before.documents.split
    )
    for name, trained_on in (("run", 0), ("bundle", None)):
        model = vmmoe_jax.load(second / name)
        held_out = HeldOut.of({name: model}, Dataset(second / "data"), Split.TEST, before)
        assert (None if held_out.unknown else held_out.dropped) == trained_on


def test_an_old_source_keeps_its_splits_when_it_is_edited(second, monkeypatch):
    monkeypatch.setattr("data_prep.splits.HELD_OUT_SHARE", 0.3)  # as if the rule had changed for every text
    before = Dataset(second / "texts")
    (stored,), spans = (
        Manifest.read(before.path).sources,
        zip(before.documents.start, before.documents.length, strict=True),
    )
    items = [document(before.texts(range(start, start + length))) for start, length in spans]
    replace(Manifest.read(before.path), sources=[replace(stored, place=digest("/texts"))]).write(before.path)
    encoder, source = HashEncoder(before.space.width), ListSource(stored.domain, items[1:], "/texts", stored.kind)
    encoder.space = before.space
    prepare(
        [source],
        before.path,
        encoder,
        split_document=one_concept_a_passage,
        min_concepts=Manifest.read(before.path).min_concepts,
    )
    kept = Dataset(before.path).documents.split
    np.testing.assert_array_equal(kept, before.documents.split[1:])
    assert kept.tolist() != [split_of_key("".join(p.text for p in item.passages)) for item in items[1:]]


def test_a_run_of_format_2_takes_the_steps_that_its_release_took_and_keeps_one_best(second):
    settings, log = [*SETTINGS, *SETTINGS_2.split(), "train.steps=44", "train.scan_layers=true", "mesh.fsdp=2"], []
    vmmoe_jax.train("tiny", second / "data", second / "run", overrides=settings, callbacks=[log.append])
    then = json.loads((second / "step-44.json").read_text())
    for name in ("learning_rate", "squared_loss", "rank_loss", "rerank_loss", "end_loss", "validation/cross_entropy"):
        assert log[-1][name] == pytest.approx(then[name], rel=1e-4), name
    assert len(list((second / "run/best").iterdir())) == 1


def test_a_run_from_before_the_strides_goes_on_without_them(trained_run, tmp_path):
    record = json.loads((trained_run / "run.json").read_text())
    record["config"] = {key: value for key, value in record["config"].items() if not key.endswith("_stride")}
    (shutil.copytree(trained_run, tmp_path / "run") / "run.json").write_text(json.dumps(record))
    resumed = Run.open(tmp_path / "run").resumed(load_config("tiny", ["loss.rerank_stride=8"]), tmp_path, None)
    assert resumed.config.flat()["loss.rerank_stride"] == 1


def test_stored_slots_encode_and_decode_as_they_did_and_their_run_goes_on(vmmoe, second):
    load_encoder(str(second / "encoder"), max_tokens=6)  # so that this machine knows where it is
    slots, then = load_encoder(str(second / "slots")), np.load(second / "slots.npz")
    np.testing.assert_allclose(slots.encode(["the a of", "and to in is"]), then["encode"], atol=0.03)  # bf16 or not
    assert slots.decode(then["encode"]) == then["decode"].tolist()
    (second / "slots/slots.json").unlink()
    places = "--data", second / "texts", "--encoder", second / "encoder", "--out", second / "slots"
    assert vmmoe("train-slots", *places, *SLOTS.split(), "train.steps=21")["step"] == 21
