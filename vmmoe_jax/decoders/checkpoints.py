"""Reading vec2text's checkpoints for GTR, in each layout that they were published in."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import safetensors.torch
import torch
import transformers
from jaxtyping import Float32, Int
from torch import nn

from data_prep.errors import UserError
from vmmoe_jax.decoders.networks import (
    CorrectorEncoderModel,
    InversionModel,
    fill,
    hollow_corrector,
    hollow_inverter,
    loading,
    t5_parts,
    vec2text,
)

RAW, DENSE = "gtr_base", "gtr_base_st"  # vec2text's names for GTR's two spaces

_SAFETENSORS, _BIN = "model*.safetensors", "pytorch_model*.bin"
_EMBEDDER_KEYS = {
    r"^embedder\.0\.(auto_)?model\.": "embedder.t5.",
    r"^embedder\.2\.linear\.": "embedder.dense.",
    r"^embedder\.(?=block|embed_tokens|final_layer_norm)": "embedder.t5.encoder.",
}


class GtrEmbedder(nn.Module):
    """The encoder that an inverter carries, with the two steps of its vector apart."""

    def __init__(self, weights: dict[str, torch.Tensor], *, vocabulary: int, dense: bool) -> None:
        super().__init__()
        # Its shape is read off its weights, so the checkpoint alone says what it is.
        block = "embedder.t5.encoder.block.0.layer."
        buckets, heads = weights[block + "0.SelfAttention.relative_attention_bias.weight"].shape
        hidden, self.width = weights[block + "1.DenseReluDense.wi.weight"].shape
        config = transformers.T5Config(
            vocab_size=vocabulary,
            d_model=self.width,
            d_ff=hidden,
            d_kv=len(weights[block + "0.SelfAttention.q.weight"]) // heads,
            num_heads=heads,
            num_layers=sum(name.startswith("embedder.") and name.endswith(".wi.weight") for name in weights),
            relative_attention_num_buckets=buckets,
        )
        with torch.device("meta"):
            self.t5 = transformers.T5EncoderModel(config)
            self.dense = nn.Linear(self.width, self.width, bias=False) if dense else None

    def mean(
        self, input_ids: Int[torch.Tensor, "n tokens"], attention_mask: Int[torch.Tensor, "n tokens"]
    ) -> Float32[torch.Tensor, "n width"]:
        hidden = self.t5(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return vec2text.models.model_utils.mean_pool(hidden, attention_mask)

    def convert(self, mean: Float32[torch.Tensor, "n width"]) -> Float32[torch.Tensor, "n width"]:
        """From the raw mean to the space that the inverter reads."""
        return mean if self.dense is None else nn.functional.normalize(self.dense(mean))

    def forward(self, **tokens: torch.Tensor) -> SimpleNamespace:
        return SimpleNamespace(pooler_output=self.convert(self.mean(**tokens)))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    embedder: str
    base: str
    slots: int
    max_tokens: int

    @classmethod
    def open(cls, location: str | Path) -> "Checkpoint":
        """A folder, or a name on the hub. Reads the config alone."""
        with loading(f"the vec2text checkpoint {location}"):
            if isinstance(folder := location, str):
                folder = huggingface_hub.snapshot_download(folder, allow_patterns=["config.json", _SAFETENSORS, _BIN])
            config = json.loads(Path(folder, "config.json").read_bytes())
            embedder = config.get("embedder_model_api") or config["embedder_model_name"]
            if embedder not in (RAW, DENSE):
                raise UserError(f"{location} inverts {embedder}, not GTR: `vmmoe train-decoder` serves other encoders")
            slots, max_tokens = int(config["num_repeat_tokens"]), int(config["max_seq_length"])
            return cls(str(location), Path(folder), embedder, config["model_name_or_path"], slots, max_tokens)

    def inverter(self) -> InversionModel:
        with loading(f"{self.name} as an inverter"):
            (t5, tokenizer), weights = t5_parts(self.base), self._weights()
            embedder = GtrEmbedder(weights, vocabulary=t5.vocab_size, dense=self.embedder == DENSE)
            inverter = hollow_inverter(t5, tokenizer, width=embedder.width, slots=self.slots, embedder=embedder)
            fill(inverter, weights)
        return inverter

    def corrector(self) -> CorrectorEncoderModel:
        with loading(f"{self.name} as a corrector"):
            corrector = hollow_corrector(t5_parts(self.base)[0], slots=self.slots, max_tokens=self.max_tokens)
            fill(corrector, self._weights())
        return corrector

    def _weights(self) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = {}
        for shard in sorted(self.folder.glob(_SAFETENSORS)) or sorted(self.folder.glob(_BIN)):
            if shard.suffix == ".safetensors":
                weights |= safetensors.torch.load_file(shard)
            else:
                weights |= torch.load(shard, map_location="cpu", weights_only=True)
        if not weights:
            raise ValueError(f"it has no {_SAFETENSORS} or {_BIN}")
        for old, new in _EMBEDDER_KEYS.items():
            weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
        return weights
