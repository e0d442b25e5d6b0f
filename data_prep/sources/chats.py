"""Chats, and questions with their answers: a row is a document of prompts and responses."""

from collections.abc import Iterator
from dataclasses import replace

from data_prep.document import Document, LeftOut, Passage, Role
from data_prep.fingerprints import normalised
from data_prep.sources import json_rows, markdown
from data_prep.sources.options import Options
from data_prep.sources.row import NoText, Row, is_null

CHATS = ("messages", "conversations", "conversation")  # columns that hold a list of turns
# The prompt's column and the response's.
EXCHANGES = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
SIGNS = (*({column} for column in CHATS), *map(set, EXCHANGES))
BEFORE, AFTER = ("system", "system_prompt"), ("context", "input")  # more of the prompt, around its own column
SPEAKERS = {
    **dict.fromkeys(("user", "human", "system", "developer", "tool", "function", "observation"), Role.PROMPT),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), Role.RESPONSE),
}


def of_row(row: Row, options: Options) -> Iterator[Document | LeftOut]:
    passages = []
    for item in _items(row):
        if isinstance(item, LeftOut):
            yield item
        elif item.text.strip():
            passages.append(item)
    if any(passage.role == Role.CONTEXT for passage in passages):
        yield LeftOut("chat with a speaker other than user, assistant, system or tool", row.origin)
    elif {passage.role for passage in passages} != {Role.PROMPT, Role.RESPONSE}:
        yield LeftOut("row with no prompt or no response", row.origin)
    else:
        # Every prompt and not only the first, which in many chats is the same greeting.
        prompts = " ".join(passage.text for passage in passages if passage.role == Role.PROMPT)
        yield Document(tuple(passages), row.origin, "prompt " + normalised(prompts).decode())


def _items(row: Row) -> Iterator[Passage | LeftOut]:
    chat = next((column for column in CHATS if column in row.values), None)
    exchange = next((columns for columns in EXCHANGES if set(columns) <= row.values.keys()), None)
    if exchange and not (chat and row.label(chat)):
        roles = dict.fromkeys((*BEFORE, exchange[0], *AFTER), Role.PROMPT) | {exchange[1]: Role.RESPONSE}
        for column, role in roles.items():
            yield from _content(row, column, role)
    elif chat:
        for column in BEFORE:
            yield from _content(row, column, Role.PROMPT)
        for turn in json_rows.records_in(row, chat):
            yield from _turn(turn)
    else:
        wanted = ", ".join((*CHATS, *map(" with ".join, EXCHANGES)))
        raise NoText(f"{row.origin}: a chat's columns ({wanted}) are not among {list(row.values)!r:.200}")


def _turn(turn: Row) -> Iterator[Passage | LeftOut]:
    speaker, words = next((names for names in json_rows.TURNS if names[0] in turn.values), (None, ""))
    calls_tool = turn.values.get("tool_calls") or turn.values.get("function_call")
    if speaker is None or not (words in turn.values or calls_tool):
        wanted = ", or ".join(map(" and ".join, json_rows.TURNS))
        raise NoText(f"{turn.origin}: a turn of a chat should have {wanted}, not {list(turn.values)!r:.200}")
    if calls_tool:
        yield LeftOut("call of a tool in a chat", turn.origin)
    yield from _content(turn, words, SPEAKERS.get(turn.label(speaker).lower(), Role.CONTEXT))


def _content(row: Row, column: str, role: Role) -> Iterator[Passage | LeftOut]:
    """Text or a number; or a list of those, of turns, or of parts such as {"type": "text", "text": "Hello."}."""
    value = row.values.get(column)
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            part = Row.of(item, row.origin)
            if any(speaker in part.values for speaker, _ in json_rows.TURNS):
                yield from _turn(part)
            elif isinstance(part.values.get("text"), str):
                yield from _content(part, "text", role)
            else:
                yield LeftOut("part of a prompt or response that is not text", row.origin)
        elif not is_null(item):
            text = row.as_text(str(item) if isinstance(item, int | float) else item, column)
            yield from (replace(passage, role=role) for passage in markdown.prose_and_code(text))
