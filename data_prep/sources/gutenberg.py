"""A book without the header and the licence that Project Gutenberg puts around it."""

import re
from collections.abc import Iterator

from data_prep.document import Document, LeftOut, Passage

MARK = re.compile(r"\*\*\*(?<![^\n]...) ?(START|END) OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,400}\*\*\*", re.IGNORECASE)
CREDITS = re.compile(r"\s*+(?:Produced by|E-?text prepared by) .*+(?:\n[ \t]*+\S.*+){0,8}", re.IGNORECASE)
FAREWELL = re.compile(r"^End of (?:th\w+ )?Project Gutenberg.*+(?:\n.*+){0,2}\s*+\Z", re.IGNORECASE | re.MULTILINE)
LONGEST_NOTICE = 30_000  # characters in a licence and the next book's header; more must hold other text too


def documents(text: str, origin: str) -> Iterator[Document | LeftOut]:
    """Any other text is one document, as it stands. Books that were joined into one file are one each."""
    parts = MARK.split(text)
    if len(parts) == 1:
        yield Document((Passage(text),), origin)
        return
    marks = ["", *map(str.upper, parts[1::2]), ""]
    for before, part, after in zip(marks, parts[::2], marks[1:], strict=False):
        is_outside = before != "START" and after != "END"
        if is_outside and len(part) <= LONGEST_NOTICE and ("gutenberg" in part.lower() or not part.strip()):
            yield LeftOut("Project Gutenberg's header or licence", origin)
        else:
            start = found.end() if (found := CREDITS.match(part)) else 0
            yield Document((Passage(FAREWELL.sub("", part[start:]).strip()),), origin)
