"""Plain text: a file is a document, unless separators divide it. Or a list of concepts, one a line."""

import io
from collections.abc import Iterator
from pathlib import Path

from data_prep.document import Document, LeftOut, Passage
from data_prep.sources import gutenberg
from data_prep.sources.lines import read_lines
from data_prep.sources.options import Options

STRETCH = 8_000_000  # characters held at once, so that a file of any size streams
END_OF_TEXT = "<|endoftext|>"


def read(path: Path, options: Options) -> Iterator[Document | LeftOut]:
    for text, origin in _texts(path, options):
        yield from gutenberg.documents(text, origin)


def _texts(path: Path, options: Options) -> Iterator[tuple[str, str]]:
    separator = options.separator or END_OF_TEXT
    text, origin, is_divided = io.StringIO(), str(path), False
    for number, line in read_lines(path, options.encoding):
        # Wait for the end of a paragraph, but not for ever.
        if text.tell() > (STRETCH if line.isspace() else 2 * STRETCH):
            yield text.getvalue(), origin
            text, origin = io.StringIO(), f"{path}, line {number}"
        *endings, rest = line.split(separator)
        for ending in endings:
            if whole := (text.getvalue() + ending).strip():
                yield whole, origin
            text, origin, is_divided = io.StringIO(), f"{path}, line {number}", True
        text.write(rest)
    last = text.getvalue().strip() if is_divided else text.getvalue()
    if last or not is_divided:
        yield last, origin


def read_concepts(path: Path, options: Options) -> Iterator[Document]:
    """A blank line ends a document."""
    concepts: list[Passage] = []
    origin, length = str(path), 0
    for number, line in read_lines(path, options.encoding):
        if concepts and (line.isspace() or length > STRETCH):
            yield Document(tuple(concepts), origin)
            concepts, origin, length = [], f"{path}, line {number}", 0
        if line.strip():
            concepts.append(Passage(line.strip(), "concept"))
            length += len(line)
    if concepts:
        yield Document(tuple(concepts), origin)
