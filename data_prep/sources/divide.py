"""Turns a very long document into several, so that one book still fills all three splits.

The text around a seam decides whether it is cut, so an edit moves only the cuts near it, and most parts stay whole.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from data_prep.document import Document, Passage
from data_prep.fingerprints import identity

# All in characters.
LONG = 20_000  # divided if it is also more than a tenth of its source
HUGE = 1_000_000  # always divided, which bounds the memory that splitting takes
# A part is one to three times as long as the last of these that gives `PARTS`. An edit seldom changes which that is.
SHORTEST_PARTS = [600 << doublings for doublings in range(8)]
PARTS = 32  # enough that a split holding a tenth of them is seldom empty
MARK = 48  # the text after a seam, by whose hash it is chosen

# The end of a paragraph, a sentence, a line or a word, best first.
SEAMS = [re.compile(seam) for seam in (r"\n[ \t\r]*\n(?=\S)", r"[a-z]{3}[.!?][\"”’]?\s|。", r"\n", r"\s")]  # noqa: RUF001


def divide_if_long(document: Document, *, source_size: int) -> Iterator[Document]:
    bounds = [0, *accumulate(len(passage.text) for passage in document.passages)]
    if bounds[-1] <= min(HUGE, max(LONG, source_size // 10)):
        yield document
        return
    shortest = max(size for size in SHORTEST_PARTS if size == SHORTEST_PARTS[0] or 2 * size * PARTS <= bounds[-1])
    cuts = _cuts("".join(passage.text for passage in document.passages), bounds, shortest)
    for number, (start, end) in enumerate(pairwise(cuts), start=1):
        passages = tuple(_between(document.passages, bounds, start, end))
        yield replace(document, passages=passages, origin=f"{document.origin}, part {number}", part_of=document)


def _cuts(text: str, bounds: list[int], shortest: int) -> Iterator[int]:
    yield (start := 0)
    while len(text) - start > 3 * shortest:
        earliest, latest = start + shortest, min(start + 3 * shortest, len(text) - shortest)
        seams = ([found.end() for found in seam.finditer(text, earliest, latest)] for seam in SEAMS)
        choices = bounds[bisect_left(bounds, earliest) : bisect_right(bounds, latest)] or next(
            filter(None, seams), [latest]
        )
        yield (start := min(choices, key=lambda cut: identity(text[cut : cut + MARK])))
    yield len(text)


def _between(passages: tuple[Passage, ...], bounds: list[int], start: int, end: int) -> Iterator[Passage]:
    for at in range(bisect_right(bounds, start) - 1, bisect_left(bounds, end)):
        yield replace(passages[at], text=passages[at].text[max(start - bounds[at], 0) : end - bounds[at]])
