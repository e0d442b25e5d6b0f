"""What both vec2text decoders have in common: checked input, batches, progress and a first guess."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float32
from tqdm import tqdm

from data_prep.errors import UserError
from vmmoe_jax.decoders.networks import InversionModel, best_device

Rows = Float32[torch.Tensor, "rows width"]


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
