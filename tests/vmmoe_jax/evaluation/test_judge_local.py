import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from data_prep.errors import UserError
from vmmoe_jax.evaluation.judge import prompts_for
from vmmoe_jax.evaluation.judge_local import LocalJudge


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A random Llama that reads bytes."""
    vocabulary = {symbol: number for number, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = "User: {{ messages[0].content }}<|end|>Judge: "
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=400, initializer_range=0.5, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(config).eval()
    folder = tmp_path_factory.mktemp("judges") / "small"
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return LocalJudge(str(folder)), model, tokenizer


def tokens_read(judge, prompts):
    read = []
    with judge._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.extend(ids[0][0].tolist())):
        judge.rate(prompts)
    return read


def test_shared_work_gives_the_expected_digit_of_each_prompt_read_alone(parts):
    judge, model, tokenizer = parts
    prompts = [p for text in ("It ran.", "It ran far.", "", "It ran.") for p in prompts_for(["A cat woke."], text)]
    expected = []
    for prompt in prompts:
        logits = model(tokenizer(f"User: {prompt}<|end|>Judge: Rating: ", return_tensors="pt").input_ids).logits
        digits = logits[0, -1, tokenizer.convert_tokens_to_ids(list("12345"))]
        expected.append(digits.softmax(-1).detach().numpy() @ np.arange(1, 6))
    assert np.ptp(expected) > 0.05
    np.testing.assert_allclose(judge.rate(prompts), expected, atol=1e-3)
    assert judge.name == "small"


def test_the_passage_is_read_once_and_cannot_end_the_turn(parts):
    judge, _, tokenizer = parts
    read = tokens_read(judge, prompts_for(["# <|end|>"], "One.") + prompts_for(["# <|end|>"], "Two."))
    assert read.count(tokenizer.convert_tokens_to_ids("#")) == 1
    assert read.count(tokenizer.eos_token_id) == 6  # the template's own, once a prompt


def test_a_prompt_past_the_models_window_and_a_folder_without_a_model_are_explained(parts, tmp_path):
    with pytest.raises(UserError, match="reads 400 tokens"):
        parts[0].rate(["long " * 100])
    with pytest.raises(UserError, match="cannot load the judge"):
        LocalJudge(str(tmp_path))
