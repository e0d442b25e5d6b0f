"""What every record format yields, and every schema reads."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from data_prep.errors import UserError
from data_prep.sources.options import column_name

_name = lru_cache(maxsize=1024)(column_name)
HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # as where a text was cut short in the middle of an emoji


class NoText(UserError):
    """A file's columns are of no known schema, so it may not be a corpus at all."""


@dataclass(frozen=True)
class Row:
    values: Mapping[str, Any]
    origin: str

    @classmethod
    def of(cls, record: Mapping[str, Any], origin: str) -> "Row":
        # Between "Text" and "text", the one that is spelled as we spell it wins.
        exact = {key: value for key, value in record.items() if key == _name(key)}
        return cls({_name(key): value for key, value in record.items()} | exact, origin)

    def need(self, column: str) -> Any:
        """A dot reaches into a nested record, as in "translation.en"."""
        if column in self.values:
            return self.values[column]
        outer, _, inner = column.partition(".")
        if isinstance(self.values.get(outer), dict):
            return Row.of(self.values[outer], self.origin).need(inner)
        raise NoText(
            f'{self.origin}: no "{column}" field among {list(self.values)!r:.200}; '
            "name the one that holds the text after the path, as in ,column=NAME"
        )

    def text(self, column: str) -> str:
        return self.as_text(self.need(column), column)

    def optional(self, *columns: str) -> str:
        """The first of these columns that holds text."""
        return next((text for column in columns if (text := self.as_text(self.values.get(column), column))), "")

    def label(self, column: str) -> str:
        """A name or a number that marks the row, such as its document's; empty if there is none."""
        value = self.values.get(column)
        return "" if is_null(value) else str(value).strip()

    def as_text(self, value: object, column: str) -> str:
        """Null is no text."""
        if is_null(value):
            return ""
        if not isinstance(value, str):
            raise UserError(f'{self.origin}: "{column}" should be a string, not {value!r:.60}')
        text = value.replace("\0", " ")  # fixed-width exports pad with NUL
        return text if text.isascii() else HALF_A_CHARACTER.sub("\ufffd", text)


def is_null(value: object) -> bool:
    """pandas has NaN for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))
