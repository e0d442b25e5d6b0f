"""Rows to documents, whatever format they came from."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from data_prep.chunks import Seen
from data_prep.document import Document, LeftOut, Passage
from data_prep.errors import UserError
from data_prep.sources import chats, code, pairs, papers, problems, wikipedia
from data_prep.sources.options import Options
from data_prep.sources.row import Row

TEXT_COLUMNS = ("text", "concepts", "sentences", "sentence")
GROUP_COLUMNS = ("document_id", "doc_id", "story_id")
STRETCH = 8_000_000  # characters of one document held at once


@dataclass(frozen=True)
class Schema:
    documents: Callable[[Row, Options], Iterable[Document | LeftOut]]
    signs: tuple[set[str], ...]  # any one of these sets of columns gives it away


SCHEMAS = {
    # Much else has a title and a text, and must not lose a section for being called "References".
    "wikipedia": Schema(wikipedia.article, ()),
    "arxiv": Schema(papers.paper, ({"abstract", "article"},)),
    "apps": Schema(problems.apps, ({"question", "solutions"},)),
    "codecontests": Schema(problems.code_contests, ({"description", "solutions"},)),
    pairs.PARALLEL: Schema(pairs.of_row, ()),  # tables of interface strings have the same columns
    "starcoder": Schema(code.starcoder, ({"content", "max_stars_repo_path", "max_stars_count", "id"},)),
    "stack": Schema(
        code.stack,
        (
            {"blob_id"},
            {"content", "lang", "ext"},
            {"content", "lang", "path"},
            {"content", "language", "path"},
            {"repo_name", "files"},
        ),
    ),
    "chat": Schema(chats.of_row, chats.SIGNS),
}


def is_header(columns: Collection[str], options: Options) -> bool:
    """Whether rows with these columns could be read."""
    if options.column:
        return options.column in columns
    if options.schema == pairs.PARALLEL:
        return any(side in columns for side in pairs.sides(options))
    return any(column in columns for column in TEXT_COLUMNS) or _recognise(columns) is not None


def implied_by(data_set: str, options: Options) -> str | None:
    """The schemas that columns do not give away are known by the data set's name."""
    if options.column:
        return None
    if re.fullmatch(r"wmt\w*_translate", data_set):
        return pairs.PARALLEL
    return "wikipedia" if data_set == "wikipedia" else None


def documents(rows: Iterable[Row], options: Options) -> Iterator[Document | LeftOut]:
    with closing(Seen()) as groups:
        last = None
        for (schema, group), run in groupby(rows, key=lambda row: _reading(row, options)):
            if schema:
                for row in run:
                    yield from schema.documents(row, options)
            elif group is not None:
                if group != last and not groups.add(group.encode()):
                    raise _scattered(next(run), group)
                last = group
                yield from _joined(run, options)  # noqa: B031 (the other use ends the loop)
            elif options.rows in ("sentences", "concepts"):
                yield from _joined(run, options)
            else:
                yield from (Document(_passages(row, options), row.origin) for row in run)


def _scattered(row: Row, group: str) -> UserError:
    return UserError(
        f"{row.origin}: the rows of {group:.80} are not together, or two documents share that name; sort the rows by "
        "that column, or after the path add ,group=COLUMN to name another, or ,rows=documents if each row stands alone"
    )


def _recognise(columns: Collection[str]) -> Schema | None:
    schema = next((s for s in SCHEMAS.values() if any(sign.issubset(columns) for sign in s.signs)), None)
    # Questions about a text often lie in columns beside it.
    return None if schema is SCHEMAS["chat"] and any(column in columns for column in TEXT_COLUMNS) else schema


def _reading(row: Row, options: Options) -> tuple[Schema | None, str | None]:
    """The row's schema. Plain text has none, but may name the document that the row belongs to."""
    if options.schema:
        return SCHEMAS[options.schema], None
    if not options.column and "text" not in row.values and (schema := _recognise(row.values)):
        return schema, None
    if options.group and options.group not in row.values:
        raise UserError(f"{row.origin}: group={options.group} is not among the columns {list(row.values)!r:.200}")
    column = options.group or next((column for column in GROUP_COLUMNS if column in row.values), None)
    if column is None or options.rows == "documents" or not row.label(column):
        if options.rows is None and options.column is None and _text_column(row) == "sentence":
            raise UserError(
                f"{row.origin}: nothing says which sentences belong together; add ,group=COLUMN after the path, "
                "or ,rows=sentences if they are one running text, or ,rows=documents if each stands alone"
            )
        return None, None
    return None, f"{column} {row.label(column)!r}"


def _text_column(row: Row) -> str:
    return next((column for column in TEXT_COLUMNS if column in row.values), "text")


def _passages(row: Row, options: Options) -> tuple[Passage, ...]:
    column = options.column or _text_column(row)
    if isinstance(value := row.need(column), list):
        return tuple(Passage(row.as_text(item, column), "concept") for item in value)
    return (Passage(row.as_text(value, column), "concept" if options.rows == "concepts" else "prose"),)


def _joined(rows: Iterable[Row], options: Options) -> Iterator[Document | LeftOut]:
    passages: list[Passage] = []
    origin, length = "", 0
    for row in rows:
        if not (found := [passage for passage in _passages(row, options) if passage.text.strip()]):
            yield LeftOut("no text", row.origin)
            continue
        if length > STRETCH:
            yield Document(tuple(passages), origin)
            passages, origin, length = [], "", 0
        origin = origin or row.origin
        passages += found
        length += sum(len(passage.text) for passage in found)
    if passages:
        yield Document(tuple(passages), origin)
