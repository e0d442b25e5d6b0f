"""Concepts to vectors, with any sentence-transformers model."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32, Int

from data_prep import cpu
from data_prep.errors import UserError, needs_extra
from data_prep.files import user_cache, write_atomically
from data_prep.space import Space, TokenCounter, revision_of
from data_prep.token_states import PADDING, Texts
from data_prep.tokenizer import SentenceTokenizer, WeightlessModel, lengths_of

with needs_extra("prep"):
    import huggingface_hub
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

DEFAULT_ENCODER = "sentence-transformers/gtr-t5-base"
SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_TOKENS = {"cpu": cpu.BATCH_TOKENS, "cuda": 32_768}  # padding included


def load_encoder(name_or_folder: str, *, max_tokens: int | None = None, prefix: str = "") -> "SentenceEncoder":
    """A model from the Hugging Face hub or a folder. `max_tokens` and `prefix` replace its budget and its prompt."""
    with _quiet():
        model, name, folder = _load(name_or_folder, weights=True)
        encoder = SentenceEncoder(model, name, max_tokens, prefix, location=str(folder or name))
    if folder:
        remember(encoder.space, folder)
    return encoder


def load_tokenizer(name_or_folder: str, *, max_tokens: int | None = None, prefix: str = "") -> TokenCounter:
    """Counts as `load_encoder` would, but neither reads nor downloads the weights."""
    with _quiet():
        model, name, _ = _load(name_or_folder, weights=False)
        return SentenceTokenizer(model, name, max_tokens, prefix)


def encoder_for(space: Space, location: str | None = None) -> "SentenceEncoder":
    """The encoder that makes vectors of a recorded space. `location` says where it is, if the user knows better."""
    location = location or locate(space)
    encoder = load_encoder(location, max_tokens=space.max_tokens, prefix=space.prefix)
    space.require_same(encoder.space, ours="the stored vectors", theirs=f"the encoder {location}")
    return encoder


def locate(space: Space) -> str:
    """The name or folder of a recorded space's encoder."""
    if location := _recall(space) or (space.encoder if "/" in space.encoder else None):
        return location
    raise UserError(f"these vectors came from an encoder in a folder named {space.encoder}: pass --encoder FOLDER")


class SentenceEncoder(SentenceTokenizer):
    """Runs a model's own modules, on batches of similar length."""

    def __init__(
        self, model: SentenceTransformer, name: str, max_tokens: int | None, prefix: str, *, location: str
    ) -> None:
        super().__init__(model, name, max_tokens, prefix)
        self.reload = partial(load_encoder, location, max_tokens=max_tokens, prefix=prefix)
        revision = _revision(model, self._prompt)  # of the weights as stored, before they are rounded
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.gpus = torch.cuda.device_count() if self._device.type == "cuda" else 0
        model.to(self._device)
        self.uses_bfloat16 = _has_bfloat16(self._device) and not self._is_static and _bears_bfloat16(model)
        if self._device.type == "cpu" and not self._is_static:
            cpu.speed_up(model.transformers_model, torch.bfloat16 if self.uses_bfloat16 else torch.float32)
        if self.uses_bfloat16:
            for weight in model[0].parameters():  # not the buffers: rotary frequencies need their precision
                weight.data = weight.data.bfloat16()
        probe = self._tokenize(["A probe."])
        try:
            width = self._embed(probe, [0]).shape[1]
        except RuntimeError:  # from a packed weight, or else it comes again
            cpu.unpack(model)
            width = self._embed(probe, [0]).shape[1]
        self.space = replace(self.space, revision=revision, width=width)

    def encode(self, texts: Sequence[str]) -> Float32[np.ndarray, "n width"]:
        return self.encode_and_count(texts)[0]

    def encode_and_count(self, texts: Sequence[str]) -> tuple[Float32[np.ndarray, "n width"], Int[np.ndarray, "n 2"]]:
        tokens, batches = self._batched(texts)
        vectors = np.empty((len(texts), self.space.width), np.float32)
        each = cpu.map_over_cores if self._device.type == "cpu" else map
        for rows, embedded in zip(batches, each(partial(self._embed, tokens), batches), strict=True):
            vectors[rows] = embedded
        return vectors, self._own_and_unknown(tokens)

    def token_states(self, texts: Sequence[str]) -> Texts:
        tokens, batches = self._batched(texts)
        shape = len(texts), self.space.max_tokens
        width = self._first_module(self._tokenize(["A probe."]), [0])["token_embeddings"].shape[-1]
        result = Texts(np.full(shape, PADDING, np.int32), np.zeros((*shape, width), np.float16))
        for rows in batches:
            features = self._first_module(tokens, rows)
            padded, real = features["token_embeddings"].half().cpu(), features["attention_mask"].bool().cpu()
            for row, states, cells in zip(rows, padded.numpy(), real.numpy(), strict=True):
                own = self._own_span(ids := tokens["input_ids"][row])
                result.tokens[row, : len(ids[own])], result.states[row, : len(ids[own])] = ids[own], states[cells][own]
        return result

    def token_embeddings(self) -> Float32[np.ndarray, "vocabulary embedding_width"]:
        if self._is_static:
            raise UserError(f"the encoder {self.space.encoder} has no token states: choose a transformers model")
        return self._model.transformers_model.get_input_embeddings().weight.detach().float().cpu().numpy()

    def _batched(self, texts: Sequence[str]) -> tuple[dict[str, Any], list[list[int]]]:
        tokens = self._tokenize(texts)
        lengths = lengths_of(tokens)
        if (overlong := np.flatnonzero(lengths > self.space.max_tokens)).size:
            raise UserError(
                f"a text of {lengths[overlong[0]]} tokens is over the encoder's budget of {self.space.max_tokens}, "
                f"so split it into concepts first: {texts[int(overlong[0])][:60]!r}"
            )
        return tokens, list(batches_by_length(lengths, BATCH_TOKENS[self._device.type]))

    @torch.inference_mode()
    def _first_module(self, tokens: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
        chosen = {key: [value[row] for row in rows] for key, value in tokens.items() if isinstance(value, list)}
        if self._is_static:
            offsets = np.cumsum([0, *lengths_of(chosen)[:-1]])
            arrays = {"input_ids": np.concatenate(chosen["input_ids"]).astype(np.int64), "offsets": offsets}
        else:
            arrays = self._model.tokenizer.pad(chosen, return_tensors="np", verbose=False)
        features = tokens | {key: torch.from_numpy(array).to(self._device) for key, array in arrays.items()}
        return self._modules[0](features)

    @torch.inference_mode()
    def _embed(self, tokens: dict[str, Any], rows: Sequence[int]) -> Float32[np.ndarray, "rows width"]:
        features = self._first_module(tokens, rows)
        for key in features.keys() & {"token_embeddings", "sentence_embedding"}:
            features[key] = features[key].float()
        for module in self._modules[1:]:
            features = module(features)
        return features["sentence_embedding"][:, : self._model.truncate_dim].cpu().numpy()


def batches_by_length(lengths: Int[np.ndarray, " n"], tokens: int) -> Iterator[list[int]]:
    """Rows from longest to shortest, in batches of at most `tokens` once padded, or of one row."""
    order = np.argsort(-lengths, kind="stable").tolist()
    start = 0
    while start < len(order):
        end = start + max(1, tokens // max(1, int(lengths[order[start]])))
        yield order[start:end]
        start = end


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _bears_bfloat16(model: SentenceTransformer) -> bool:
    """Not T5. A few tokens take huge activations, and rounding tips which: t5-base then falls to a cosine of 0.94."""
    return "t5" not in model.transformers_model.config.model_type


def _revision(model: SentenceTransformer, prompt: str | None) -> str:
    weights = (weight.detach().float().contiguous().numpy() for weight in _used_weights(model).values())
    return revision_of(weights, model.tokenizer.get_vocab(), prompt)


def _used_weights(network: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """BERT's pooler is never used, and is random on every load where the checkpoint lacks it."""
    return {name: weight for name, weight in network.named_parameters() if ".pooler." not in f".{name}"}


def _load(name_or_folder: str, *, weights: bool) -> tuple[SentenceTransformer, str, Path | None]:
    """The model, its name, and its folder if it came from one."""
    folder = Path(os.path.expanduser(name_or_folder)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
    if is_folder := bool(name_or_folder) and os.path.isdir(folder):  # noqa: PTH112 (Path's raises on a long name)
        folder = folder.resolve()
        name = folder.name
    elif name_or_folder.startswith((".", "/", "~")) or name_or_folder.count("/") > 1 or name_or_folder.endswith("/"):
        raise UserError(f"the encoder {name_or_folder} is not a folder")
    else:
        name = name_or_folder if "/" in name_or_folder else f"sentence-transformers/{name_or_folder}"

    try:
        if is_folder:
            return _open(str(folder), offline=True, weights=weights), name, folder
        return _from_hub(name, weights=weights), name, None
    except Exception as error:  # the hub, the config, the weights and the tokenizer each fail in their own way
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = f". Pass a copy with --encoder FOLDER, or try --encoder {SMALL_ENCODER}"
        if name != DEFAULT_ENCODER:
            advice = "" if is_folder or "/" in name_or_folder else f". It was looked for as {name}: give OWNER/NAME"
        raise UserError(f"cannot load the encoder {name_or_folder} ({cause:.200}){advice}") from error


def _open(location: str, *, offline: bool, weights: bool) -> SentenceTransformer:
    model = (SentenceTransformer if weights else WeightlessModel)(
        location,
        device="cpu" if weights else "meta",
        local_files_only=offline,
        trust_remote_code=False,
        model_kwargs={"dtype": torch.float32},  # GTR is stored in float16, in which T5 can overflow
    )
    if (network := model.transformers_model) is None:
        return model
    # Without its files, transformers makes up a tokenizer to which every word is unknown.
    if 2 * len(model.tokenizer) < network.get_input_embeddings().num_embeddings:
        raise ValueError("its tokenizer's files are missing")
    # It also makes up the tensors that a checkpoint lacks, and marks only those that it read.
    absent = [name for name, weight in _used_weights(network).items() if not hasattr(weight, "_is_hf_initialized")]
    if weights and absent:
        raise ValueError(f"its checkpoint lacks {len(absent)} of the model's tensors, such as {absent[0]}")
    return model


def _from_hub(name: str, *, weights: bool) -> SentenceTransformer:
    """From the cache if it is there, which is quick, works offline, and keeps the space when the hub's copy changes."""
    if huggingface_hub.try_to_load_from_cache(name, "modules.json") is not None:  # there, or known not to exist
        with suppress(Exception):  # a preview's or an interrupted download, to be finished below
            return _open(name, offline=True, weights=weights)
    # One request that fails at once, where loading would retry file after file.
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "modules.json"), timeout=10)
    except huggingface_hub.errors.HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.NOT_FOUND:
            raise
        # A plain transformers model has only this one.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=10)
    return _open(name, offline=False, weights=weights)


@contextmanager
def _quiet() -> Iterator[None]:
    """Holds back the libraries' progress bars, logs and warnings, and leaves their settings as they were."""
    had_bars, level = transformers.logging.is_progress_bar_enabled(), logging.root.manager.disable
    transformers.logging.disable_progress_bar()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        if had_bars:
            transformers.logging.enable_progress_bar()


def _note(space: Space) -> Path:
    """Where this machine notes a folder encoder's path, which a space may not hold because bundles are shared."""
    return user_cache() / "encoders" / Path(space.revision).name


def remember(space: Space, folder: Path) -> None:
    with suppress(OSError):  # without the note, `encoder_for` asks for the folder
        _note(space).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_note(space), os.fsencode(folder))


def _recall(space: Space) -> str | None:
    with suppress(OSError):
        if Path(folder := os.fsdecode(_note(space).read_bytes())).is_dir():
            return folder
    return None
