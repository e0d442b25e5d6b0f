"""The part of a sentence-transformers model that needs no weights: its tokens and its budget."""

import json
import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import Int

from data_prep.errors import UserError, needs_extra
from data_prep.space import Space

with needs_extra("prep"):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

GTR_LAYOUT = ["Transformer", "Pooling", "Dense", "Normalize"]
GTR_TOKENS = 32  # the length that vec2text's inverters were trained on
STATIC_TOKENS = 256  # for models that have no limit of their own


class SentenceTokenizer:
    """A `TokenCounter`. Its space lacks the revision and the width, which only the weights can tell."""

    def __init__(self, model: SentenceTransformer, name: str, max_tokens: int | None, prefix: str) -> None:
        layout = [type(module).__name__ for module in model]
        if layout[0] not in ("Transformer", "StaticEmbedding"):
            raise UserError(f"the encoder {name} starts with a {layout[0]} module, whose tokens cannot be counted")
        self._model = model.eval()
        self._is_static = layout[0] == "StaticEmbedding"
        self._prompt = prefix or model.prompts.get(model.default_prompt_name) or None
        pooling = next((module.pooling_mode for module in model if hasattr(module, "pooling_mode")), "mean")
        is_gtr = layout == GTR_LAYOUT and pooling == "mean" and model[0].auto_model.config.model_type == "t5"
        # One of vec2text's families reads GTR's raw mean. The other's space follows from it, but not the reverse.
        self._modules = list(model)[: 2 if is_gtr else None]
        applied = layout[: len(self._modules)]
        if self._is_static:
            model.tokenizer.no_truncation()
            vocabulary = json.loads(model.tokenizer.to_str())["model"]
            self._unknown = vocabulary.get("unk_id", model.tokenizer.token_to_id(vocabulary.get("unk_token") or ""))
        else:
            model[0].unpad_inputs = False
            self._unknown = model.tokenizer.unk_token_id

        self._frame = self._tokenize([""])["input_ids"][0]  # the prompt and the special tokens
        fewest = len(self._frame) + 4
        most = STATIC_TOKENS if self._is_static else _most_tokens(model)
        if max_tokens is not None and not fewest <= max_tokens <= most:
            raise UserError(f"the encoder {name} takes a budget of {fewest} to {most} tokens, not {max_tokens}")
        self.space = Space(
            encoder=name,
            revision="",
            pooling=pooling if isinstance(pooling, str) else "+".join(pooling),
            dense="Dense" in applied,
            normalized=applied[-1] == "Normalize",
            max_tokens=max_tokens or (min(GTR_TOKENS, most) if is_gtr else most),
            width=0,
            prefix=prefix,
        )

    def count_tokens(self, texts: Sequence[str]) -> Int[np.ndarray, " n"]:
        return lengths_of(self._tokenize(texts))

    def surely_fits(self, text: str, budget: int) -> bool:
        """At worst an ASCII character is a word's mark and a token. Others can be normalised into many."""
        prompted = (self._prompt or "") + text
        return prompted.isascii() and len(self._frame) + 2 * len(prompted) <= budget

    def detokenize(self, tokens: Sequence[Sequence[int]]) -> list[str]:
        return [self._model.tokenizer.decode(ids, clean_up_tokenization_spaces=True) for ids in tokens]

    def _own_span(self, ids: list[int]) -> slice:
        """A text's place among its prompt and special tokens."""
        before = _shared_start(ids, self._frame)
        after = _shared_start(ids[before:][::-1], self._frame[before:][::-1])
        return slice(before, len(ids) - after)

    def _tokenize(self, texts: Sequence[str]) -> dict[str, Any]:
        """The model's inputs, prompt included, as lists that are neither cut nor padded."""
        if not len(texts):
            return {"input_ids": []}
        if self._is_static:
            prompted = [(self._prompt or "") + text for text in texts]
            encodings = self._model.tokenizer.encode_batch(prompted, add_special_tokens=False)
            return {"input_ids": [encoding.ids for encoding in encodings]}
        as_lists = {
            "text": {"padding": False, "truncation": False, "verbose": False},
            "common": {"return_tensors": None},
        }
        return dict(self._model[0].preprocess(list(texts), prompt=self._prompt, processing_kwargs=as_lists))

    def _own_and_unknown(self, tokens: dict[str, Any]) -> Int[np.ndarray, "n 2"]:
        counts = np.array([(len(ids), ids.count(self._unknown)) for ids in (self._frame, *tokens["input_ids"])])
        return (counts[1:] - counts[0]).clip(min=0)


def _most_tokens(model: SentenceTransformer) -> int:
    """RoBERTa and MPNet count positions on from their padding's id, so they have fewer than their table has rows."""
    table: Any = getattr(getattr(model.transformers_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is None:
        return model.max_seq_length
    return min(model.max_seq_length, table.num_embeddings - table.padding_idx - 1)


def _shared_start(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def lengths_of(tokens: dict[str, Any]) -> Int[np.ndarray, " n"]:
    return np.array([len(ids) for ids in tokens["input_ids"]], np.int64)


class WeightlessModel(SentenceTransformer):
    """Read by the library's own code, so that it tokenises as the whole model does. No weight is fetched or read."""

    def _load_module_class_from_ref(self, *args: Any, **kwargs: Any) -> type:
        return _weightless(super()._load_module_class_from_ref(*args, **kwargs))

    def _load_default_modules(self, location: str, *_: Any, **__: Any) -> Any:
        """For a folder of plain transformers, which has no modules.json."""
        return [_weightless(Transformer)(location)], {}


def _weightless(module: type) -> type:
    return type(module.__name__, (_WeightlessModule, module), {})


class _WeightlessModule:
    def _load_model(self, _location: str, _task: str, config: Any, *_: Any, **__: Any) -> Any:
        with torch.device("meta"):
            return transformers.AutoModel.from_config(config, trust_remote_code=False)

    @classmethod
    def load_torch_weights(cls, *_: Any, model: Any = None, **__: Any) -> Any:
        """A module either passes itself to be filled, or is a static embedding that asks for its table."""
        return {"embedding.weight": torch.empty(1, 1)} if model is None else model
