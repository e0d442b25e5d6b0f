"""Small vec2text checkpoints with random weights, made by its own constructors and saved as the real ones are."""

import contextlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

from tests.stand_ins import t5_tokenizer
from vmmoe_jax.decoders.networks import vec2text

EMBEDDERS = {"jxm": "gtr_base", "ielab": "gtr_base_st"}


def build_t5(folder, *, width=32, layers=1):
    """Writes a stand-in for t5-small and returns its folder."""
    tokenizer = t5_tokenizer()
    shape = {"d_model": width, "d_kv": 16, "d_ff": 2 * width, "num_layers": layers, "num_heads": width // 16}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **shape)
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


@dataclass
class Family:
    folder: Path  # a valid --decoder
    inverter: torch.nn.Module
    corrector: torch.nn.Module

    def embed(self, texts):
        """vec2text's own vectors, in the family's space."""
        tokens = self.inverter.embedder_tokenizer(texts, padding=True, return_tensors="pt").to(self.inverter.device)
        with torch.no_grad():
            return self.inverter.call_embedding_model(tokens.input_ids, tokens.attention_mask)

    def reference(self):
        """What `invert_embeddings` takes, from vec2text's own `load_corrector`. This reseeds every generator."""
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), mock.patch("evaluate.load"):
            return vec2text.load_corrector(self.inverter, self.corrector)


def build_family(folder, family, *, gtr, t5):
    """jxm's layout is `.bin` shards. ielab's is safetensors, without tied copies and under the older key names."""
    config = {
        "model_name_or_path": str(t5),
        "embedder_model_name": EMBEDDERS[family],
        "embedder_model_api": None,
        "max_seq_length": 32,
        "num_repeat_tokens": 2,
        "embedder_no_grad": True,
        "embedder_fake_with_zeros": False,
        "embeddings_from_layer_n": None,
        "use_frozen_embeddings_as_input": True,
        "use_lora": False,
        "encoder_dropout_disabled": False,
        "decoder_dropout_disabled": False,
        "corrector_ignore_hypothesis_embedding": False,
    }
    whole = SentenceTransformer(str(gtr), device="cpu", model_kwargs={"dtype": torch.float32})
    embedder = whole if family == "ielab" else whole[0].auto_model.encoder
    # vec2text would fetch GTR from the hub by name.
    local = mock.patch("vec2text.models.inversion.load_embedder_and_tokenizer", lambda **_: (embedder, whole.tokenizer))
    with local, torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        inverter = vec2text.models.InversionModel(vec2text.models.config.InversionConfig(**config)).eval()
        corrector = vec2text.models.CorrectorEncoderModel(vec2text.models.config.InversionConfig(**config)).eval()
        for network in (inverter, corrector):
            _make_talkative(network)
    corrector.encoder_decoder.generation_config.length_penalty = 1.0

    for name, network in (("inverter", inverter), ("corrector", corrector)):
        (part := Path(folder, name)).mkdir(parents=True)
        (part / "config.json").write_text(json.dumps(config))
        (_save_bin_shards if family == "jxm" else _save_safetensors)(network, part)
    return Family(Path(folder), inverter, corrector)


@torch.no_grad()
def _make_talkative(network):
    """A random T5 repeats one token for ever, whatever it reads. This one listens to its input, and stops."""
    t5 = network.encoder_decoder
    t5.shared.weight.normal_(std=0.02)
    t5.shared.weight[t5.config.eos_token_id] *= 2
    for name, weight in network.named_parameters():
        if "embedding_transform" in name:
            weight *= 0 if name.endswith("bias") else 10
        elif name.startswith("encoder_decoder.decoder") and name.endswith("Attention.q.weight"):
            weight *= 3


def _save_bin_shards(network, folder):
    state = network.state_dict()
    files = {name: f"pytorch_model-0000{number % 2 + 1}-of-00002.bin" for number, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _save_safetensors(network, folder):
    weights = {name.replace("embedder.0.model.", "embedder.0.auto_model."): w for name, w in network.named_parameters()}
    save_file({name: weight.detach() for name, weight in weights.items()}, folder / "model.safetensors")
