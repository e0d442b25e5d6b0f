"""vec2text's networks, built without its loaders and run in batches. The one place that imports the package.

Its constructors download T5 and GTR only for a checkpoint to overwrite them, which fails on transformers 5. Here
they are handed the parts instead.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from jaxtyping import Float32
from torch import nn
from tqdm import tqdm

from data_prep.errors import UserError


@contextmanager
def _replaced(module: Any, **names: Any) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in names}
    vars(module).update(names)
    try:
        yield
    finally:
        vars(module).update(originals)


@contextmanager
def _process_left_alone() -> Iterator[None]:
    """Importing vec2text sets environment variables and log levels, and turns off the cache of `datasets`."""
    environment, verbosity, caching = (
        dict(os.environ),
        transformers.logging.get_verbosity(),
        datasets.is_caching_enabled(),
    )
    with _replaced(torch._logging, set_logs=lambda **_: None):
        yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    transformers.logging.set_verbosity(verbosity)
    if caching:
        datasets.enable_caching()


with _process_left_alone():
    import vec2text
    from vec2text.models import CorrectorEncoderModel, InversionModel
    from vec2text.models.config import InversionConfig

__all__ = ["CorrectorEncoderModel", "InversionModel", "vec2text"]

Rows = Float32[torch.Tensor, "rows width"]

# What the constructors read, apart from the number of slots. No checkpoint can turn on an embedding API.
_PLAIN = {
    "model_name_or_path": None,
    "max_seq_length": None,
    "use_lora": False,
    "embedder_model_name": None,
    "embedder_model_api": None,
    "embedder_no_grad": True,
    "embedder_fake_with_zeros": False,
    "embeddings_from_layer_n": None,
    "use_frozen_embeddings_as_input": True,
    "encoder_dropout_disabled": False,
    "decoder_dropout_disabled": False,
    "corrector_ignore_hypothesis_embedding": False,
}


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub, the config, the weights and the tokenizer each fail in their own way
        cause = " ".join(str(error).split()) if isinstance(error, OSError | ValueError) else repr(error)
        raise UserError(f"cannot load {what} ({cause:.200})") from error


def t5_parts(name_or_folder: str | Path) -> tuple[transformers.T5Config, Any]:
    """A T5 model's config and tokenizer, without its weights."""
    config = transformers.AutoConfig.from_pretrained(name_or_folder, trust_remote_code=False)
    if config.model_type != "t5":
        raise ValueError(f"it is a {config.model_type} model, not a T5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_folder, trust_remote_code=False)
    if 2 * len(tokenizer) < config.vocab_size:  # transformers makes one up, to which every word is unknown
        raise ValueError("its tokenizer's files are missing")
    return config, tokenizer


def hollow_inverter(
    t5: transformers.T5Config, tokenizer: Any, *, width: int, slots: int, embedder: nn.Module | None = None
) -> InversionModel:
    """Its weights take no memory and draw no random numbers until `fill` supplies them."""
    embedder = embedder or nn.Module()
    embedder.config = SimpleNamespace(hidden_size=width)
    parts: dict[str, Any] = {
        "load_encoder_decoder": lambda **_: transformers.T5ForConditionalGeneration(t5),
        "load_embedder_and_tokenizer": lambda **_: (embedder, tokenizer),
        "load_tokenizer": lambda *_, **__: tokenizer,
    }
    with torch.device("meta"), _replaced(vec2text.models.inversion, **parts):
        return InversionModel(InversionConfig(**_PLAIN, num_repeat_tokens=slots))


def hollow_corrector(t5: transformers.T5Config, *, slots: int, max_tokens: int) -> CorrectorEncoderModel:
    loader = SimpleNamespace(from_pretrained=lambda _: transformers.T5ForConditionalGeneration(t5))
    library = SimpleNamespace(AutoModelForSeq2SeqLM=loader)
    with torch.device("meta"), _replaced(vec2text.models.corrector_encoder, transformers=library):
        corrector = CorrectorEncoderModel(
            InversionConfig(**_PLAIN | {"max_seq_length": max_tokens}, num_repeat_tokens=slots)
        )
    corrector.encoder_decoder.generation_config.length_penalty = 1.0  # vec2text reads it, and transformers 5 has none
    return corrector


def fill(network: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """Gives a hollow network its weights, in float32, on the best device. Of tied ones, a file may hold just one."""
    tied = defaultdict(list)
    for name, parameter in network.named_parameters(remove_duplicate=False):
        tied[parameter].append(name)
    state = {}
    for like, names in tied.items():
        stored = [name for name in names if name in weights]
        if not stored or any(weights[name].shape != like.shape for name in stored):
            raise ValueError(f"it lacks a weight {names[0]} of shape {list(like.shape)}")
        first = weights[stored[0]]
        shared = _parameter(first)
        for name in names:  # T5 1.1 has an output layer of its own
            is_own = name in stored[1:] and not torch.equal(weights[name], first)
            state[name] = _parameter(weights[name]) if is_own else shared
    network.load_state_dict(state, assign=True)
    network.eval()


def _parameter(weight: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(weight.to(best_device(), torch.float32))


def norms(vectors: Float32[np.ndarray, "n width"]) -> np.ndarray:
    """A column of lengths, in float64, where no finite vector overflows."""
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    if not lengths.all():
        raise UserError(f"row {lengths.argmin()} of the vectors is all zeros, which stands for no text")
    return lengths


def in_batches(invert: Callable[[Rows], list[str]], vectors: Float32[np.ndarray, "n width"], size: int) -> list[str]:
    texts: list[str] = []
    with torch.inference_mode(), tqdm(desc="decode", total=len(vectors), unit=" vectors", delay=1, leave=False) as bar:
        for batch in torch.tensor(vectors, dtype=torch.float32).split(max(size, 1)):
            try:
                texts += invert(batch.to(best_device()))
            except torch.OutOfMemoryError as error:
                raise UserError("decoding ran out of memory: lower --batch-size or --beam") from error
            bar.update(len(batch))
    return texts


def first_guess(inverter: InversionModel, vectors: Rows, *, beam: int, max_length: int, **rules: Any) -> list[str]:
    """The inverter's own reading, with no correction. Here the beam is over tokens."""
    search = {"do_sample": False, "num_beams": beam, "max_length": max_length, **rules}
    tokens = inverter.generate({"frozen_embeddings": vectors}, search)
    return inverter.tokenizer.batch_decode(tokens, skip_special_tokens=True)
