"""Vectors that are already embedded: FILE.npy has a row a concept, and FILE.jsonl beside it a line a document."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from data_prep.checksums import checksum, digest
from data_prep.document import Passage
from data_prep.embedded import EmbeddedDocument, label
from data_prep.errors import UserError
from data_prep.sources.lines import read_lines
from data_prep.sources.source import SPEC, without_as
from data_prep.space import LARGEST

KIND = "vectors"
LONGEST = 100_000  # concepts in a document, which is checked whole
LINE = '{"concepts": ["First.", "Second."]} or, without texts, {"length": 2}'


@dataclass(frozen=True)
class VectorSource:
    """Apart from the sources of text, whose long documents are divided: that would part a text from its vector."""

    domain: str
    location: str
    kind: str = KIND
    as_: str | None = None

    @classmethod
    def parse(cls, spec: str) -> "VectorSource | None":
        """None if `spec` names another kind of source."""
        spec, as_ = without_as(spec)
        match = None if os.path.lexists(spec) else SPEC.fullmatch(spec)
        if not match or (match["kind"] or "").lower() != KIND:
            return None
        location = os.path.expanduser(match["location"])  # noqa: PTH111 (Path's raises on an unknown user)
        return cls((match["domain"] or "").strip() or Path(location).stem, location, as_=as_)

    def fingerprint(self) -> str:
        return digest([checksum(Path(self.location)), checksum(self._listing())])

    def size(self) -> int:
        """Of the texts, or of the labels that stand in for them."""
        return max(len(self._vectors()) * len(label(np.zeros(1))), self._listing().stat().st_size)

    def documents(self) -> Iterator[EmbeddedDocument]:
        vectors, start = self._vectors(), 0
        if (listed := sum(length for _, length, _ in self._lines())) != len(vectors):
            raise UserError(f"{self._listing()} lists {listed:,} concepts, and {self.location} has {len(vectors):,}")
        for origin, length, texts in self._lines():
            rows = vectors[start : start + length]
            if not (storable := (np.abs(rows) <= LARGEST).all(axis=1)).all():
                raise UserError(
                    f"{self.location}: row {start + storable.argmin()} holds NaN, infinity or a number beyond float16"
                )
            passages = tuple(Passage(text, "concept") for text in texts or map(label, rows))
            yield EmbeddedDocument(passages, origin, vectors=rows, has_text=bool(texts))
            start += length

    def _vectors(self) -> Float[np.ndarray, "n width"]:
        try:
            vectors = np.asarray(np.lib.format.open_memmap(self.location, mode="r"))  # never unpickles
        except OSError as error:
            raise UserError(f"{self.location} cannot be read: {error.strerror}") from error
        except ValueError as error:
            raise UserError(f"{self.location} is not a whole array of numbers as numpy.save writes it") from error
        if vectors.dtype.kind != "f" or vectors.ndim != 2 or not vectors.size:
            raise UserError(
                f"{self.location} must hold floats of shape [concepts, width], "
                f"not {vectors.dtype} of shape {list(vectors.shape)}"
            )
        return vectors

    def _listing(self) -> Path:
        if not (path := Path(self.location).with_suffix(".jsonl")).is_file():
            raise UserError(f"{self.location} needs {path} beside it, with a line for each document: {LINE}")
        return path

    def _lines(self) -> Iterator[tuple[str, int, list[str] | None]]:
        path = self._listing()
        for number, line in read_lines(path):
            if line.strip():
                origin = f"{path}, line {number}"
                length, texts = _length_and_texts(line, origin)
                if length > LONGEST:
                    raise UserError(f"{origin}: a document may have at most {LONGEST:,} concepts")
                if length:
                    yield origin, length, texts


def _length_and_texts(line: str, origin: str) -> tuple[int, list[str] | None]:
    try:
        match json.loads(line):
            case {"concepts": list(texts)} as record:
                # Encoding fails on half a character.
                are_texts = all(isinstance(text, str) and text.encode().strip() for text in texts)
                if are_texts and record.get("length", len(texts)) == len(texts):
                    return len(texts), texts
            case {"length": int(length)} as record if length >= 0 and record.get("concepts") is None:
                return length, None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: not valid JSON text; expected {LINE}") from error
    raise UserError(f"{origin}: expected {LINE}, with no blank text and no length that disagrees")
