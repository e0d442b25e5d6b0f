"""Documents to concepts: sentences, clauses and pieces of code, each within the encoder's token budget."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from data_prep.document import Document, Passage, Role
from data_prep.errors import UserError, needs_extra
from data_prep.space import BoundsTokens, Encoder
from data_prep.syntax import Seam, seams

with needs_extra("prep"):
    import sentencex

CODE_TOKENS = 52  # the most in a piece of code; cutting on syntax then leaves about 35 in a usual one
LONGEST_TOKEN = 16  # characters; text beyond this many for each token of the budget is cut without being counted

# Where to cut a sentence or a line, best first. Each match ends where the second half starts.
CLAUSE_ENDS = [
    re.compile(pattern)
    for pattern in (
        r"[.!?][\"”’)]? (?=[\"“A-Z])|[。！？]",  # noqa: RUF001 (sentences inside a quotation)
        r"[;:] | [-–—]+ |[；：]",  # noqa: RUF001
        r",[\"”’]? (?=(?:and|but|or|so|yet|while|whereas|which|who|where|when|because|although|though|with)\b)",  # noqa: RUF001
        r",[\"”’]? |\) (?=\w)| (?=\()|[，、]",  # noqa: RUF001
        r" (?=(?:but|while|whereas|which|who|whose|where|when|because|although|that|if|unless|until|after|before)\b)",
        r" (?=(?:and|or|as|with|without|by|for|from|in|into|on|at|to|than|between|during|through)\b)",
    )
]
SPACE = re.compile(r"\s+")
SIGN = re.compile(r"[,.;/([{=]")

BLANK_LINE = re.compile(r"\n\s*\n")
LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d{1,3}[.)])\s")
FIELD = re.compile(r"\s*+(?:[^\W\d][\w'’/()-]{0,20}+ ?){1,3}+(?::\s|\uff1a)\s*+\S")  # noqa: RUF001 ("Opening hours: 7")
# Chinese and Japanese: two columns to a character, and no spaces between words.
WIDE = re.compile(r"[\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff60\U00020000-\U0003ffff]")
BESIDE_WIDE = r"[\d“”…—]"
WRAPPED_WORD = re.compile(
    rf"\n(?:(?<=\w[-\xad]\n)(?=\w)"
    rf"|(?<={WIDE.pattern}\n)(?={WIDE.pattern}|{BESIDE_WIDE})|(?<={BESIDE_WIDE}\n)(?={WIDE.pattern}))"
)
WRAP_COLUMNS = range(40, 133)
NARROWEST_WIDE = 24  # columns; Chinese says more in a line

# Control and zero-width characters, alone or after a sentence. In a word they may be part of its spelling.
UNSEEN = r"[\x00-\x08\x0e-\x1b\x7f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
INVISIBLE = re.compile(rf"{UNSEEN}(?<![^\s.!?。].){UNSEEN}*+(?!\S)")

# sentencex ends no sentence between two quotation marks, so it must not see those that are no pair.
DOUBLE_QUOTES = re.compile(r'"(?:(?<![A-Za-z0-9]")[^"]*+"(?![A-Za-z0-9]))?')
ELISION = re.compile(r"['‘](?<!\w.)(?=(?:em|[Tt]is|[Tt]was|till?|[Cc]ause|bout|n|\d\ds?)\b(?!['’–]))")  # noqa: RUF001
UP_TO_POSSESSIVE = re.compile(r"['‘](?<!\w.)((?:[^'‘’]++|\b['’]\b)*+)(?<=[sn])['’](?= \w)")  # noqa: RUF001
FULL_STOP = re.compile(r"[a-z]{2}[.!?] [A-Z]")
CLOSING_MARKS = re.compile(r'["*_]{1,4}(?!\S)')  # a stray quote, or the end of Markdown's emphasis

# Where sentencex cuts but the sentence goes on: what stands before the cut, and what after.
NEW_SENTENCE = r"(?:i|it|we|you|that|this|there|what|how|when|where|can|could|do|please|thanks?|is (?:it|th\w+))\b"
SPEECH_TAG = r"と(?!ころ|ても|にかく|もかく|き)|って|\w{0,12}(?:[说說问問答喊叫嚷]|(?<![知味街难])道)着?[。\uff0c]"
RUNS_ON = [
    (re.compile(rf"(?:{before})\Z"), re.compile(after))
    for before, after in (
        (r"\. ?\[[^][]+\]", r" [a-z]| ?[,;:.)]"),  # Marsh et al. [1998] measured
        (r"\bet al\.", r" ?\["),
        (r"\b[A-Z][\w'-]*+[!?]", rf" (?!{NEW_SENTENCE})[a-z]| ?[,;:]"),  # Jeopardy! is taped
        (r"(?<!\S)!", r"\w"),  # the !Kung
        (r'[!?]"|\.\.\.|\*', r" ?[a-z]"),  # by a quote that lacks its other mark, or after emphasis
        (r"[。！？…][”」』]", SPEECH_TAG),  # noqa: RUF001
    )
]
LOOK_BACK = 40  # characters before a cut that are searched
WINDOW, LOOK_AHEAD = 10_000, 2_000  # characters

Address = tuple[int, ...]  # a piece's place, then which half it is of each cut: sorts into reading order


@dataclass(frozen=True)
class Piece:
    """A stretch of text on its way to being a concept."""

    text: str
    role: Role
    budget: int
    seams: Sequence[Seam] = ()

    def tidy(self) -> str:
        return (textwrap.dedent(self.text) if self.seams else self.text).strip()


def split_text(text: str, counter: Encoder) -> list[str]:
    return [concept for concept, _ in split_document(Document((Passage(text),), "the text"), counter)]


def split_document(document: Document, counter: Encoder) -> list[tuple[str, Role]]:
    """The document's concepts in order. Only white space and stray invisible characters are ever dropped."""
    try:
        pieces = [piece for passage in document.passages for piece in _pieces(passage, counter.space.max_tokens)]
        return _fit(pieces, counter, document.origin)
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise UserError(f"{document.origin}: {character!a} is half a character, not valid Unicode") from error


def _pieces(passage: Passage, budget: int) -> Iterator[Piece]:
    passage.text.encode()  # fails on a lone surrogate, as the libraries below would, each in its own way
    if passage.form == "prose":
        for paragraph in paragraphs(passage.text):
            for sentence in _sentences(paragraph):
                yield Piece(sentence.strip(), passage.role, budget)
    elif passage.form == "concept":
        yield Piece(" ".join(INVISIBLE.sub("", passage.text).split()), passage.role, budget)
    else:
        code = "\n".join(line.rstrip() for line in passage.text.splitlines()).strip("\n")
        yield Piece(code, passage.role, min(budget, CODE_TOKENS), seams(code, passage.form))


def _sentences(paragraph: str) -> list[str]:
    cuts = [0]
    for cut in _sentence_ends(_blank_stray_quotes(paragraph)):
        cut = closing.end() if (closing := CLOSING_MARKS.match(paragraph, cut)) else cut
        is_number = len(cuts) == 1 and LIST_ITEM.fullmatch(paragraph, 0, cut + 1)  # the "1." of a numbered list
        if not (is_number or _runs_on(paragraph, cut)):
            cuts.append(cut)
    return [paragraph[start:end] for start, end in pairwise([*cuts, len(paragraph)])]


def _sentence_ends(text: str) -> Iterator[int]:
    """All but the last. sentencex takes quadratic time in the number of quotations, so it gets a window at a time."""
    start = 0
    while start < len(text):
        offset, limit = start, start + WINDOW
        for sentence in sentencex.segment("en", text[start : limit + LOOK_AHEAD])[:-1]:
            if offset + len(sentence) > limit:
                break
            yield offset + len(sentence.rstrip())
            offset += len(sentence)
        if limit >= len(text):
            return
        start = offset if offset > start else limit


def _blank_stray_quotes(text: str) -> str:
    """Spaces in place of inch marks, quotes that never close and the apostrophes of "'em" and "the horses' water"."""
    text = DOUBLE_QUOTES.sub(lambda found: " " if found[0] == '"' else found[0], ELISION.sub(" ", text))
    return UP_TO_POSSESSIVE.sub(lambda found: f" {found[1]} " if FULL_STOP.search(found[1]) else found[0], text)


def _runs_on(text: str, cut: int) -> bool:
    if text[cut + 1 : cut + 2].isupper():  # nearly every cut
        return False
    return any(after.match(text, cut) and end.search(text, max(0, cut - LOOK_BACK), cut) for end, after in RUNS_ON)


def paragraphs(text: str, *, is_wrapped: bool = False) -> Iterator[str]:
    """A blank line ends a paragraph. So does a single newline, unless it only wraps the line.

    With `is_wrapped`, as in Markdown, a line of any length may be wrapped.
    """
    for block in BLANK_LINE.split("\n".join(INVISIBLE.sub("", text).splitlines())):
        lines = [line.rstrip() for line in block.split("\n") if line.strip()]
        starts = _paragraph_starts(lines, is_wrapped) if len(lines) > 1 else []
        for start, end in pairwise([0, *starts, len(lines)]):
            yield " ".join(WRAPPED_WORD.sub("", "\n".join(map(str.strip, lines[start:end]))).split())


def _paragraph_starts(lines: list[str], is_wrapped: bool) -> list[int]:
    entries = _entries(lines)
    if is_wrapped:
        return sorted(entries - {0})
    width = max((_columns(line) for line in lines if " " in line.lstrip() or WIDE.search(line)), default=0)
    # An address or a menu: every line opens as a sentence would, but the last does not end as one.
    is_menu = len(lines) > 2 and lines[-1][-1].isalnum() and not any(line.lstrip()[0].islower() for line in lines)
    return [
        number
        for number, (line, following) in enumerate(pairwise(lines), start=1)
        if number in entries or (is_menu and _is_phrase(line)) or not _wraps(line, following.lstrip(), width)
    ]


def _entries(lines: list[str]) -> set[int]:
    """The lines that open an item of a list or a field of a form, however full the line above is."""
    items, fields = ({n for n, line in enumerate(lines) if pattern.match(line)} for pattern in (LIST_ITEM, FIELD))
    is_form = len(fields) > 1 and (0 in fields or 2 * len(fields) > len(lines))
    return (items if len(items) > 1 else set()) | (fields if is_form else set())


def _is_phrase(line: str) -> bool:
    first = line.lstrip()[0]
    return line[-1].isalnum() and (first.isupper() or first.isdigit() or bool(WIDE.match(first)))


def _columns(line: str) -> int:
    return len(line) if line.isascii() else len(line) + len(WIDE.findall(line))


def _wraps(line: str, following: str, width: int) -> bool:
    is_wide = WIDE.match(following)
    word = following[0] if is_wide else following.split(maxsplit=1)[0]
    # People wrap by hand too, so a line counts as full some way short of the longest.
    full = 0.75 * max(width, NARROWEST_WIDE if is_wide else WRAP_COLUMNS.start)
    is_full = width < WRAP_COLUMNS.stop and _columns(line) + 1 + _columns(word) > full
    return is_full or (word[0].islower() and not line.endswith((".", "!", "?")))


def _fit(pieces: list[Piece], counter: Encoder, origin: str) -> list[tuple[str, Role]]:
    """Cuts in two whatever is over its budget until nothing is. Each round counts all its pieces in one call."""
    pending: list[tuple[Address, Piece]] = [((index,), piece) for index, piece in enumerate(pieces)]
    concepts = []
    surely_fits = counter.surely_fits if isinstance(counter, BoundsTokens) else lambda *_: False
    while pending := [(address, piece) for address, piece in pending if piece.text.strip()]:
        texts = [piece.tidy() if len(piece.text) <= LONGEST_TOKEN * piece.budget else "" for _, piece in pending]
        unsure = [text for (_, piece), text in zip(pending, texts, strict=True) if not surely_fits(text, piece.budget)]
        counts = dict(zip(unsure, counter.count_tokens(unsure), strict=True))
        halves: list[tuple[Address, Piece]] = []
        for (address, piece), text in zip(pending, texts, strict=True):
            if text and counts.get(text, 0) <= piece.budget:
                concepts.append((address, text, piece.role))
            elif len(text) == 1:
                raise UserError(f"{origin}: the character {text!r} alone is over the budget of {piece.budget} tokens")
            else:
                # Text that needs three pieces is cut at a third, not in the middle.
                needed = math.ceil(counts[text] / piece.budget) if text else 2
                first, second = _cut(piece, share=(needed // 2) / needed)
                halves += [((*address, 0), first), ((*address, 1), second)]
        pending = halves
    return [(text, role) for _, text, role in sorted(concepts)]


def _cut(piece: Piece, *, share: float) -> tuple[Piece, Piece]:
    if not piece.seams:
        text = piece.text.strip()
        at = _break_point(text, share)
        return replace(piece, text=text[:at]), replace(piece, text=text[at:])
    ideal = share * len(piece.text)
    at = min(piece.seams, key=lambda seam: (seam.cost, abs(seam.offset - ideal))).offset
    before = [seam for seam in piece.seams if seam.offset < at]
    after = [Seam(offset - at, cost) for offset, cost in piece.seams if offset > at]
    return replace(piece, text=piece.text[:at], seams=before), replace(piece, text=piece.text[at:], seams=after)


def _break_point(text: str, share: float) -> int:
    """The best clause boundary that leaves no scrap; failing that a space, a sign, or any place at all."""
    ideal = max(1, int(share * len(text)))
    middle, anywhere = range(max(1, len(text) // 4), len(text) * 3 // 4 + 1), range(1, len(text))
    for pattern, allowed in (*((pattern, middle) for pattern in CLAUSE_ENDS), (SPACE, anywhere), (SIGN, middle)):
        if ends := [match.end() for match in pattern.finditer(text) if match.end() in allowed]:
            return min(ends, key=lambda end: abs(end - ideal))
    return ideal
