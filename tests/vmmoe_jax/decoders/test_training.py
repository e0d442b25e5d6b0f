import dataclasses
import random
import shutil

import numpy as np
import pytest
import torch

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.prepare import prepare
from data_prep.splits import Split
from tests.stand_ins import WORDS
from tests.synthetic import HashEncoder, ListSource, TableEncoder, document, one_concept_a_passage
from tests.vec2text_stand_ins import build_t5
from vmmoe_jax.cli import main
from vmmoe_jax.decoders.base import DecoderRequest, open_decoder
from vmmoe_jax.decoders.learner import Learner
from vmmoe_jax.decoders.options import DecodeOptions
from vmmoe_jax.decoders.trained import DecoderRecord, read_weights, restore

pytestmark = pytest.mark.slow

CHOICES = [WORDS.split()[start : start + 3] for start in range(2, 17, 3)]


class WordEncoder(HashEncoder):
    """The sum of a text's words, which a small decoder learns to undo in seconds."""

    def __init__(self):
        self.space = TableEncoder({"": np.ones(16)}, "synthetic").space  # that of the `trained_run` fixture

    def encode(self, texts):
        return np.array([HashEncoder.encode(self, text.split()).sum(0) for text in texts])


def write_words(path, seed=0):
    rng = random.Random(seed)
    documents = [document([" ".join(map(rng.choice, CHOICES)) for _ in range(3)]) for _ in range(120)]
    prepare([ListSource("words", documents)], path, WordEncoder(), split_document=one_concept_a_passage)
    return Dataset(path)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return write_words(tmp_path_factory.mktemp("words") / "data")


@pytest.fixture(scope="module")
def command(words, tmp_path_factory):
    base = build_t5(tmp_path_factory.mktemp("t5"), width=64)
    return ["train-decoder", f"base={base}", "learning_rate=0.03", "batch_tokens=128", "slots=4", "--data", words.path]


@pytest.fixture(scope="module")
def trained(vmmoe, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "decoder"
    return folder, vmmoe(*command, "--out", folder, "steps=120")


def opened(folder, space, **options):
    options = DecodeOptions(**options)
    return open_decoder(DecoderRequest(str(folder), space, 1.0, None, None, options))


def test_a_decoder_learns_to_read_vectors_that_it_never_saw(trained, words):
    folder, result = trained
    ids = words.unseen_sample(Split.VALIDATION, 500)
    assert not set(words.texts(ids)) & set(words.texts(words.sample(Split.TRAIN, 10_000, seed=0)))
    assert result["validation"]["concepts"] == len(ids) > 5
    assert result["validation"]["true"]["rouge_l"] > 80 and result["validation"]["shuffled"]["rouge_l"] < 50
    assert {file.suffix for file in folder.rglob("[!.]*.*")} == {".json", ".safetensors"}


def test_scale_batches_beams_and_a_little_noise_change_next_to_nothing(trained, words):
    vectors = words.vectors(0, 20).astype(np.float32)
    texts = opened(trained[0], words.space).decode(vectors)
    assert opened(trained[0], words.space, batch_size=3).decode(vectors / 8) == texts
    noisy = vectors + 0.2 * vectors.std() * np.random.default_rng(0).normal(size=vectors.shape)
    assert np.mean(np.array(opened(trained[0], words.space, beam=2).decode(noisy)) == texts) >= 0.8


def test_the_quick_loss_is_vec2texts_own_gradients_included(trained, words):
    inverter, whiten = restore(trained[0], DecoderRecord.read(trained[0]), read_weights(trained[0]))
    learner = Learner(inverter, torch.ones(inverter.encoder_decoder.config.vocab_size, dtype=torch.bool))
    vectors, weight = whiten(words.vectors(0, 2)), inverter.embedding_transform[0].weight
    ours = learner.loss(vectors, [np.array([5, 9, 7, 1]), np.array([6, 1])])
    labels = torch.tensor([[5, 9, 7, 1], [6, 1, -100, -100]], device=inverter.device)
    theirs = inverter(None, None, labels=labels, frozen_embeddings=torch.tensor(vectors, device=inverter.device)).loss
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight)[0] for loss in (ours, theirs)), atol=1e-3, rtol=1e-3)


def test_training_cut_off_in_a_save_resumes_to_the_same_weights(vmmoe, command, tmp_path, monkeypatch):
    short = [*command, "steps=6", "checkpoint_every=2", "validation_concepts=1", "--out"]
    generator = torch.get_rng_state()
    assert vmmoe(*short, tmp_path / "whole")["validation"] is None and torch.equal(torch.get_rng_state(), generator)

    def write(path, content):
        if path.name == "model.safetensors" and path.exists():
            raise KeyboardInterrupt
        path.write_bytes(content)

    with monkeypatch.context() as patch:
        patch.setattr("vmmoe_jax.decoders.trained.write_atomically", write)
        assert main([*map(str, short), str(tmp_path / "cut")]) == 130
    assert read_weights(tmp_path / "cut")["step"] == 2
    vmmoe(*short, tmp_path / "cut")
    torch.testing.assert_close(read_weights(tmp_path / "cut"), read_weights(tmp_path / "whole"))
    assert [file.name for file in (tmp_path / "cut").glob("optimiser*")] == ["optimiser-6.safetensors"]


def test_a_flipped_bit_in_the_weights_is_noticed(trained, tmp_path):
    content = bytearray((trained[0] / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match="checksum is wrong"):
        read_weights(tmp_path)


def test_steps_may_grow_and_nothing_else_may_change(vmmoe, command, trained, tmp_path, capsys):
    again = [*command, "--out", shutil.copytree(trained[0], tmp_path / "copy")]
    assert "steps was 120, not 5" in vmmoe(*again, "steps=5", fails=True)
    assert "noise was 0.6" in vmmoe(*again, "steps=120", "noise=0", fails=True)
    other = write_words(tmp_path / "other", seed=1).path
    assert "another one" in vmmoe(*again, "steps=121", "--data", other, fails=True)
    assert main([*map(str, again), "steps=121"]) == 0 and "shuffled" in capsys.readouterr().out
    assert read_weights(tmp_path / "copy")["step"] == 121


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("stpes=1", "did you mean 'steps'"), ("base=3", "takes a name"), ("max_tokens=1", "fits in max_tokens=1")],
)
def test_a_wrong_setting_is_named(vmmoe, command, tmp_path, setting, cause):
    assert cause in vmmoe(*command, "--out", tmp_path, setting, fails=True)


def test_a_folder_in_use_is_left_alone_and_a_base_must_be_a_model(vmmoe, command, words, tmp_path):
    assert "already exists" in vmmoe(*command, "--out", words.path, fails=True)
    (theirs := tmp_path / "decoder.json").write_text("{}")
    assert "not written by VMMoE" in vmmoe(*command, "--out", tmp_path, fails=True) and theirs.read_text() == "{}"
    theirs.unlink()
    assert "cannot load the base model" in vmmoe(*command, "--out", tmp_path, f"base={words.path}", fails=True)


def test_another_space_and_damaged_weights_are_refused(trained, words, tmp_path):
    with pytest.raises(UserError, match="different spaces"):
        opened(trained[0], dataclasses.replace(words.space, revision="other"))
    weights = shutil.copytree(trained[0], tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot load"):
        opened(weights.parent, words.space)


def test_a_bundle_with_no_bank_writes_and_never_repeats(vmmoe, trained, trained_run, words, tmp_path, monkeypatch):
    monkeypatch.setattr("data_prep.encoder.encoder_for", lambda *_: WordEncoder())
    monkeypatch.setattr("data_prep.concepts.split_text", lambda text, _: [text])
    vmmoe("export", trained_run, "--out", tmp_path / "bundle")
    generate = ["generate", tmp_path / "bundle", words.texts(0)[0], "--decoder", trained[0], "--steps"]
    result = vmmoe(*generate, 8, "--no-stop")
    assert len({*result["opening"], *result["sentences"]}) == 9 and not result["retrieved"]
    assert vmmoe(*generate, 8, "--no-stop") == result
    monkeypatch.setattr(
        "vmmoe_jax.decoders.trained.first_guess", lambda _, rows, **__: ["a dog", "", "a " * 40, "a dog"]
    )
    assert vmmoe(*generate, 8)["sentences"] == ["a dog"]
    assert "nothing new" in vmmoe(*generate, 8, "--ending", words.texts(1)[0], fails=True)
