"""Parallel text in files: rows that hold both sides, or two files whose lines correspond."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from data_prep.checksums import digest
from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.sources import pairs, schemas, tables
from data_prep.sources.formats import BY_SUFFIXES, RECORDS
from data_prep.sources.lines import read_lines, suffix_of, uncompressed
from data_prep.sources.local import LocalFiles
from data_prep.sources.options import Options
from data_prep.sources.row import Row
from data_prep.sources.selection import SPLIT, Selection

# WMT's tables, such as news-commentary-v18.de-en.tsv, name their columns here. They have no header and no quoting.
LANGUAGES = re.compile(r"(?:^|[._])([a-z]{2,3})-([a-z]{2,3})\.tsv$")


def open_parallel(location: str, options: Options) -> "ParallelRows | AlignedFiles":
    rows = ParallelRows(location, pairs.PARALLEL, replace(options, schema=pairs.PARALLEL))
    is_text = rows.path.is_file() and BY_SUFFIXES.get(suffix_of(rows.path)) not in RECORDS
    return AlignedFiles(location, options) if is_text else rows


class ParallelRows(LocalFiles):
    def _read(self, files: dict[Path, str], selection: Selection) -> Iterator[Document | LeftOut]:
        bare = {path: languages for path in files if (languages := self._columns_in_name(path))}
        for path, languages in bare.items():
            rows = selection.rows(tables.rows(path, replace(self.options, header=0, quotes="no")), path)
            yield from schemas.documents((_named(row, languages) for row in rows), self.options)
        yield from super()._read({path: kind for path, kind in files.items() if path not in bare}, selection)

    def _columns_in_name(self, path: Path) -> tuple[str, ...] | None:
        found = LANGUAGES.search(uncompressed(path).name.lower())
        if not found or self.options.header is not None:
            return None
        accepts = ({*found.groups()}.issubset, {*pairs.sides(self.options)}.issubset)
        openings = [opening for _, opening in tables.openings(path, self.options)]
        has_header = any(tables.find_header(opening, accept) for opening in openings for accept in accepts)
        return None if has_header else found.groups()


def _named(row: Row, languages: tuple[str, ...]) -> Row:
    cells = list(row.values.values())
    if any(cells[len(languages) :]):
        raise UserError(
            f"{row.origin} has more than two columns: say which to take, as in ,header=0,quotes=no,prompt=3,response=2"
        )
    return Row(dict(zip(languages, cells, strict=False)), row.origin)


class AlignedFiles:
    def __init__(self, location: str, options: Options) -> None:
        options.allow("encoding", "response", SPLIT, of=location)
        if not options.response:
            raise UserError(f"parallel:{location} needs the file of its translations: add ,response=FILE")
        self.encoding, self.split = options.encoding, options.split
        self.sides = [LocalFiles(side, "text", Options()) for side in (location, options.response)]
        self.name, self.paths = self.sides[0].name, [side.path for side in self.sides]
        if not self.paths[1].is_file():
            raise UserError(f"response={options.response} is not a file")
        if self.paths[0].samefile(self.paths[1]):
            raise UserError(f"response={options.response} is the file of the prompts: name that of their translations")

    def fingerprint(self) -> str:
        return digest([side.fingerprint() for side in self.sides])

    def size(self) -> int:
        return sum(side.size() for side in self.sides)

    def documents(self) -> Iterator[Document | LeftOut]:
        selection = Selection(self.split)
        if not selection.wants(self.paths[0], has_rows=False):
            selection.check(str(self.paths[0]))
            yield from selection.left_out()
            return
        # Counted first, so that no wrong pair is ever embedded.
        counts = [self._last_filled_line(path) for path in self.paths]
        if counts[0] != counts[1]:
            raise UserError(
                f"{self.paths[0]} has {counts[0]:,} lines and {self.paths[1]} has {counts[1]:,}, so they are not "
                "aligned (a carriage return also ends a line)"
            )
        prompts, responses = (read_lines(path, self.encoding) for path in self.paths)
        for (number, prompt), (_, response) in zip(prompts, responses, strict=False):
            if prompt.strip() or response.strip():
                yield pairs.pair(prompt, response, f"{self.paths[0]}, line {number}")

    def _last_filled_line(self, path: Path) -> int:
        return max((number for number, line in read_lines(path, self.encoding) if line.strip()), default=0)
