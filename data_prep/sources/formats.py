"""The kinds that are read a file at a time, and so also from folders, globs and compressed files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from data_prep.document import Document, LeftOut
from data_prep.sources import code, json_rows, markdown, parquet, problems, tables, text, wikipedia
from data_prep.sources.lines import suffix_of
from data_prep.sources.options import ROW_OPTIONS, Options
from data_prep.sources.row import Row

BY_SUFFIX = "auto"  # the kind of a source that names none


@dataclass(frozen=True)
class Format:
    read: Callable[[Path, Options], Iterator[Document | LeftOut]]
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ("encoding",)


@dataclass(frozen=True)
class RowFormat:
    rows: Callable[[Path, Options], Iterator[Row]]
    suffixes: tuple[str, ...]
    options: tuple[str, ...]


def _of_rows(rows: Callable[[Path, Options], Iterator[Row]], suffixes: tuple[str, ...], *own: str) -> RowFormat:
    return RowFormat(rows, suffixes, (*own, *ROW_OPTIONS))


TABLE_OPTIONS = ("encoding", "separator", "quotes", "header")
FORMATS: dict[str, Format | RowFormat] = {
    "text": Format(text.read, (".txt", ".text"), ("encoding", "separator")),
    "markdown": Format(markdown.read, (".md", ".markdown")),
    "concepts": Format(text.read_concepts, (".txt", ".text")),
    "jsonl": _of_rows(json_rows.lines, (".jsonl", ".ndjson"), "encoding"),
    "json": _of_rows(json_rows.whole, (".json",), "encoding"),
    "csv": _of_rows(tables.rows, (".csv", ".tsv"), *TABLE_OPTIONS),
    "parquet": _of_rows(parquet.rows, (".parquet",)),
    "python": Format(code.read_python, (".py", ".pyi")),
    "code": Format(code.read, code.SUFFIXES),
}
RECORDS = ("jsonl", "json", "csv", "parquet")
# The forms that two schemas come in besides records.
NATIVE = {
    "wikipedia": _of_rows(wikipedia.extracted, (), "encoding"),
    "apps": _of_rows(problems.apps_folder, (), "encoding"),
}
READERS = FORMATS | NATIVE
BY_SUFFIXES = {suffix: kind for kind, format_ in reversed(FORMATS.items()) for suffix in format_.suffixes}
# What no kind reads, with what to convert it to.
TO_CONVERT = {
    **dict.fromkeys((".html", ".htm", ".xhtml", ".pdf", ".docx", ".doc", ".odt", ".rtf", ".epub"), "text or Markdown"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "CSV"),
}


def assign(paths: list[Path], kind: str, *, is_folder: bool) -> dict[Path, str]:
    """The files that a source of this kind reads, each with its entry in `READERS`."""
    known = {path: found for path in paths if (found := BY_SUFFIXES.get(suffix_of(path)))}
    if kind in FORMATS:
        # `python:project/` means the project's Python files, but `jsonl:dump/` may hold files of any name.
        own = [path for path in paths if suffix_of(path) in FORMATS[kind].suffixes]
        return dict.fromkeys(own if is_folder and own else paths, kind)
    if kind in (BY_SUFFIX, "apps") and (questions := _questions(paths, kind)):
        others = {path: found for path, found in known.items() if kind == BY_SUFFIX and path.parent not in questions}
        own = [path for folder in sorted(questions) for path in problems.apps_files(folder / "question.txt")]
        return dict.fromkeys(own, "apps") | others
    if kind == BY_SUFFIX:
        is_project = is_folder and not {"python", "code"}.isdisjoint(known.values())  # whose JSON is settings
        return {path: found for path, found in known.items() if not (is_project and found == "json")}
    records = {path: found for path, found in known.items() if found in RECORDS}
    if kind == "wikipedia" and not records:
        return {path: kind for path in paths if not is_folder or known.get(path) in (None, "text")}
    return records


def _questions(paths: list[Path], kind: str) -> set[Path]:
    """The folders of APPS. Unless that kind is named, it takes solutions beside the question to tell."""
    folders = {path.parent for path in paths if path.name == "question.txt"}
    return folders if kind == "apps" else folders & {path.parent for path in paths if path.name == "solutions.json"}
