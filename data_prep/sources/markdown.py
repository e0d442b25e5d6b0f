"""Markdown: a file is a document, without its front matter and markup. Code blocks stay code."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.tasklists import tasklists_plugin

from data_prep.concepts import paragraphs
from data_prep.document import Document, Passage
from data_prep.errors import UserError
from data_prep.sources.lines import read_whole
from data_prep.sources.options import Options
from data_prep.syntax import form_of

MAX_NESTING = 100
PARSER = (
    MarkdownIt("commonmark", {"maxNesting": MAX_NESTING})
    .enable(["table", "strikethrough"])
    .use(footnote_plugin, inline=False, move_to_end=False)
    .use(tasklists_plugin)
)
FRONT_MATTER = re.compile(r"\s*+(---|\+\+\+)[ \t]*\n((?s:.*?))^(?:\1|\.\.\.)[ \t]*$", re.MULTILINE)
YAML_KEY = re.compile(r"[\w\"'$@][\w\"' .:/-]{0,60}?:(?:\s|$)|[\w-]++ ?[:=]")
YAML_REST = re.compile(r"[\s#\]}]|- |$")  # the rest of a value, a comment or a blank line
UNSEEN = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
BLOCK_TAG = re.compile(r"</?(?:p|div|li|t[rdh]|d[td]|br|h[1-6]|summary|pre|blockquote)\b[^<>]*>", re.IGNORECASE)
TAG = re.compile(r"<(?:[/!?]|([A-Za-z][\w:-]*+))([^<>]*+)>")
CLOSING_TAG = re.compile(r"</([A-Za-z][\w:-]*+)\s*+>")
# Elements that need no closing tag, or often lack it.
LEFT_OPEN = re.compile(r"[bh]r|wbr|p|li|t[dhr]|d[dt]|[ou]l|div|span|center|font|em|strong|small|su[bp]|[biu]|BR|HR|LI")


def read(path: Path, options: Options) -> Iterator[Document]:
    yield Document(passages(read_whole(path, options.encoding), str(path)), str(path))


def passages(text: str, origin: str) -> tuple[Passage, ...]:
    # Pasted text has no-break spaces, after which "#" and "1." would not count as markup.
    tokens = PARSER.parse(_without_front_matter(text.replace("\xa0", " ")))
    # The parser would skip whatever lies deeper.
    if any(token.level >= MAX_NESTING - 1 for token in tokens):
        raise UserError(f"{origin} nests lists or quotations deeper than the limit of {MAX_NESTING} levels")
    closed = {name.lower() for name in CLOSING_TAG.findall(text)}
    return tuple(passage for passage in _passages(tokens, closed) if passage.text.strip())


def prose_and_code(text: str) -> Iterator[Passage]:
    """For text that may not be Markdown: fenced blocks are code, and the rest stays as it is written."""
    if "```" not in text:
        yield Passage(text)
        return
    lines, done = text.splitlines(), 0
    for token in PARSER.parse("\n".join(lines)):
        if token.type == "fence" and token.map:
            yield Passage("\n".join(lines[done : token.map[0]]))
            yield _code(token)
            done = token.map[1]
    yield Passage("\n".join(lines[done:]))


def _without_front_matter(text: str) -> str:
    """A page may also open with a rule, so what lies between two of them must look like YAML in every line."""
    if not (found := FRONT_MATTER.match(text)):
        return text
    fence, body = found.groups()
    keys = [line for line in body.split("\n") if not YAML_REST.match(line)]
    if not keys:
        is_yaml = not body.strip()
    else:
        # A blank line and then a capital are the way of prose, as in "Note: read this first."
        is_prose = not body.partition("\n")[0].strip() and keys[0][0].isupper()
        is_yaml = not is_prose and all(map(YAML_KEY.match, keys))
    return text[found.end() :] if is_yaml or fence == "+++" else text


def _passages(tokens: list[Token], closed: set[str]) -> Iterator[Passage]:
    cells: list[str] | None = None
    for token in tokens:
        match token.type:
            case "fence" | "code_block":
                yield _code(token)
            case "html_block":
                yield Passage(_visible(token.content, closed))
            case "tr_open":
                cells = []
            case "inline" if cells is not None:
                cells.append(_plain(token, closed))
            case "tr_close":
                yield Passage("; ".join(filter(None, cells or [])))
                cells = None
            case "inline":
                yield Passage(_plain(token, closed))


def _code(block: Token) -> Passage:
    return Passage(block.content, form_of(block.info.strip().partition(" ")[0]))


def _plain(inline: Token, closed: set[str]) -> str:
    """The words of a heading, paragraph or cell. Images and link targets are left behind."""
    words = []
    for token in inline.children or []:
        if token.type in ("text", "code_inline"):
            words.append(token.content)
        elif token.type in ("softbreak", "hardbreak"):
            words.append("\n")
        elif token.type == "html_inline" and (tag := TAG.fullmatch(token.content)):
            words.append(" " if BLOCK_TAG.match(tag[0]) else _unless_markup(tag, closed))
    return "\n\n".join(paragraphs("".join(words), is_wrapped=True))


def _visible(block: str, closed: set[str]) -> str:
    """What a browser would show, with a blank line between blocks. `html.parser` takes quadratic time on open tags."""
    text = BLOCK_TAG.sub("\n\n", " ".join(UNSEEN.sub("", block).split()))
    return html.unescape(TAG.sub(lambda tag: _unless_markup(tag, closed), text)).strip()


def _unless_markup(tag: re.Match[str], closed: set[str]) -> str:
    """`List<String>` and `<your name>` are text: they set no attribute, and nothing in the page closes them."""
    name, rest = tag.groups()
    if name is None or "=" in rest or rest.endswith("/") or name.lower() in closed:
        return ""
    return "" if LEFT_OPEN.fullmatch(name) and not rest.strip() else tag[0]
