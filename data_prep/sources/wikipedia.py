"""Wikipedia: an article's running text, without what extracting it from wiki markup leaves behind."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from data_prep.document import Document, Passage
from data_prep.errors import UserError
from data_prep.sources import json_rows
from data_prep.sources.lines import read_lines
from data_prep.sources.options import Options
from data_prep.sources.row import Row

END_MATTER = re.compile(
    r"^[ \t=]*+(?:Section::::)?(?:See also|References|Further reading|External links)[ \t=.]*+$",
    re.MULTILINE,
)
ENTITY = re.compile(r"&(?:#?\w{1,8});")
# Tags are known by name, because an article may speak of `complex<double>` or of `<STX>`.
BREAKS = r"br|hr|p|div|poem|li|[uod]l|d[dt]|blockquote|center"
MARKS = (
    r"[abiqsu]|ref|references|nowiki|templatestyles|\w{0,4}include\w{0,4}|su[bp]|small|big|span|font|em|strong|abbr"
    r"|cite|code|tt|samp|kbd|var|dfn|mark|del|ins|strike|bd[io]|ruby|r[bpt]|wbr|pre|chem|ce|math|section|score|hiero"
    r"|gallery|timeline|graph|map(?:frame|link)|imagemap|indicator|source|syntaxhighlight"
)
ATTRIBUTES = r"(?:\s[^<>=]{0,40}=[^<>]{0,500}|\s?/?)"
CELL_STYLE = re.compile(r"\b(?:colspan|rowspan|scope|style|v?align|bgcolor|width|class) ?= ?[^|\n]{1,200}\|")
TABLE_LINE = re.compile(r"^(?:!|[^\n|]*+\|).*", re.MULTILINE)  # or prose that has a bar
LONGEST_CELL = 8  # words
# Lengths are bounded, so that an opening with no end costs little.
RESIDUE = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"(?i)<(ref|gallery|timeline|score|mapframe)\b[^<>]{0,500}(?<!/)>[^<]{0,2000}</\1>", ""),
        (r"<math\b[^<>]{0,200}>[^<]{0,2000}</math>", "(formula)"),
        (rf"(?i)</?(?:{BREAKS}){ATTRIBUTES}>", " "),
        (rf"(?i)</?(?:{MARKS}){ATTRIBUTES}>", ""),
        (r"\{\{[^{}]{0,2000}\}\}|__[A-Z]{3,20}__|'''", ""),
        (r"^(?:\[\[)?(?:Category:|File:|Image:|thumb\||\{\||\|).*", ""),
        (r"\[\[(?:[^][|]{0,200}\|)?([^][|]{0,200})\]\]", r"\1"),
        (r"^(?:Section::::|BULLET::::- ?|={2,6} ?)| ?={2,6}$", ""),
        (r"^(?:Notes|Footnotes)\.?\s{0,20}\Z", ""),  # earlier in an article, such a section is part of it
        (r"\bformula_\d+", "(formula)"),
        (r"\bcodice_\d+", "(code)"),
        # Brackets that held a pronunciation.
        (r"\([ ,;]{1,20}", "("),
        (r"[ ,;]{1,20}\)", ")"),
        (r" \(\)", ""),
    )
]


def article(row: Row, options: Options) -> Iterator[Document]:
    title, text = row.optional("title").strip(), row.text("text").strip()
    text = ENTITY.sub(lambda entity: html.unescape(entity[0]), END_MATTER.split(text, maxsplit=1)[0])
    for pattern, replacement in RESIDUE:
        text = pattern.sub(replacement, text)
    text = TABLE_LINE.sub(lambda line: "" if _is_table_row(line[0]) else line[0], text)
    opening, _, rest = text.partition("\n")
    passage = Passage((rest if opening.strip() == title else text).strip())
    yield Document((passage,), row.origin)


def _is_table_row(line: str) -> bool:
    """Prose has these signs too, in a norm, ||x||, and in the name of the !Kung."""
    if CELL_STYLE.search(line) or line.startswith("! "):
        return True
    is_terse = all(len(cell.split()) <= LONGEST_CELL for cell in re.split(r"\|\||!!", line))
    return (line.startswith("!") or "||" in line) and is_terse and not line.rstrip().endswith(".")


def extracted(path: Path, options: Options) -> Iterator[Row]:
    """WikiExtractor's files: `<doc>` elements, which are not valid XML, or with `--json` JSON Lines."""
    opening, title, lines = 0, "", list[str]()
    for number, line in read_lines(path, options.encoding):
        if opening and line.strip() == "</doc>":
            yield Row({"title": title, "text": "".join(lines)}, f"{path}, line {opening}")
            opening = 0
        elif line.lstrip().startswith("<doc "):
            if opening:
                break
            found = re.search(r' title="(.*)"', line)
            opening, title, lines = number, html.unescape(found[1]) if found else "", []
        elif opening:
            lines.append(line)
        elif line.startswith("{") and not lines:
            yield from json_rows.lines(path, options)
            return
        elif line.strip():
            raise UserError(f"{path}, line {number}: expected WikiExtractor's <doc ...>; run it on a raw dump first")
    if opening:
        raise UserError(f"{path}, line {opening}: this <doc> has no </doc>, so the file is cut short")
