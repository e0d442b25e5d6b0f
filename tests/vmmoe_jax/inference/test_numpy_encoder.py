import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from transformers import BertConfig, BertModel, BertTokenizer

from data_prep import encoder as encoders
from data_prep.errors import UserError
from tests.stand_ins import WORDS, build_gtr
from vmmoe_jax.inference.encoders import light_encoder

TEXTS = ["One.", " The cat saw a  Bird, x = {é}\n", "the little dog went to the river " * 20]


def build_bert(folder, pooling):
    vocabulary = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS.lower().split()])
    BertTokenizer(vocab={token: number for number, token in enumerate(vocabulary)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = BertModel(BertConfig(vocab_size=len(vocabulary), **sizes))
        for weight in model.parameters():  # biases and norms too
            torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(folder)
    modules = [Transformer(str(folder)), Pooling(16, pooling), Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("kind", ["gtr", "mean", "cls"])
def test_it_equals_pytorchs_encoder_or_stands_aside(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_has_bfloat16", lambda device: False)
    folder = str(build_gtr(tmp_path) if kind == "gtr" else build_bert(tmp_path, kind))
    full = encoders.load_encoder(folder, max_tokens=200)
    assert light_encoder(full.space) is None
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda name, file: str(tmp_path / file))
    light = light_encoder(full.space)
    np.testing.assert_array_equal(light.count_tokens(TEXTS), full.count_tokens(TEXTS))
    np.testing.assert_allclose(light.encode(TEXTS), full.encode(TEXTS), atol=1e-5)
    with pytest.raises(UserError, match="budget"):
        light.encode(["the " * 200])

    for other in ({"revision": "other weights"}, {"dense": True}, {"prefix": "query: "}, {"pooling": "max"}):
        assert light_encoder(replace(full.space, **other)) is None
    assert light_encoder(full.space, folder) is None
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_act": "relu", "feed_forward_proj": "gelu"}))
    assert light_encoder(full.space) is None
