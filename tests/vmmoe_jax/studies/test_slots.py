import json
import random
import shutil

import numpy as np
import pytest

from data_prep.dataset import Dataset
from data_prep.encoder import load_encoder
from data_prep.prepare import prepare
from data_prep.token_states import TokenStates
from tests.runs import contents
from tests.stand_ins import WORDS, build_gtr
from tests.synthetic import HashEncoder, ListSource, document, one_concept_a_passage
from vmmoe_jax.studies.slots.model import END, UNSEEN
from vmmoe_jax.studies.slots.study import accuracy

SETTINGS = """model.slots=4 model.slot_width=8 model.width=16 model.max_tokens=6 loss.negatives=8 train.rows=16
train.steps=300 train.learning_rate=0.02 train.validation_batches=1"""


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS.split()[:10], k=rng.choice([3, 4]))) for _ in range(count)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return build_gtr(tmp_path_factory.mktemp("gtr"), width=16)


@pytest.fixture(scope="module")
def command(base, tmp_path_factory):
    data = tmp_path_factory.mktemp("texts") / "data"
    documents = [document([*sentences(3, seed), "the " * (7 + seed % 20) + str(seed)]) for seed in range(200)]
    prepare([ListSource("words", documents)], data, HashEncoder(), split_document=one_concept_a_passage)
    return ["train-slots", "--data", data, "--encoder", base, *SETTINGS.split()]


@pytest.fixture(scope="module")
def trained(vmmoe, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "slots"
    return folder, vmmoe(*command, "--out", folder)


def test_held_out_texts_are_rebuilt_from_their_own_slots_alone(trained):
    folder, result = trained
    assert len(result["accuracy"]) == 4 and result["too_long"] > 0
    for scores in result["accuracy"].values():
        assert scores["tokens"] > 0.8 and scores["control"] < 0.3
    page = (folder / "report.html").read_text()
    assert "<svg" in page and result["samples"][0]["rebuilt"] in page


def test_a_trained_folder_is_an_encoder_and_a_decoder(vmmoe, trained, walks, tmp_path):
    folder, samples = trained[0], trained[1]["samples"]
    texts = [*(sample["text"] for sample in samples), *sentences(14, seed=1_000)]
    lines = [json.dumps({"text": "\n\n".join(texts[start : start + 2])}) for start in range(0, len(texts), 2)]
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    space = vmmoe("prepare", tmp_path / "text.jsonl", "--out", tmp_path / "data", "--encoder", folder)["space"]
    assert (space["width"], space["max_tokens"]) == (32, 6)
    assert vmmoe("search", tmp_path / "data", texts[3])["concepts"][0]["text"] == texts[3]
    np.save(tmp_path / "vectors.npy", Dataset(tmp_path / "data").vectors(0, len(texts)))
    decoded = vmmoe("decode", tmp_path / "vectors.npy", "--like", tmp_path / "data", "--decoder", folder)
    assert decoded["sentences"][: len(samples)] == [sample["rebuilt"] for sample in samples]
    assert np.mean(np.array(decoded["sentences"]) == texts) > 0.2 and not decoded["retrieved"]

    np.save(tmp_path / "other.npy", walks.vectors(0, 20))
    other = ["decode", tmp_path / "other.npy", "--like", walks.path, "--decoder", folder]
    assert "different spaces" in vmmoe(*other, fails=True)


def test_other_settings_and_damaged_weights_are_refused(vmmoe, command, trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "slots")
    before = contents(folder)
    assert "loss.cosine was 1.0" in vmmoe(*command, "--out", folder, "loss.cosine=2", fails=True)
    assert "finished slots" in vmmoe(*command, "--out", folder, "train.steps=400", fails=True)
    assert "unknown key" in vmmoe(*command, "--out", folder, "train.tag_dropout=0", fails=True)
    assert "is not a run" in vmmoe(*command, "--out", tmp_path, fails=True)
    assert contents(folder) == before
    (folder / "slots.safetensors").write_bytes(b"")
    assert "damaged" in vmmoe("search", command[2], "the a", "--encoder", folder, fails=True)


def test_token_states_leave_out_special_tokens_and_survive_a_cut_file(base, tmp_path):
    encoder, texts = load_encoder(str(base), max_tokens=6), ["the cat", "a dog saw it"]
    tokens, states = TokenStates(texts, encoder, tmp_path).read(np.array([1, 0]))
    assert encoder.detokenize([row[row >= 0].tolist() for row in tokens]) == texts[::-1]
    np.testing.assert_allclose(states[1], encoder.token_states(texts[:1]).states[0], atol=0.05)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-10])
    np.testing.assert_array_equal(TokenStates(texts, encoder, tmp_path).read(np.array([1, 0])).states, states)


def test_unseen_tokens_and_those_after_an_early_end_count_as_wrong():
    words = np.array([[1, 2, 3, END], [1, UNSEEN, END, END], [4, END, END, END]])
    written = np.array([[1, END, 3, END], [1, 5, END, END], [4, END, 7, 7]])
    assert accuracy(written, words, words != END, stops=True) == {"tokens": 3 / 6, "texts": 1 / 3}
    assert accuracy(written, words, words != END, stops=False)["tokens"] == 4 / 6
