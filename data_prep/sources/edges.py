"""The edges in a file of ConceptNet's assertions, of ATOMIC's events or of triples."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_prep.document import LeftOut
from data_prep.errors import UserError
from data_prep.sources import json_rows, relations, tables
from data_prep.sources.options import Options, column_name
from data_prep.sources.row import Row
from data_prep.sources.selection import Selection

# A header's names for the three parts of an edge, best first.
HEADS = ("head", "subject", "source", "start", "node1", "from")
RELATIONS = ("relation", "predicate", "rel", "relationship", "relation_type", "relation_name")
TAILS = ("tail", "object", "target", "end", "node2", "to")
VAGUE_RELATIONS = ("label", "property", "type", "edge")  # also found in rows, so they count only beside both ends
NO_END = re.compile(r"|id|index|unnamed:_0|split|weight|score|confidence")
# As wasBornIn, capital_of, "is part of" or WordNet's _hypernym.
LIKE_A_RELATION = re.compile(
    r"[a-z]{2,}+[A-Z]|_[a-z]|(?i:(?:is|has|was)[ _]|[a-z _]{1,40}[ _](?:of|in|by|to|at|on|for|with|from)$)"
)
CELLS = "all cells"  # in a row, beside its columns; no column's name has a space
BLANK = re.compile(r"_{3,}")


class Edge(NamedTuple):
    head: str
    relation: str
    tail: str


def read(path: Path, options: Options, selection: Selection) -> Iterator[Edge | LeftOut]:
    separator, opening = max(tables.openings(path, options), key=lambda tried: _fit(tried[1]))
    header = tables.find_header(opening, lambda names: _is_header(names, options))
    if options.header is not None:
        header = next(((n, list(map(column_name, row))) for n, row in opening if n == options.header), None)
    line, names = header or (0, [])
    rows = selection.rows(_rows(path, options, separator, line, names), path)
    order = _named_order(names, options, path)
    if "event" in names and order is None:
        for row in rows:
            yield from _event(row)
        return
    order = order or _order(opening[line:], options, path)
    for row in rows:
        cells = row.values[CELLS]
        if len(cells) <= max(order):
            raise UserError(
                f"{row.origin}: expected a head, a relation and a tail, not {cells!r:.100}; "
                "after the path, add ,separator=SIGN, or ,header=LINE to pass over the lines up to that one"
            )
        head, relation, tail = (cells[column] for column in order)
        yield _edge(head, relation, tail, row.origin)


def _rows(path: Path, options: Options, separator: str, header_line: int, names: list[str]) -> Iterator[Row]:
    for number, cells in tables.cells(path, options, separator, after=header_line):
        if not names or list(map(column_name, cells)) != names:  # joined files repeat their header
            yield Row({**dict(zip(names, cells, strict=False)), CELLS: cells}, f"{path}, line {number}")


def _fit(opening: list[tables.Cells]) -> tuple[int, int]:
    """The right separator lays bare the most known relations, or else gives the most lines of three cells."""
    known = sum(relations.is_known(cell) and len(cell) < 40 for _, row in opening for cell in row)
    return known, sum(len(row) >= 3 for _, row in opening)


def _column(names: list[str], *wanted: str) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def _relation_in(names: list[str], options: Options, *others: str) -> int | None:
    given = [options.relation] if options.relation and not options.relation.isdigit() else []
    return _column(names, *(given or (*RELATIONS, *others)))


def _is_header(names: list[str], options: Options) -> bool:
    if "event" in names:
        return True
    if _column(names, *HEADS) is not None and _column(names, *TAILS) is not None:
        return _relation_in(names, options, *VAGUE_RELATIONS) is not None
    return len(names) > 2 and _relation_in(names, options) is not None and not any(map(relations.is_known, names))


def _named_order(names: list[str], options: Options, path: Path) -> tuple[int, ...] | None:
    """Ends of other names are those numbered 1 and 2, or else the only two columns left."""
    if (relation := _relation_in(names, options, *VAGUE_RELATIONS)) is None:
        return None
    head, tail = _column(names, *HEADS), _column(names, *TAILS)
    if head is not None and tail is not None:
        return head, relation, tail
    ends = [column for column, name in enumerate(names) if column != relation and not NO_END.fullmatch(name)]
    numbered = [column for digit in "12" for column in ends if names[column].endswith(digit)]
    ends = numbered if len(numbered) == 2 else ends
    if len(ends) != 2:
        raise UserError(f'{path}: nothing says which of {names!r:.200} are the ends; rename them "head" and "tail"')
    first, second = reversed(ends) if ends[0] == tail or ends[1] == head else ends
    return first, relation, second


def _order(opening: list[tables.Cells], options: Options, path: Path) -> tuple[int, ...]:
    """Without a header, the relation is in one of the first three columns, and the head comes before the tail."""
    if any(cell.startswith("/a/[") for _, row in opening for cell in row[:1]):
        return 2, 1, 3
    if options.relation not in (None, "1", "2", "3"):
        raise UserError(f"{path}: relation={options.relation} should be the name of a column, or 1, 2 or 3")
    triples = [[cell.strip() for cell in row[:3]] for _, row in opening if len(row) >= 3 and any(row)]
    relation = int(options.relation) - 1 if options.relation else _relation_column(triples)
    if relation is None:
        raise UserError(
            f"{path}: nothing says which of {triples[0]!r:.100} is the relation; after the path, add its column's "
            "number, as in ,relation=2, and ,header=LINE if there is a header"
        )
    head, tail = (column for column in range(3) if column != relation)
    return head, relation, tail


def _relation_column(triples: list[list[str]]) -> int | None:
    """The column of known relations, or of words that look like some. Else the middle, unless another is as likely."""
    columns = [[triple[column] for triple in triples] for column in range(3)]
    for is_relation, least in ((relations.is_known, 1), (LIKE_A_RELATION.match, len(triples) / 2)):
        counts = [sum(bool(is_relation(cell)) for cell in cells) for cells in columns]
        if max(counts) >= least:
            return max((1, 0, 2), key=counts.__getitem__)
    # Between names, a relation is the word in lower case. A graph also has fewer relations than nodes.
    lower = [column for column, cells in enumerate(columns) if all(cell[:1].islower() for cell in cells)]
    if len(lower) == 1:
        return 1 if lower == [1] else None
    return 1 if len(set(columns[1])) == min(len(set(cells)) for cells in columns) else None


def _event(row: Row) -> Iterator[Edge | LeftOut]:
    """ATOMIC has a column for each relation, holding a JSON list of tails."""
    for relation in filter(relations.is_known, row.values):
        for tail in json_rows.list_in(row, relation):
            yield _edge(row.optional("event"), relation, row.as_text(tail, relation), row.origin)


def _edge(head: str, relation: str, tail: str, origin: str) -> Edge | LeftOut:
    if relation == "/r/ExternalURL":
        return LeftOut("edge to a web address", origin)
    if any(node.startswith("/c/") and not node.startswith("/c/en/") for node in (head, tail)):
        return LeftOut("edge outside English", origin)
    head, tail = _words(head), _words(tail)
    if not (head and relation and tail):
        return LeftOut("edge with an empty part", origin)
    if tail.lower() == "none":
        return LeftOut('edge whose tail is "none"', origin)
    if head.casefold() == tail.casefold():
        return LeftOut("edge from a node to itself", origin)
    return Edge(head, relation, tail)


def _words(node: str) -> str:
    if node.startswith("/c/"):
        node = node.split("/")[3]
    node = unicodedata.normalize("NFC", node)  # or one node could be two, in different splits
    return " ".join(BLANK.sub("something", node).replace("_", " ").split()).rstrip(". ")
