"""What a vector means, and the contract of whatever makes vectors."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float32, Int
from numpy.typing import ArrayLike

from data_prep.errors import UserError

LARGEST = 65_504  # in float16, as vectors are stored. Far larger ones overflow inside a model, and come out as zeros


@dataclass(frozen=True)
class Space:
    """Data sets, runs, bundles and decoders each record theirs. Vectors of two spaces must never meet."""

    encoder: str = field(compare=False)  # a hub name, or a folder's last component: never a local path
    revision: str  # a digest of the encoder's weights and vocabulary, so a local copy is the same space
    pooling: str
    dense: bool  # whether the encoder's Dense layer was applied
    normalized: bool  # whether vectors were scaled to unit length
    max_tokens: int  # a concept's budget, special tokens included
    width: int
    prefix: str = ""  # put before every text, for an encoder that was trained with one

    def require_same(self, other: "Space", *, ours: str, theirs: str) -> None:
        """Refuses a mismatch. `ours` and `theirs` name the two owners, such as "the model" and "the data set"."""
        if self == other:
            return
        differences = ", ".join(
            f"{f.name} {getattr(self, f.name)!r} against {getattr(other, f.name)!r}"
            for f in fields(self)
            if getattr(self, f.name) != getattr(other, f.name)
        )
        raise UserError(f"{ours} and {theirs} are in different spaces: {differences}")

    def checked(self, vectors: ArrayLike) -> Float32[np.ndarray, "n width"]:
        """A user's vectors as float32, provided that they could be of this space."""
        array = np.asarray(vectors)
        if array.dtype.kind not in "fiu" or array.ndim != 2 or array.shape[1] != self.width or not len(array):
            raise UserError(
                f"vectors of {self.encoder} must be numbers of shape [n, {self.width}] with n from 1, "
                f"not {array.dtype} of shape {list(array.shape)}"
            )
        if not (sound := (np.abs(array) <= LARGEST).all(axis=1)).all():
            raise UserError(
                f"row {sound.argmin()} of the vectors holds NaN or infinity, or a number beyond {LARGEST:,}"
            )
        return np.ascontiguousarray(array, np.float32)


class TokenCounter(Protocol):
    """All that splitting text needs."""

    @property
    def space(self) -> Space: ...

    def count_tokens(self, texts: Sequence[str]) -> Int[np.ndarray, " n"]:
        """Each text's full length, as `space.max_tokens` counts it."""
        ...


class Encoder(TokenCounter, Protocol):
    def encode(self, texts: Sequence[str]) -> Float32[np.ndarray, "n width"]:
        """One row per text. A text over the budget is a `UserError`, never cut."""
        ...


@runtime_checkable
class CountsUnknown(Protocol):
    """What an encoder may add, so that a data set records its share of unknown tokens."""

    def encode_and_count(self, texts: Sequence[str]) -> tuple[Float32[np.ndarray, "n width"], Int[np.ndarray, "n 2"]]:
        """As `encode`, and for each text its own tokens (no prompt, no special ones) and how many are unknown."""
        ...


@runtime_checkable
class BoundsTokens(Protocol):
    """What an encoder may add, so that splitting need not tokenise a short text."""

    def surely_fits(self, text: str, budget: int) -> bool:
        """Never true of a text of more than `budget` tokens."""
        ...


@runtime_checkable
class Reloadable(Protocol):
    """What an encoder may add, so that `prepare` can run a copy of it on each GPU."""

    gpus: int  # how many it sees
    reload: Callable[[], Encoder]  # is pickled, and called in a new process that sees one of them


def revision_of(weights: Iterable[Float32[np.ndarray, "..."]], vocab: Mapping[str, int], prompt: str | None) -> str:
    """Weights count as a set, without their names, since libraries rename them and tie or untie them."""
    checksums = {(weight.size, zlib.crc32(weight.data)) for weight in weights}
    content = [sorted(checksums), sorted(vocab.items()), prompt]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
