"""In a space where a translation is its source with the coordinates shifted."""

import numpy as np
import pytest

from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from data_prep.sources.pairs import pair
from data_prep.splits import Split
from tests.synthetic import HashEncoder, ListSource, TableEncoder
from tests.vmmoe_jax.evaluation.fakes import FakeModel
from vmmoe_jax.cli import translate
from vmmoe_jax.decoders.base import NearestDecoder
from vmmoe_jax.studies.translation import HeldOutPairs, study_translation, training_responses


def shifted(vectors):
    return np.roll(vectors, 1, axis=-1)


def study(folder, translation, predict):
    sources = np.random.default_rng(0).normal(size=(200, 16))
    texts = [(f"source {n}", f"das ist Satz {n}") for n in range(200)]
    vectors = {}
    for (prompt, response), vector in zip(texts, sources, strict=True):
        vectors |= {prompt: vector, response: translation(vector)}
    prepare([ListSource("news", [pair(*own, "memory") for own in texts])], folder, TableEncoder(vectors, "table"))
    dataset = Dataset(folder)
    decoder = NearestDecoder(dataset.space, training_responses(dataset))
    return study_translation(FakeModel(predict), HeldOutPairs(dataset, Split.TEST), decoder, samples=100)


def test_a_model_that_translates_beats_the_source_vector(tmp_path):
    result = study(tmp_path, shifted, shifted)
    assert result["model"]["accuracy"] == 1
    assert result["source"]["accuracy"] < 0.3
    assert result["against_source"]["accuracy"]["verdict"] == "beats"


def test_no_source_sentence_is_a_negative_and_no_held_out_text_is_retrieved(tmp_path):
    result = study(tmp_path, lambda vector: vector + 0.1 * shifted(vector), shifted)
    assert result["source"]["accuracy"] == 1  # a prompt would be nearer to itself
    assert result["pool_size"] == result["pairs"] == len(result["samples"])
    retrieved = {sample[name] for sample in result["samples"] for name in ("model", "source", "ceiling")}
    assert all(text.startswith("das ist") for text in retrieved)
    assert retrieved.isdisjoint(sample["truth"] for sample in result["samples"])


@pytest.mark.usefixtures("trained_run")  # whose compiled step suits two sources of this width
def test_one_command_prepares_trains_and_scores(vmmoe, tmp_path, monkeypatch):
    monkeypatch.setattr("vmmoe_jax.inference.encoders.load_encoder", lambda name: HashEncoder())
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / f"{name}.de-en.tsv").write_text("".join(f"Satz {name} {n}\tline {name} {n}\n" for n in range(80)))
    (tmp_path / "book.txt").write_text("One. Two.")
    command = ("translate", "tiny", "--out", "out", *(f"--source={name}.de-en.tsv" for name in "ab"))

    assert "gives no pairs" in vmmoe(*command, "--source", "text:book.txt", fails=True)
    result = vmmoe(*command)
    assert result["data"]["documents"] == 160
    assert result["pairs"] == result["data"]["splits"]["validation"]["documents"]
    assert "retrieved from the training responses" in " ".join(translate.render(result).split())
    assert "began on other sources" in vmmoe(*command, "--source", "parallel:c.de-en.tsv", fails=True)
