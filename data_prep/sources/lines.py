"""A file, compressed or not, as lines of text."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from data_prep.errors import UserError, needs_extra

LIMIT = 32_000_000  # characters in a line, and in a file that has to be parsed whole
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what "surrogateescape" makes of bytes that do not decode
NAME_ENCODING = "name the file's encoding after its path, as in ,encoding=cp1252 or ,encoding=utf-16"


def _open_zstd(path: Path) -> Any:
    with needs_extra("prep"):
        import pyarrow

    return pyarrow.input_stream(path.open("rb"), compression="zstd")


COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if is_compressed(path) else path


def suffix_of(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number. Every kind of line end becomes a newline, and a byte-order mark is dropped.

    A caller whose source has no option for the encoding gives none.
    """
    number, remedy = 0, NAME_ENCODING if encoding else "save the file as UTF-8"
    encoding = encoding or "UTF-8"
    try:
        raw = COMPRESSED[path.suffix.lower()](path) if is_compressed(path) else path.open("rb")
        # Strict decoding fails a buffer at a time, and so could not name the line.
        with io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(LIMIT + 1):
                number += 1
                if len(line) > LIMIT:
                    raise UserError(f"{path}, line {number}: longer than the limit of {LIMIT:,} characters")
                if found := NOT_TEXT.search(line):
                    byte = f"byte {ord(found[0]) & 0xFF:#04x} at column {found.end()}"
                    raise UserError(f"{path}, line {number}: not {encoding} text ({byte}); {remedy}")
                yield number, line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError as error:
        raise UserError(f"{path}, line {number + 1} or later: not {encoding} text; {remedy}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path}, line {number + 1}: cannot be read ({error})") from error


def read_whole(path: Path, encoding: str) -> str:
    text = io.StringIO()
    for _, line in read_lines(path, encoding):
        text.write(line)
        if text.tell() > LIMIT:
            raise UserError(f"{path} is longer than the limit of {LIMIT:,} characters: divide it into several files")
    return text.getvalue()
