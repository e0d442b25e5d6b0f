"""BERT and T5 sentence encoders in NumPy, for a few lines of text: importing PyTorch's takes seconds and 500 MB.

It takes only models whose every setting it knows, and whose weights and vocabulary have the space's revision.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import scipy.special
from jaxtyping import Float32, Int

from data_prep.errors import UserError, needs_extra
from data_prep.space import Space, revision_of
from vmmoe_jax.metrics import unit

with needs_extra("prep"):
    import huggingface_hub
    import tokenizers

States = Float32[np.ndarray, "tokens width"]
Weights = dict[str, np.ndarray]
Network = Callable[[Weights, dict[str, Any], list[int]], States]  # from the weights, config.json and a text's tokens


class NumpyEncoder:
    """Raises `LookupError` or `ValueError` for a model that it cannot stand in for."""

    def __init__(self, space: Space, folder: Path) -> None:
        def read(name: str) -> Any:
            return json.loads((folder / name).read_bytes())

        self.space, self._config = space, read("config.json")
        self._network, required = _NETWORKS[self._config["model_type"]]
        self._tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        settings, modules = self._config | read("sentence_bert_config.json"), read("modules.json")
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        lowers = getattr(self._tokenizer.normalizer, "lowercase", False)
        if not (
            all(settings.get(key, value) == value for key, value in (required | _PLAIN).items())
            and read("tokenizer_config.json").get("do_lower_case", self._network is _bert) == lowers
            and set(kinds) <= _MODULES
            and space.pooling in ("mean", "cls")
            and not (space.dense or space.prefix)
        ):
            raise ValueError("it has a setting that only PyTorch knows")
        stored: Weights = {}
        for module, kind in zip(modules, kinds, strict=True):
            if kind in ("Transformer", "Dense"):  # GTR's Dense is not applied, but is in the digest
                stored |= safetensors.numpy.load_file(folder / module["path"] / "model.safetensors")
        used = (name for name in stored if stored[name].dtype.kind == "f" and not name.startswith("pooler."))
        self._weights = {name: stored[name].astype(np.float32, copy=False) for name in used}
        if revision_of(self._weights.values(), self._tokenizer.get_vocab(), None) != space.revision:
            raise ValueError("it is not the space's encoder")
        self.encode(["A probe."])  # fails if the weights go by other names

    @classmethod
    def find(cls, space: Space) -> "NumpyEncoder | None":
        """From the hub's cache. It downloads nothing."""
        try:
            config = huggingface_hub.try_to_load_from_cache(space.encoder, "config.json")
            return cls(space, Path(config).parent) if isinstance(config, str) else None
        except Exception:  # the tokenizer raises no narrower type, and PyTorch's loader explains every fault
            return None

    def count_tokens(self, texts: Sequence[str]) -> Int[np.ndarray, " n"]:
        return np.array([len(self._tokens(text)) for text in texts], np.int64)

    def encode(self, texts: Sequence[str]) -> Float32[np.ndarray, "n width"]:
        vectors = np.empty((len(texts), self.space.width), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            if len(tokens := self._tokens(text)) > self.space.max_tokens:
                raise UserError(f"a text of {len(tokens)} tokens is over the budget of {self.space.max_tokens}")
            states = self._network(self._weights, self._config, tokens)
            vector[:] = states.mean(0) if self.space.pooling == "mean" else states[0]
        return unit(vectors) if self.space.normalized else vectors

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids


def _attention(query: States, key: States, value: States, heads: int, bias: np.ndarray | float = 0.0) -> States:
    query, key, value = (x.reshape(len(x), heads, -1).swapaxes(0, 1) for x in (query, key, value))
    return (scipy.special.softmax(query @ key.mT + bias, axis=-1) @ value).swapaxes(0, 1).reshape(query.shape[1], -1)


def _bert(weights: Weights, config: dict[str, Any], tokens: list[int]) -> States:
    def linear(name: str, x: States) -> States:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: States) -> States:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    words, places, kinds = (weights[f"embeddings.{of}_embeddings.weight"] for of in ("word", "position", "token_type"))
    x, heads = norm("embeddings", words[tokens] + places[: len(tokens)] + kinds[0]), config["num_attention_heads"]
    for layer in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
        query, key, value = (linear(f"{layer}.attention.self.{name}", x) for name in ("query", "key", "value"))
        mixed = _attention(query * (x.shape[1] // heads) ** -0.5, key, value, heads)
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", mixed))
        hidden = linear(f"{layer}.intermediate.dense", x)
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden * scipy.special.ndtr(hidden)))
    return x


def _t5(weights: Weights, config: dict[str, Any], tokens: list[int]) -> States:
    def linear(name: str, x: States) -> States:
        return x @ weights[f"{name}.weight"].T

    def norm(name: str, x: States) -> States:
        return weights[f"{name}.weight"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_epsilon"])

    # Relative positions: 16 buckets each way, of which 8 are exact and the rest reach 128 in equal ratios.
    offset = np.arange(len(tokens)) - np.arange(len(tokens))[:, None]
    far = (2 + np.log2(np.maximum(offset**2, 1))).astype(int).clip(max=15)
    buckets = 16 * (offset > 0) + np.where(abs(offset) < 8, abs(offset), far)
    bias = weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"].T[:, buckets]
    x = weights["shared.weight"][tokens]
    for layer in (f"encoder.block.{number}.layer" for number in range(config["num_layers"])):
        normed = norm(f"{layer}.0.layer_norm", x)
        query, key, value = (linear(f"{layer}.0.SelfAttention.{name}", normed) for name in "qkv")
        x = x + linear(f"{layer}.0.SelfAttention.o", _attention(query, key, value, config["num_heads"], bias))
        hidden = linear(f"{layer}.1.DenseReluDense.wi", norm(f"{layer}.1.layer_norm", x))
        x = x + linear(f"{layer}.1.DenseReluDense.wo", hidden.clip(min=0))
    return norm("encoder.final_layer_norm", x)


_MODULES = {"Transformer", "Pooling", "Dense", "Normalize"}
_PLAIN = {"do_lower_case": False, "is_decoder": False, "auto_map": None}
_NETWORKS: dict[str, tuple[Network, dict[str, Any]]] = {  # each with the settings that it takes for granted
    "bert": (_bert, {"hidden_act": "gelu", "position_embedding_type": "absolute"}),
    "t5": (
        _t5,
        {"feed_forward_proj": "relu", "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128},
    ),
}
