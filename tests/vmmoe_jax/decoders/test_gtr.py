import dataclasses
import json
import os
import random
import shutil
import socket

import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import T5ForConditionalGeneration

from data_prep.encoder import DEFAULT_ENCODER, load_encoder
from data_prep.errors import UserError
from tests.stand_ins import WORDS, build_gtr
from tests.vec2text_stand_ins import EMBEDDERS, build_family, build_t5
from vmmoe_jax.decoders.base import DecoderRequest, open_decoder
from vmmoe_jax.decoders.gtr import restore_scale
from vmmoe_jax.decoders.networks import vec2text
from vmmoe_jax.decoders.options import PUBLISHED, DecodeOptions
from vmmoe_jax.decoders.overlap import rouge_l

pytestmark = pytest.mark.filterwarnings("ignore:The `get_sentence_embedding_dimension`")  # from vec2text itself

TEXTS = [" ".join(random.Random(seed).sample(WORDS.split(), 3 + seed)) for seed in range(6)]


@pytest.fixture(scope="module")
def gtr(tmp_path_factory):
    return build_gtr(tmp_path_factory.mktemp("gtr"), width=768)


@pytest.fixture(scope="module")
def encoder(gtr):
    """In float32 on every machine, since a random decoder turns any rounding into another text."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data_prep.encoder._has_bfloat16", lambda _: False)
        return load_encoder(str(gtr))


@pytest.fixture(scope="module")
def families(gtr, tmp_path_factory):
    t5 = build_t5(tmp_path_factory.mktemp("t5"))
    return {name: build_family(tmp_path_factory.mktemp(name), name, gtr=gtr, t5=t5) for name in EMBEDDERS}


@pytest.fixture(autouse=True)
def terse_stand_ins(request, monkeypatch):
    """A random model may never stop, so every length limit is scaled down, vec2text's and ours alike."""
    generate = T5ForConditionalGeneration.generate

    def shorter(model, *, max_length, **options):
        return generate(model, max_length=max_length // 8, **options)

    if "families" in request.fixturenames:
        monkeypatch.setattr(T5ForConditionalGeneration, "generate", shorter)


@pytest.fixture
def copy(families, tmp_path):
    return shutil.copytree(families["jxm"].folder, tmp_path / "copy")


def opened(name, encoder, *, space=None, texts=TEXTS, **options):
    norm = float(np.linalg.norm(encoder.encode(texts), axis=1).mean())
    space, options = space or encoder.space, DecodeOptions(**options)
    return open_decoder(DecoderRequest(str(name), space, norm, lambda: encoder, None, options))


@pytest.mark.parametrize("name", EMBEDDERS)
def test_raw_vectors_give_the_strings_that_vec2text_gives_in_the_familys_own_space(families, encoder, name):
    family, results = families[name], []
    reference = family.reference()
    for rounds, beam, batch_size in ((0, 1, 4), (3, 1, 64), (2, 2, 64)):
        expected = vec2text.invert_embeddings(family.embed(TEXTS), reference, rounds or None, beam if beam > 1 else 0)
        decoder = opened(family.folder, encoder, rounds=rounds, beam=beam, batch_size=batch_size)
        assert decoder.decode(encoder.encode(TEXTS)) == expected
        results.append(tuple(expected))
    assert len(set(results)) == 3 and all(len(set(texts)) > 2 for texts in results), "the stand-in must not be deaf"


def test_a_guess_that_has_settled_leaves_the_batch_and_keeps_its_place(families, encoder, monkeypatch):
    """The corrector is scripted: each guess grows by a word a round, up to a length that its vector decides."""
    vectors, sizes = encoder.encode(TEXTS), []
    goals = dict(zip(vectors[:, 0].tolist(), [4, 1, 6, 2, 1, 3], strict=True))

    def correct(_, inputs, search):
        sizes.append(len(inputs["frozen_embeddings"]))
        lengths = (inputs["hypothesis_input_ids"] == 4).sum(1).tolist()
        rows = zip(lengths, inputs["frozen_embeddings"][:, 0].tolist(), strict=True)
        guesses = [torch.tensor([0, *[4] * min(length + 1, goals[key]), 1]) for length, key in rows]
        return torch.nn.utils.rnn.pad_sequence(guesses, batch_first=True)

    monkeypatch.setattr(vec2text.models.CorrectorEncoderModel, "generate", correct)
    texts = opened(families["jxm"].folder, encoder, rounds=50).decode(vectors)
    assert [text.split() for text in texts] == [["the"] * goal for goal in goals.values()]
    assert sizes == [6, 6, 4, 3, 2, 1, 1]


def test_real_vectors_keep_their_length_and_others_get_the_typical_one(families, encoder):
    real = encoder.encode(TEXTS)
    lengths = np.linalg.norm(real, axis=1, keepdims=True)
    np.testing.assert_array_equal(restore_scale(real, lengths.mean()), real)
    for lost in (real / lengths, (real / lengths).astype(np.float16), 0.3 * real, 1e30 * real):
        np.testing.assert_allclose(restore_scale(lost, lengths.mean()), real / lengths * lengths.mean(), atol=5e-3)
    np.testing.assert_allclose(np.linalg.norm(restore_scale(real / lengths, 1.2), axis=1), 1.2, rtol=1e-5)
    decoder = opened(families["jxm"].folder, encoder, rounds=0)
    assert decoder.decode(real / lengths) == decoder.decode(real / lengths * lengths.mean())


def test_decoding_leaves_no_file_draws_no_random_number_and_needs_no_network(families, encoder, tmp_path, monkeypatch):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), dict(os.environ)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked up a host"))
    torch.rand(1)
    before = states()
    opened(families["ielab"].folder, encoder, rounds=1, beam=2).decode(encoder.encode(TEXTS[:1]))
    assert states() == before and not list(tmp_path.iterdir())


def test_a_familys_name_stands_for_its_two_checkpoints_on_the_hub(families, encoder, monkeypatch):
    folder = families["ielab"].folder
    hub = {PUBLISHED["ielab"].inverter: folder / "inverter", PUBLISHED["ielab"].corrector: folder / "corrector"}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: str(hub[name]))
    vectors = encoder.encode(TEXTS[:2])
    assert opened("ielab", encoder, rounds=1).decode(vectors) == opened(folder, encoder, rounds=1).decode(vectors)


def test_bad_vectors_are_refused(families, encoder):
    decoder = opened(families["jxm"].folder, encoder, rounds=0)
    for shape, value, cause in (((1, 768), np.nan, "NaN"), ((1, 384), 1, r"\[n, 768\]"), ((1, 768), 0, "zeros")):
        with pytest.raises(UserError, match=cause):
            decoder.decode(np.full(shape, value))


def test_vectors_of_another_encoder_are_refused(families, encoder, tmp_path):
    with pytest.raises(UserError, match="different vectors for the same sentence"):
        opened(families["ielab"].folder, load_encoder(str(build_gtr(tmp_path, width=768, seed=1))))
    for change, cause in (({"width": 384}, "train-decoder"), ({"normalized": True}, "raw"), ({"max_tokens": 64}, "64")):
        with pytest.raises(UserError, match=cause):
            opened(families["jxm"].folder, encoder, space=dataclasses.replace(encoder.space, **change))


@pytest.mark.parametrize(
    ("part", "stand_in", "cause"),
    [("corrector", "ielab/corrector", "do not belong together"), ("corrector", "jxm/inverter", "as a corrector")],
)
def test_parts_that_do_not_belong_together_are_refused(families, encoder, copy, part, stand_in, cause):
    family, its_part = stand_in.split("/")
    shutil.rmtree(copy / part)
    shutil.copytree(families[family].folder / its_part, copy / part)
    with pytest.raises(UserError, match=cause):
        opened(copy, encoder)


def test_a_missing_shard_is_refused_and_a_corrector_is_needed_only_to_correct(encoder, copy):
    next((copy / "corrector").glob("*.bin")).unlink()
    with pytest.raises(UserError, match="lacks a weight"):
        opened(copy, encoder)
    shutil.rmtree(copy / "corrector")
    assert len(opened(copy, encoder, rounds=0).decode(encoder.encode(TEXTS[:2]))) == 2


def test_a_checkpoint_can_neither_hold_objects_nor_call_an_api(encoder, copy):
    torch.save({"weight": random.Random()}, next((copy / "inverter").glob("*.bin")))
    with pytest.raises(UserError, match="Weights only"):
        opened(copy, encoder)
    config = copy / "inverter/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"embedder_model_api": "text-embedding-ada-002"}))
    with pytest.raises(UserError, match="ada-002, not GTR"):
        opened(copy, encoder)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [("jmx", {}, "unknown decoder"), ("jxm", {"beam": 0}, "beam takes"), ("jxm", {"rounds": -1}, "rounds takes")],
)
def test_a_wrong_name_or_option_is_refused(encoder, name, options, cause):
    with pytest.raises(UserError, match=cause):
        opened(name, encoder, **options)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_checkpoints_recover_a_sentence(name):
    for model in (DEFAULT_ENCODER, *PUBLISHED[name]):
        if not isinstance(huggingface_hub.try_to_load_from_cache(model, "config.json"), str):
            pytest.skip(f"{model} is not in the Hugging Face cache: use --decoder {name} once to download it")
    texts = ["The river flows north through the old town.", "She won the prize for physics in 1903."]
    encoder = load_encoder(DEFAULT_ENCODER)
    assert rouge_l(opened(name, encoder, texts=texts, beam=2).decode(encoder.encode(texts)), texts) > 70
