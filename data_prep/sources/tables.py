"""CSV and TSV as rows."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from data_prep.errors import UserError
from data_prep.sources.lines import LIMIT, read_lines, suffix_of
from data_prep.sources.options import SEPARATORS, Options, column_name
from data_prep.sources.row import NoText, Row
from data_prep.sources.schemas import is_header

OPENING = 100  # lines in which the header is looked for
NULLS = {"NULL", "null", "NaN", "nan", "NA", "N/A", "#N/A", "\\N"}
NUMBER = re.compile(r"[\d.]+")
ID = re.compile(r"[A-Za-z_-]*+\d[\w-]*+")

Cells = tuple[int, list[str]]  # the line that a row starts on, and its cells


def rows(path: Path, options: Options) -> Iterator[Row]:
    separator, header_line, names = _layout(path, options)
    if repeated := [name for name in set(names) if name and names.count(name) > 1 and is_header([name], options)]:
        raise UserError(f'{path}, line {header_line}: two columns are named "{repeated[0]}"; rename one')
    for number, row in cells(path, options, separator, after=header_line):
        origin = f"{path}, line {number}"
        names = names or [str(position + 1) for position in range(len(row))]
        if any(row[len(names) :]):
            raise UserError(
                f"{origin}: {len(row)} cells under {len(names)} columns; quote the cells that hold {separator!r}, "
                "or name the separator after the path, as in ,separator=tab"
            )
        if column_name(row[0]) == names[0] and list(map(column_name, row)) == names:
            continue  # joined files repeat their header
        values = dict.fromkeys(names) | {
            n: None if cell in NULLS else cell for n, cell in zip(names, row, strict=False)
        }
        yield Row(values, origin)


def cells(path: Path, options: Options, separator: str, *, after: int = 0) -> Iterator[Cells]:
    """The rows below line `after` that are not blank."""
    csv.field_size_limit(LIMIT)
    lines = (line for _, line in islice(read_lines(path, options.encoding), after, None))
    quoting = csv.QUOTE_NONE if options.quotes == "no" else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    number = after + 1
    try:
        for row in reader:
            last = after + reader.line_num
            if last > number and options.quotes is None and _swallows_rows(row, separator):
                raise UserError(
                    f"{path}, line {number}: a quoted cell runs on to line {last}, over what look like rows; after "
                    "the path, add ,quotes=no if quotation marks are part of the text, or ,quotes=yes if it is one cell"
                )
            if any(row := [cell.strip() for cell in row]):
                yield number, row
            number = last + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: a quoted cell does not end properly ({error}); "
            "if quotation marks are part of the text, add ,quotes=no after the path"
        ) from error


def openings(path: Path, options: Options) -> Iterator[tuple[str, list[Cells]]]:
    """The first lines, blank ones included, as each likely separator would divide them."""
    if options.separator and (len(options.separator) > 1 or options.separator in '"\r\n '):
        raise UserError(f"{path}: separator= should be one sign, or one of {', '.join(SEPARATORS)}")
    if (options.header or 0) > OPENING:
        raise UserError(f"{path}: header={options.header} is past the limit of {OPENING} lines")
    lines = list(islice(read_lines(path, options.encoding), OPENING))
    usual = "\t" if suffix_of(path) == ".tsv" else ","
    for separator in [options.separator] if options.separator else dict.fromkeys([usual, *SEPARATORS.values()]):
        divided = (
            next(csv.reader([line[:20_000]], delimiter=separator, skipinitialspace=True), []) for _, line in lines
        )
        yield separator, list(enumerate(divided, start=1))


def find_header(opening: Iterable[Cells], accept: Callable[[list[str]], bool]) -> Cells | None:
    """Passes over titles, which are narrower than the table or stand apart from it."""
    widest_above = 0
    for number, row in opening:
        names = [column_name(cell) for cell in row]
        filled = sum(map(bool, names))
        if filled >= widest_above + (filled > 1) and accept(names) and not any(map(NUMBER.fullmatch, names[:1])):
            return number, names
        widest_above = max(widest_above, filled) if filled else 0
    return None


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether each line of a row would be a whole row, as when one stray quotation mark closes another."""
    lines = [line.split(separator) for line in separator.join(row).split("\n") if line.strip()]
    if len(row) < 2 or len(lines) < 2 or any(len(line) != len(row) or not line[0] for line in lines):
        return False
    # Prose has commas of its own, so there it also takes a column of ids.
    return separator == "\t" or any(all(map(ID.fullmatch, column)) for column in zip(*lines, strict=True))


def _layout(path: Path, options: Options) -> tuple[str, int, list[str]]:
    """The separator, the header's line and the columns' names. The earliest header wins, and then the widest."""
    found, tried = [], list(openings(path, options))
    for separator, opening in tried:
        if options.header == 0:
            return separator, 0, []
        if options.header:
            found += [(separator, n, list(map(column_name, row))) for n, row in opening if n == options.header]
        elif header := find_header(opening, lambda names: is_header(names, options)):
            found.append((separator, *header))
    if found:
        return max(found, key=lambda layout: (-layout[1], len(layout[2])))
    firsts = [next((row for row in opening if any(row[1])), (1, [])) for _, opening in tried]
    number, first = max(firsts, key=lambda row: len(row[1]))
    raise NoText(
        f'{path}, line {number}: no "{options.column or "text"}" column among {first!r:.200}; after the path, add '
        ",column=NAME, or ,header=LINE if the header is elsewhere, or ,header=0,column=NUMBER if there is none"
    )
