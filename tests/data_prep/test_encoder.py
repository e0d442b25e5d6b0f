import json
import pickle
import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding, Transformer
from transformers import BertConfig, BertModel, RobertaConfig, RobertaModel
from transformers.models.t5.modeling_t5 import T5DenseActDense

from data_prep import encoder as encoders
from data_prep.concepts import split_text
from data_prep.encoder import (
    DEFAULT_ENCODER,
    SMALL_ENCODER,
    batches_by_length,
    encoder_for,
    load_encoder,
    load_tokenizer,
)
from data_prep.errors import UserError
from tests.stand_ins import build_gtr, t5_tokenizer

TEXTS = ["The cat saw a little bird in the tree.", "One.", "She went to the river.", "x = {1}", "One day it was big."]


@pytest.fixture(autouse=True)
def plain_machine(tmp_path, monkeypatch):
    """Float32, which the comparisons need, and a cache of its own."""
    monkeypatch.setattr(encoders, "_has_bfloat16", lambda device: False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def gtr(tmp_path_factory):
    return str(build_gtr(tmp_path_factory.mktemp("models") / "tiny-gtr"))


@pytest.fixture(scope="module")
def loaded(gtr):
    return load_encoder(gtr)


def reference(location, **options):
    return SentenceTransformer(str(location), device="cpu", model_kwargs={"dtype": torch.float32}, **options)


def assert_counts_alike_without_weights(folder, encoder):
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    counter = load_tokenizer(str(folder))
    assert counter.count_tokens(TEXTS).tolist() == encoder.count_tokens(TEXTS).tolist()
    assert counter.space.max_tokens == encoder.space.max_tokens


def assert_is_the_raw_mean(location):
    encoder, model = load_encoder(location), reference(location)
    vectors = encoder.encode(TEXTS)
    means = [tokens.mean(0).numpy() for tokens in model.encode(TEXTS, output_value="token_embeddings")]
    np.testing.assert_allclose(vectors, means, atol=1e-5)
    finished = model[3](model[2]({"sentence_embedding": torch.from_numpy(vectors)}))["sentence_embedding"]
    np.testing.assert_allclose(finished.detach(), model.encode(TEXTS), atol=1e-5)
    space = encoder.space
    assert (space.pooling, space.dense, space.normalized, space.max_tokens) == ("mean", False, False, 32)
    assert (vectors.dtype, vectors.shape[1]) == (np.float32, space.width)


def test_gtr_is_stored_as_the_raw_mean_from_which_its_own_output_follows(gtr):
    assert_is_the_raw_mean(gtr)


def test_so_is_the_real_gtr():
    if not isinstance(huggingface_hub.try_to_load_from_cache(DEFAULT_ENCODER, "modules.json"), str):
        pytest.skip(f"{DEFAULT_ENCODER} is not in the Hugging Face cache")
    assert_is_the_raw_mean(DEFAULT_ENCODER)


def test_minilm_gives_what_its_own_encode_gives_and_nearly_that_in_bfloat16(monkeypatch):
    encoder = load_encoder("all-MiniLM-L6-v2")
    exact = reference(SMALL_ENCODER, local_files_only=True).encode(TEXTS)
    np.testing.assert_allclose(encoder.encode(TEXTS), exact, atol=1e-5)
    assert (encoder.space.encoder, encoder.space.max_tokens, encoder.space.normalized) == (SMALL_ENCODER, 256, True)
    monkeypatch.setattr(encoders, "_has_bfloat16", lambda device: True)
    rounded = encoder_for(encoder.space).encode(TEXTS)
    assert (rounded * exact).sum(axis=1).min() > 0.999 and np.abs(rounded - exact).max() > 1e-4


@pytest.mark.parametrize("kind", ["mean without the prompt", "last token", "static"])
def test_other_models_give_their_own_output_with_their_default_prompt(gtr, tmp_path, kind):
    modules = {
        "mean without the prompt": lambda: [Transformer(gtr, max_seq_length=64), Pooling(32, include_prompt=False)],
        "last token": lambda: [Transformer(gtr, max_seq_length=64), Pooling(32, "lasttoken")],
        "static": lambda: [StaticEmbedding(t5_tokenizer(), embedding_dim=8)],
    }[kind]()
    model = SentenceTransformer(modules=modules, prompts={"said": "he said "}, default_prompt_name="said", device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    encoder = load_encoder(str(tmp_path / "model"))
    np.testing.assert_allclose(encoder.encode(TEXTS), reference(tmp_path / "model").encode(TEXTS), atol=1e-5)
    assert encoder.count_tokens(["the cat"]).tolist() == [4 if kind == "static" else 5]
    assert encoder.space.max_tokens == (256 if kind == "static" else 64)
    assert encoder.encode_and_count(["the{"])[1].tolist() == [[2, 1]]
    assert_counts_alike_without_weights(tmp_path / "model", encoder)


def test_batching_changes_no_vector(loaded, monkeypatch):
    alone = np.concatenate([loaded.encode([text]) for text in TEXTS])
    monkeypatch.setattr(encoders, "BATCH_TOKENS", {"cpu": 30, "cuda": 30})
    np.testing.assert_allclose(loaded.encode(TEXTS), alone, atol=1e-5)
    assert loaded.encode([]).shape == (0, 32)


def test_a_model_that_reads_its_linear_layers_weights_works_too(gtr, loaded, monkeypatch):
    expected = loaded.encode(TEXTS)
    monkeypatch.setattr(T5DenseActDense, "forward", lambda self, states: self.wo(self.act(states @ self.wi.weight.T)))
    np.testing.assert_allclose(load_encoder(gtr).encode(TEXTS), expected, atol=1e-5)


def test_short_texts_are_not_tokenised_to_be_split_and_none_is_over_the_budget(gtr, monkeypatch):
    encoder = load_encoder(gtr, prefix="1 2: ")
    texts = [bit * times for bit in ("1", "1 ", "ab", "é", "\ufdfa") for times in range(1, 40)]
    counted = zip(texts, encoder.count_tokens(texts).tolist(), strict=True)
    assert not any(encoder.surely_fits(text, count - 1) for text, count in counted)
    quick, seen = split_text(long := "One. " + "1 " * 40, encoder), []
    monkeypatch.setattr(
        encoder, "count_tokens", lambda texts, real=encoder.count_tokens: seen.extend(texts) or real(texts)
    )
    assert split_text("One.", encoder) == ["One."] and not seen
    monkeypatch.setattr(encoder, "surely_fits", lambda *_: False)
    assert split_text(long, encoder) == quick


def test_batches_hold_similar_lengths_within_a_token_budget():
    assert list(batches_by_length(np.array([2, 50, 3, 10, 9, 2]), 20)) == [[1], [3, 4], [2, 0, 5]]


def test_t5_stays_in_float32_on_a_machine_with_bfloat16(gtr, loaded, monkeypatch):
    monkeypatch.setattr(encoders, "_has_bfloat16", lambda device: True)
    np.testing.assert_array_equal(load_encoder(gtr).encode(TEXTS), loaded.encode(TEXTS))


def test_an_overlong_text_is_counted_in_full_and_refused_until_it_is_split(gtr):
    encoder = load_encoder(gtr)
    assert encoder.count_tokens(["cat " * 31, "cat " * 900]).tolist() == [32, 901]
    with pytest.raises(UserError, match="33 tokens is over the encoder's budget of 32"):
        encoder.encode(["cat " * 31, "cat " * 32])
    assert len(encoder.encode(split_text("cat " * 32, encoder))) == 2


@pytest.mark.parametrize("budget", [0, 1, 513])
def test_a_budget_that_the_model_cannot_honour_is_refused(gtr, budget):
    with pytest.raises(UserError, match="budget of 5 to 512 tokens"):
        load_encoder(gtr, max_tokens=budget)


def test_a_copy_saved_another_way_is_the_same_space_and_other_weights_are_not(gtr, loaded, tmp_path):
    space = loaded.space
    reference(gtr).save(str(tmp_path / "float32"), create_model_card=False)
    assert load_encoder(str(tmp_path / "float32")).space == space
    with pytest.raises(UserError, match=r"different spaces: .*revision"):
        encoder_for(space, str(build_gtr(tmp_path / "other", seed=1)))


def test_a_space_holds_no_path_yet_finds_its_folder_on_this_machine(gtr, tmp_path):
    folder = shutil.copytree(gtr, tmp_path / "mine")
    space = load_encoder(str(folder), max_tokens=20).space
    assert space.encoder == "mine"
    assert encoder_for(space).space == space
    with pytest.raises(UserError, match="--encoder FOLDER"):
        encoder_for(replace(space, revision="made elsewhere"))
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--encoder FOLDER"):
        encoder_for(space)
    assert encoder_for(space, str(moved)).space == space


def test_loading_and_encoding_print_nothing(gtr, capfd, caplog):
    encoder = load_encoder(gtr)
    encoder.count_tokens(["cat " * 900])
    encoder.encode(TEXTS)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_a_default_that_cannot_be_downloaded_suggests_the_small_encoder(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route to host")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    with pytest.raises(UserError, match=f"no route to host.*--encoder {SMALL_ENCODER}"):
        load_encoder(DEFAULT_ENCODER)


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "2_Dense/model.safetensors"])
def test_a_folder_that_lacks_a_file_is_one_message(gtr, tmp_path, lost):
    folder = shutil.copytree(gtr, tmp_path / "broken")
    (folder / lost).unlink()
    with pytest.raises(UserError, match=r"cannot load the encoder .*broken [^\n]*$"):
        load_encoder(str(folder))


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        load_encoder(str(tmp_path / "missing"))


def test_a_models_own_code_is_never_run(gtr, tmp_path):
    folder = shutil.copytree(gtr, tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Module: pass\n")
    (folder / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]))
    with pytest.raises(UserError, match="cannot load the encoder"):
        load_encoder(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("lost", ["shared.weight", "encoder.block.1.layer.0.SelfAttention.q.weight"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(gtr, tmp_path, lost):
    folder = shutil.copytree(gtr, tmp_path / "partial")
    tensors = load_file(f"{gtr}/model.safetensors")
    del tensors[lost]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(UserError, match=f"checkpoint lacks .*{lost}"):
        load_encoder(str(folder))


def test_berts_unused_pooler_may_be_absent_and_so_may_modules_json(tmp_path):
    tokenizer = t5_tokenizer()
    config = BertConfig(vocab_size=len(tokenizer), hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    first, second = (load_encoder(str(tmp_path / "bert")) for _ in range(2))
    np.testing.assert_array_equal(first.encode(TEXTS), second.encode(TEXTS))
    assert_counts_alike_without_weights(tmp_path / "bert", first)


def test_unknown_tokens_are_counted_among_the_texts_own(loaded):
    _, counts = loaded.encode_and_count(["the cat", "the{cat"])
    assert counts.tolist() == [[2, 0], [4, 1]]


def test_a_prefix_belongs_to_the_space(gtr, loaded):
    plain, prefixed = loaded, load_encoder(gtr, prefix="the a: ")
    np.testing.assert_allclose(prefixed.encode(["cat"]), plain.encode(["the a: cat"]), atol=1e-6)
    np.testing.assert_array_equal(encoder_for(prefixed.space).encode(["cat"]), prefixed.encode(["cat"]))
    assert pickle.loads(pickle.dumps(prefixed.reload))().space == prefixed.space  # as a worker gets it
    with pytest.raises(UserError, match="prefix '' against 'the a: '"):
        plain.space.require_same(prefixed.space, ours="one", theirs="other")


def test_a_roberta_whose_tokenizer_states_no_limit_gets_the_budget_that_it_can_use(tmp_path):
    tokenizer, sizes = t5_tokenizer(), {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    tokenizer.model_max_length = int(1e30)
    tokenizer.save_pretrained(tmp_path)
    config = RobertaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=34, **sizes)
    RobertaModel(config).save_pretrained(tmp_path)
    encoder = load_encoder(str(tmp_path))
    assert encoder.space.max_tokens == load_tokenizer(str(tmp_path)).space.max_tokens == 32
    assert (
        encoder.count_tokens(["cat " * 30 + "cat"]) == 32 and np.isfinite(encoder.encode(["cat " * 30 + "cat"])).all()
    )
