"""Results as text for a terminal."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in (header, *rows)
    )


def printable(text: str) -> str:
    """Corpus text on one line, with no character that a terminal would obey."""
    return escaped(" ".join(text.split()))


def escaped(text: str) -> str:
    """The same, but with its lines."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
