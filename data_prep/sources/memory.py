"""Sources as Python gives them: specs, paths, and texts that are already in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from data_prep.checksums import digest
from data_prep.document import Document, LeftOut, Passage
from data_prep.errors import UserError
from data_prep.sources.source import Source, names_a_path, usable_documents
from data_prep.sources.vectors import VectorSource


@dataclass(frozen=True)
class Texts:
    """Each item is a document: a string, or a list of strings that are already concepts."""

    texts: Sequence[str | Sequence[str]]
    domain: str = "texts"
    as_: str | None = None  # "train", "validation" or "test"
    kind = "texts"

    @property
    def location(self) -> str:
        """By content, so that other texts under the same domain are refused, and never replace these."""
        return f"texts-{self._digest[:12]}"

    def fingerprint(self) -> str:
        return self._digest

    def size(self) -> int:
        return sum(len(passage.text) for document in self._documents() for passage in document.passages)

    def documents(self) -> Iterator[Document | LeftOut]:
        return usable_documents(self._documents(), size=self.size())

    @cached_property
    def _digest(self) -> str:
        return digest([digest([(p.form, p.text) for p in document.passages]) for document in self._documents()])

    def _documents(self) -> Iterator[Document]:
        for number, item in enumerate(self.texts):
            origin = f"{self.domain}[{number}]"
            are_concepts = isinstance(item, list | tuple)
            parts, form = list[Any](item if are_concepts else [item]), "concept" if are_concepts else "prose"
            if not all(isinstance(part, str) for part in parts):
                raise UserError(f"{origin} is {item!r:.60}: a document is a string, or a list of strings")
            yield Document(tuple(Passage(part.encode(errors="replace").decode(), form) for part in parts), origin)


def sources_of(given: Any) -> list[Any]:
    """From a spec, a path, a source, a list of those or of texts, or a dictionary of any of them by domain."""
    if isinstance(given, Mapping):
        if not all(isinstance(name, str) and name.strip() for name in given):
            raise UserError(f"the keys of a dictionary of sources are the domains' names, not {list(given)!r:.60}")
        return [replace(source, domain=name.strip()) for name, part in given.items() for source in sources_of(part)]
    if isinstance(given, str | os.PathLike):
        return [VectorSource.parse(os.fspath(given)) or Source.parse(os.fspath(given))]
    if hasattr(given, "documents"):
        return [given]
    if isinstance(given, bytes | set | frozenset) or not isinstance(given, Iterable):  # a set has no fixed order
        raise UserError(f"a source is a path, a spec, a list of texts or a dictionary of them, not {given!r:.60}")
    items = list(given)
    if any(isinstance(item, Mapping) for item in items):
        raise UserError("a list holds texts or sources, not records: give [row['text'] for row in rows]")
    if 2 * sum(map(_is_text, items)) > len(items):
        return [Texts(items)]
    return [source for item in items for source in sources_of(item)]


def _is_text(item: Any) -> bool:
    """A path that exists is no text, and neither is one word of ASCII, such as a mistyped path or `hf:name`."""
    if not isinstance(item, str):
        return isinstance(item, list | tuple)
    is_one_word = item.isascii() and len(item.split()) == 1
    return not (is_one_word or names_a_path(item))
