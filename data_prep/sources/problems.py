"""Programming problems: each solution is a document that opens with its problem. Nothing is ever run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.document import Document, LeftOut, Passage, Role
from data_prep.fingerprints import normalised
from data_prep.sources import json_rows, markdown
from data_prep.sources.lines import read_whole
from data_prep.sources.options import Options
from data_prep.sources.row import Row

APPS_FILES = {"question.txt": "question", "starter_code.py": "starter_code", "solutions.json": "solutions"}
CONTEST_LANGUAGES = {1: "python", 2: "cpp", 3: "python", 4: "java"}
HEADING = re.compile(r"^-{3,9} ?(\w[^\n-]{0,60})-{3,9}:?[ \t]*$", re.MULTILINE)
LOOKS_LIKE_MARKDOWN = re.compile(r"^```|^#+ [A-Z][a-z]", re.MULTILINE)
LONGEST_TEST = 500  # characters; a longer one is a heap of numbers


def apps_files(question: Path) -> list[Path]:
    """What is read of a problem's folder. Links count only where the user has named one, with a glob."""
    files = (question.with_name(name) for name in APPS_FILES)
    return [file for file in files if file.is_file() and (question.is_symlink() or not file.is_symlink())]


def apps_folder(path: Path, options: Options) -> Iterator[Row]:
    """A problem's folder as the row that Hugging Face has for it. Its other files are read with its question."""
    if path.name == "question.txt":
        texts = {APPS_FILES[file.name]: read_whole(file, options.encoding) for file in apps_files(path)}
        yield Row({"solutions": None} | texts, str(path.parent))


def apps(row: Row, options: Options) -> Iterator[Document | LeftOut]:
    question = row.text("question")
    prompt = [*_statement(question, row.origin), Passage(row.optional("starter_code"), "python")]
    solutions = [Passage(row.as_text(code, "solutions"), "python") for code in json_rows.list_in(row, "solutions")]
    return _documents(row, options, question, prompt, solutions)


def code_contests(row: Row, options: Options) -> Iterator[Document | LeftOut]:
    description = row.text("description")
    prompt = [Passage(description), *map(Passage, _limits(row))]
    solutions = [
        Passage(solution.text("solution"), _language(solution.values.get("language")))
        for solution in json_rows.records_in(row, "solutions")
    ]
    tests = [
        f"Input:\n{test.text('input').strip()}\nOutput:\n{test.text('output').strip()}"
        for test in json_rows.records_in(row, "public_tests")
    ]
    short = [Passage(test, "code", Role.PROMPT) for test in tests if len(test) <= LONGEST_TEST]
    return _documents(row, options, description, prompt, solutions, short[:1])


def _documents(
    row: Row,
    options: Options,
    statement: str,
    prompt: Sequence[Passage],
    solutions: Sequence[Passage],
    test: Sequence[Passage] = (),
) -> Iterator[Document | LeftOut]:
    if not statement.strip():
        yield LeftOut("no text", row.origin)
        return
    # By its words, not its number: APPS reuses numbers between its parts, and shares problems with CodeContests.
    key = "problem " + normalised(statement).decode()[:200]
    opening = [replace(passage, role=Role.PROMPT) for passage in prompt if passage.text.strip()]
    distinct = list(dict.fromkeys(solution for solution in solutions if solution.text.strip()))
    kept = distinct[: options.solutions]
    for number, solution in enumerate(kept, start=1):
        yield Document(
            (*opening, replace(solution, role=Role.RESPONSE), *test), f"{row.origin}, solution {number}", key
        )
    if not kept:
        yield Document((*opening, *test), row.origin, key)
    yield from [LeftOut("solution past solutions=, or repeated", row.origin)] * (len(solutions) - len(kept))


def _statement(text: str, origin: str) -> Sequence[Passage]:
    """Codewars writes Markdown. Elsewhere a star is a product, and headings lie between dashes."""
    if LOOKS_LIKE_MARKDOWN.search(text) and not HEADING.search(text):
        return markdown.passages(text, origin)
    return [Passage(HEADING.sub(r"\n\1\n", text))]


def _limits(row: Row) -> Iterator[str]:
    time, memory = row.values.get("time_limit"), row.values.get("memory_limit_bytes")
    parts = [time.get("seconds") or 0, time.get("nanos") or 0] if isinstance(time, dict) else [0, 0]
    if all(isinstance(part, int) for part in parts) and any(parts):
        seconds = parts[0] + parts[1] / 1e9
        yield f"The time limit is {seconds:g} second{'s' * (seconds != 1)}."
    if isinstance(memory, int) and memory > 0:
        yield f"The memory limit is {memory / 1e6:.0f} megabytes."


def _language(label: object) -> str:
    """Hugging Face stores a number, and the original a name."""
    names = {"PYTHON": 1, "CPP": 2, "PYTHON3": 3, "JAVA": 4}
    return CONTEST_LANGUAGES.get(label if isinstance(label, int) else names.get(str(label), 0), "code")
