"""Source code: a file, or a row of The Stack or StarCoderData, is a document. It is never imported or run."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from data_prep.checksums import digest
from data_prep.document import Document, LeftOut, Passage
from data_prep.errors import UserError
from data_prep.sources.lines import is_compressed, read_whole, suffix_of
from data_prep.sources.options import Options
from data_prep.sources.row import Row
from data_prep.syntax import GRAMMARS, form_of

# Languages without a grammar here, which are cut by their indentation.
OTHER_SUFFIXES = (".kt", ".swift", ".scala", ".lua", ".pl", ".r", ".jl", ".hs", ".ml", ".dart", ".ex", ".sql", ".zig")
SUFFIXES = (*(f".{suffix}" for grammar in GRAMMARS.values() for suffix in grammar.suffixes), *OTHER_SUFFIXES)
STARCODER_HEADER = re.compile(r"\A<(?:reponame|filename|gh_stars)>.*\n?")


def read(path: Path, options: Options) -> Iterator[Document | LeftOut]:
    yield _file(path, options, form_of(suffix_of(path)))


def read_python(path: Path, options: Options) -> Iterator[Document | LeftOut]:
    yield _file(path, options, "python")


def stack(row: Row, options: Options) -> Iterator[Document]:
    """A row is a file, or a repository with a list of them."""
    files = row.values.get("files")
    if not (isinstance(files, list) and all(isinstance(file, dict) for file in files)):
        yield _document(_content(row), row)
        return
    rows = [Row.of(file, row.origin) for file in files]
    # Files of one repository repeat each other, so they share a split.
    key = "repository " + digest([_content(file) for file in rows])
    yield from (_document(_content(file), file, key) for file in rows)


def starcoder(row: Row, options: Options) -> Iterator[Document]:
    yield _document(STARCODER_HEADER.sub("", row.text("content")), row)


def _content(file: Row) -> str:
    if "blob_id" in file.values and "content" not in file.values:
        raise UserError(
            f"{file.origin}: The Stack v2 comes with each file's blob_id but not its text. Fetch the files as its "
            'page describes, add them as a "content" column, and prepare that'
        )
    return file.text("content")


def _document(code: str, file: Row, split_key: str | None = None) -> Document:
    suffix = PurePosixPath(file.optional("path", "max_stars_repo_path")).suffix
    form = form_of(file.optional("lang", "language"), suffix)
    return Document((Passage(code, form),), file.origin, split_key)


def _file(path: Path, options: Options, form: str) -> Document | LeftOut:
    if "encoding" not in options.given() and not is_compressed(path):
        with path.open("rb") as file:
            opening = file.read(8_000)
        # Git's rule: ".ts" is also video. UTF-16 has NULs too, but is text, and gets the message about encodings.
        if b"\0" in opening and not opening.startswith((b"\xff\xfe", b"\xfe\xff")):
            return LeftOut("binary file", str(path))
    return Document((Passage(read_whole(path, options.encoding), form),), str(path))
