"""Telling that a document copies others, in whole or in large part, whatever its case, spacing and punctuation.

A fingerprint is the MinHash of one sliding window of shingles (winnowing: Schleimer et al., 2003). Unlike a whole
document's MinHash, these also find a chapter in its book. Data sets and runs store them, so the hash is a format.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int32, Int64

from data_prep.checksums import hash64
from data_prep.document import Role

SHINGLE, WINDOW = 32, 64  # powers of two: about seven words, and a fingerprint for every 32 bytes
BOILERPLATE = 8  # a fingerprint that more documents have is a licence, a system prompt or a stock phrase
LARGE_PART, NEARLY_ALL = 1 / 3, 0.8
PASSAGE = 8  # fingerprints. Fewer, shared with one document, may be chance
NOBODY = -1

_MULTIPLIER = 0x9E3779B97F4A7C15
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_LOWER_CASE = bytes(range(256)).lower()
_BEYOND_ASCII = re.compile(rb"[\x80-\xff][\x80-\xff]*")  # `re` finds this faster than the same with a +
_OTHER_MARKS = re.compile(r"[^\x00-\x7f\w]+")

Keys = Int64[np.ndarray, " n"]


def normalised(text: str) -> bytes:
    """Letters and digits alone, without case or accents. A text that has none keeps its symbols."""
    letters = text.encode(errors="surrogatepass").translate(_LOWER_CASE, _ASCII_MARKS)
    if not letters.isascii():  # Unicode's rules are slow, and English needs them for a few characters
        letters = _BEYOND_ASCII.sub(_folded, letters)
    return letters or "".join(text.split()).encode()


def _folded(run: re.Match[bytes]) -> bytes:
    plain = _OTHER_MARKS.sub("", unicodedata.normalize("NFKD", run[0].decode(errors="surrogatepass")))
    return plain.casefold().encode().translate(None, _ASCII_MARKS)


def whole_text(parts: Iterable[tuple[str, int]]) -> str:
    """Of a document's passages or concepts, with their roles. A prompt and response give the same as their reverse."""
    turns = [(role, " ".join(text for text, _ in turn)) for role, turn in groupby(parts, key=lambda part: part[1])]
    texts = [text for _, text in turns]
    return " ".join(sorted(texts, key=normalised) if [r for r, _ in turns] == [Role.PROMPT, Role.RESPONSE] else texts)


def identity(text: str) -> int:
    """A signed hash of the whole normalised text."""
    return _signed_hash(normalised(text))


def fingerprints(text: str) -> Keys:
    """The text's identity, and then its distinct fingerprints, smallest first."""
    letters = normalised(text)
    hashes = np.frombuffer(letters.ljust(SHINGLE), np.uint8).astype(np.uint64)
    for span in _doublings(SHINGLE):  # a polynomial hash of every shingle
        hashes = hashes[:-span] * np.uint64(pow(_MULTIPLIER, span, 2**64)) + hashes[span:]
    least = ((hashes ^ hashes >> np.uint64(32)) * np.uint64(_MULTIPLIER)).view(np.int64)
    for span in _doublings(min(WINDOW, len(least) // 2 + 1)):
        least = np.minimum(least[:-span], least[span:])
    return np.concatenate([[_signed_hash(letters)], _without_repeats(np.sort(_without_repeats(least)))])


def _without_repeats(keys: Keys) -> Keys:
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def transitions(concepts: Iterable[str]) -> list[int]:
    """A hash of each concept with the next. They know an excerpt that is too short to fill a window."""
    return [_signed_hash(one + other) for one, other in pairwise(map(normalised, concepts))]


def _signed_hash(content: bytes) -> int:
    return hash64(content) - 2**63


def _doublings(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]


class Fingerprints(NamedTuple):
    """Of several documents, end to end."""

    keys: Keys
    counts: Int32[np.ndarray, " documents"]

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Fingerprints":
        each = [fingerprints(text) for text in texts]
        return cls(np.concatenate([np.empty(0, np.int64), *each]), np.array(list(map(len, each)), np.int32))

    def only(self, chosen: np.ndarray) -> "Fingerprints":
        return Fingerprints(self.keys[np.repeat(chosen, self.counts)], self.counts[chosen])

    def by_document(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Cuts up anything that has a value for each key."""
        return iter(np.split(values, np.cumsum(self.counts))[:-1])


def originals(owners: Int[np.ndarray, " n"], holders: Int[np.ndarray, " n"], *, weight: float = 1) -> dict[int, float]:
    """The documents that one copies, each with its share of that one's text. Empty unless they make a large part.

    For its identity and each of its fingerprints, `owners` has the first document with the same, and `holders` how
    many have it. Where the fingerprints are a sample, each stands for `weight` of them.
    """
    if owners[0] != NOBODY:
        return {int(owners[0]): 1.0}
    owners, telling = owners[1:], holders[1:] <= BOILERPLATE
    if not (found := owners != NOBODY).any():
        return {}
    documents, shared = np.unique(owners[found], return_counts=True)
    if shared.max() >= NEARLY_ALL * len(owners):  # however many copies there are
        return {int(documents[shared.argmax()]): shared.max() / len(owners)}
    documents, shared = np.unique(owners[found & telling], return_counts=True)
    enough = max(LARGE_PART * telling.sum(), 2)
    real = (shared >= enough) | (shared * weight >= PASSAGE)
    if shared[real].sum() < enough:
        return {}
    return dict(zip(documents[real].tolist(), (shared[real] / len(owners)).tolist(), strict=True))


def copies_among(documents: Fingerprints, corpus: Iterable[Fingerprints]) -> Bool[np.ndarray, " documents"]:
    """Which of a few documents copy a corpus of any size, which is read once."""
    wanted, inverse = np.unique(documents.keys, return_inverse=True)
    owners, holders, before = np.full(len(wanted), np.iinfo(np.int64).max), np.zeros(len(wanted), np.int64), 0
    for part in corpus if len(wanted) else ():
        found, at = _matches(part.keys, wanted)
        np.minimum.at(owners, at, before + np.cumsum(part.counts).searchsorted(found, side="right"))
        np.add.at(holders, at, 1)
        before += len(part.counts)
    owners[holders == 0] = NOBODY
    pairs = zip(documents.by_document(owners[inverse]), documents.by_document(holders[inverse]), strict=True)
    return np.array([bool(originals(*pair)) for pair in pairs], bool)


def found_in(hashes: np.ndarray, corpus: Iterable[np.ndarray]) -> Bool[np.ndarray, " n"]:
    """Which of a few hashes a corpus of any size has."""
    wanted, inverse = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(wanted), bool)
    for part in corpus if len(wanted) else ():
        found[_matches(part, wanted)[1]] = True
    return found[inverse]


def _matches(values: np.ndarray, wanted: np.ndarray) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """The places of the values that are among the sorted `wanted`, and their places there."""
    order = np.argsort(values)  # sorted searches stay in cache
    at = np.searchsorted(wanted, values[order]).clip(max=len(wanted) - 1)
    return order[found := wanted[at] == values[order]], at[found]
