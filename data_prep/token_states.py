"""An encoder's state at every token of many texts: made once, kept on disk, and read through a memory map."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float16, Float32, Int, Int32
from tqdm import tqdm

from data_prep.checksums import digest
from data_prep.embedding import BATCH
from data_prep.errors import UserError
from data_prep.files import write_atomically
from data_prep.space import Encoder

PADDING = -1


class Texts(NamedTuple):
    """Their own tokens, without the encoder's prompt and special ones."""

    tokens: Int32[np.ndarray, "n length"]  # then `PADDING`
    states: Float16[np.ndarray, "n length width"]  # then zeros


class TokenEncoder(Encoder, Protocol):
    def token_states(self, texts: Sequence[str]) -> Texts:
        """As long as the budget."""
        ...

    def token_embeddings(self) -> Float32[np.ndarray, "vocabulary embedding_width"]: ...

    def detokenize(self, tokens: Sequence[Sequence[int]]) -> list[str]: ...


class TokenStates:
    """Of one text or more. A file holds a batch's tokens, and is named for its texts and their encoder."""

    def __init__(self, texts: Sequence[str], encoder: TokenEncoder, folder: Path) -> None:
        self.texts, self._length = texts, encoder.space.max_tokens
        batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        self._files = [_stored(batch, encoder, folder) for batch in tqdm(batches, "token states", delay=2)]
        self._starts = [file["text"].searchsorted(np.arange(BATCH + 1)) for file in self._files]
        self.width = self._files[0]["state"].shape[1]

    def __len__(self) -> int:
        return len(self.texts)

    def all_tokens(self) -> Int32[np.ndarray, " tokens"]:
        return np.concatenate([file["token"] for file in self._files])

    def read(self, numbers: Int[np.ndarray, " n"]) -> Texts:
        shape = len(numbers), self._length
        texts = Texts(np.full(shape, PADDING, np.int32), np.zeros((*shape, self.width), np.float16))
        for row, (file, text) in enumerate(zip(*np.divmod(numbers, BATCH), strict=True)):
            cells = self._files[file][slice(*self._starts[file][text : text + 2])]
            texts.tokens[row, : len(cells)], texts.states[row, : len(cells)] = cells["token"], cells["state"]
        return texts


def _stored(texts: Sequence[str], encoder: TokenEncoder, folder: Path) -> np.ndarray:
    path = folder / f"{digest([encoder.space.revision, list(texts)])}.npy"
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (FileNotFoundError, ValueError, EOFError):  # not there yet, or cut short
        tokens, states = encoder.token_states(texts)
    if not np.isfinite(states).all():
        raise UserError(f"{encoder.space.encoder} gave a token state that is not finite, or is too large for float16")
    real = tokens != PADDING
    cells = np.empty(real.sum(), [("text", "<i4"), ("token", "<i4"), ("state", "<f2", states.shape[-1:])])
    cells["text"], cells["token"], cells["state"] = real.nonzero()[0], tokens[real], states[real]
    np.save(content := io.BytesIO(), cells)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
    return np.asarray(np.load(path, mmap_mode="r"))
