"""How to read a source: the `,name=value` words that may follow its location."""

import re
from dataclasses import dataclass, fields
from typing import Any

from data_prep.errors import UserError

OPTION = re.compile(r",\s*([A-Za-z]+)=")
SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
CHOICES = {"rows": ("documents", "sentences", "concepts"), "quotes": ("yes", "no")}
NUMBERS = ("header", "solutions", "seed")
ROW_OPTIONS = ("column", "rows", "group", "schema", "solutions", "prompt", "response")
# What is taken where these are not given. Saying so changes no fingerprint, but can settle a doubt.
USUAL = {"split": "train", "quotes": "yes"}


@dataclass(frozen=True)
class Options:
    encoding: str = "UTF-8"
    separator: str | None = None  # between cells, or between the documents of a text file
    quotes: str | None = None
    header: int | None = None  # its line, or 0 if there is none
    column: str | None = None
    rows: str | None = None
    group: str | None = None
    schema: str | None = None
    solutions: int = 5
    prompt: str | None = None
    response: str | None = None  # a column, or the second of two aligned files
    seed: int = 0
    relation: str | None = None  # its column
    split: str | None = None
    config: str | None = None
    folder: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, words: str) -> "Options":
        _, *parts = OPTION.split(words)
        names = map(str.lower, parts[::2])
        return cls(**{name: _value(name, value) for name, value in zip(names, parts[1::2], strict=True)})

    @property
    def own_split(self) -> str:
        """The split to read of a data set that is stored split by split."""
        return self.split or USUAL["split"]

    def given(self) -> dict[str, str | int]:
        """Those that differ from what is taken without them."""
        return {name: value for name, value in self._named().items() if value != USUAL.get(name)}

    def allow(self, *names: str, of: str) -> None:
        """An option that would do nothing is a mistake."""
        if others := [name for name in self._named() if name not in names]:
            takes = f"its options are {', '.join(names)}" if names else "it takes none"
            raise UserError(f"{of} has no use for the option {others[0]}=: {takes}")

    def _named(self) -> dict[str, str | int]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def column_name(name: object) -> str:
    """Case and spacing make no difference."""
    return "_".join(str(name).lower().replace("-", " ").split())


def _value(name: str, value: str) -> Any:
    if name not in (names := [field.name for field in fields(Options)]):
        raise UserError(f"{name}= is not an option of a source; the options are {', '.join(names)}")
    if not value:
        raise UserError(f"the option {name}= needs a value")
    if name in CHOICES and value not in CHOICES[name]:
        raise UserError(f"{name}={value} should be one of {', '.join(CHOICES[name])}")
    if name in NUMBERS:
        if not re.fullmatch("[0-9]{1,9}", value):
            raise UserError(f"{name}={value} should be a whole number")
        return int(value)
    if name == "encoding":
        try:
            "".encode(value)
        except (LookupError, UnicodeError) as error:
            raise UserError(f"encoding={value} is not a text encoding, such as cp1252 or utf-16") from error
    if name == "separator":
        return SEPARATORS.get(value, value)
    return column_name(value) if name in ("column", "group", "schema", "relation") else value
