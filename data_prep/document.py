"""What a source yields."""

from dataclasses import dataclass, field
from enum import IntEnum


class Role(IntEnum):
    """The part that a concept plays in its window. The values are stored in data sets."""

    CONTEXT = 0
    ENDING = 1
    PROMPT = 2
    RESPONSE = 3


@dataclass(frozen=True)
class Passage:
    """A stretch of a document that is split by one rule and has one role."""

    text: str
    form: str = "prose"  # or "concept" for text that is already one, or a programming language such as "python"
    role: Role = Role.CONTEXT


@dataclass(frozen=True)
class Document:
    passages: tuple[Passage, ...]
    origin: str  # a file and perhaps a line, for messages
    split_key: str | None = None  # documents that share a key share a split. It comes from content, never an id
    part_of: "Document | None" = field(default=None, compare=False, repr=False, kw_only=True)  # if one was divided


@dataclass(frozen=True)
class LeftOut:
    """Input that yields no document, so that `prepare` can count it by reason."""

    reason: str
    origin: str
