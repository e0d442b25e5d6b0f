"""JSON Lines and JSON as rows."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from data_prep.sources.lines import read_lines, read_whole
from data_prep.sources.options import Options
from data_prep.sources.row import NoText, Row, is_null

TURNS = (("role", "content"), ("from", "value"))  # the speaker and the words in a turn of a chat


def lines(path: Path, options: Options) -> Iterator[Row]:
    for number, line in _filled_lines(path, options):
        origin = f"{path}, line {number}"
        record = parse(line, origin, expected="one JSON object a line")
        if not isinstance(record, dict):
            raise UserError(f'{origin}: expected one JSON object a line, such as {{"text": "..."}}')
        yield Row.of(record, origin)


def whole(path: Path, options: Options) -> Iterator[Row]:
    """A list of records, strings or lists of concepts; an object around one list of records; or a single record."""
    opening = [line for _, line in islice(_filled_lines(path, options), 2)]
    if all(line.startswith("{") and line.endswith("}") for line in opening[:1]) and len(opening) != 1:
        yield from lines(path, options)  # C4 and many others give JSON Lines this suffix
        return
    for number, record in enumerate(_records(parse(read_whole(path, options.encoding), str(path)), options), start=1):
        origin = f"{path}, item {number}"
        if not isinstance(record, dict | list | str | None):
            raise NoText(f"{origin}: expected an object, a string or a list of strings, not {record!r:.60}")
        yield Row.of(record if isinstance(record, dict) else {"text": record}, origin)


def parse(text: str, origin: str, *, expected: str = "JSON") -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise UserError(f"{origin}{line}: expected {expected} ({error.msg}: column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{origin}: the JSON is nested too deeply, or holds too long a number") from error


def list_in(row: Row, column: str) -> list[Any]:
    """A list, however it was stored: as itself, as JSON in a string, or as a record of parallel lists."""
    value = row.values.get(column)
    if isinstance(value, str):
        value = parse(value, f"{row.origin}, {column}") if value.strip() else None
    if isinstance(value, dict) and all(isinstance(part, list) for part in value.values()):
        value = [dict(zip(value, parts, strict=True)) for parts in zip(*value.values(), strict=False)]
    if is_null(value):
        return []
    if not isinstance(value, list):
        raise NoText(f'{row.origin}: "{column}" should be a list, not {value!r:.60}')
    return value


def records_in(row: Row, column: str) -> list[Row]:
    records = list_in(row, column)
    if not all(isinstance(record, dict) for record in records):
        raise NoText(f'{row.origin}: "{column}" should be a list of records, not {records!r:.60}')
    return [Row.of(record, row.origin) for record in records]


def _filled_lines(path: Path, options: Options) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(path, options.encoding):
        # Joining files leaves their byte-order marks at the start of lines.
        if line := line.lstrip("\ufeff").strip():
            yield number, line


def _records(content: Any, options: Options) -> list[Any]:
    if isinstance(content, dict) and not {options.column or "text", "solutions"} & set(Row.of(content, "").values):
        lists = [
            value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if len(lists) == 1 and (options.column or not _is_turn(lists[0][0])):
            return lists[0]
    return content if isinstance(content, list) else [content]


def _is_turn(record: dict[str, Any]) -> bool:
    names = set(Row.of(record, "").values)
    return "text" not in names and any(map(names.issuperset, TURNS))
