"""Chats, and questions with their answers."""

import csv
import json

import pytest

from data_prep.concepts import split_document
from data_prep.document import Document, Passage, Role
from data_prep.errors import UserError
from data_prep.sources import Source
from tests.synthetic import HashEncoder

ASK, REPLY = "I have two figs. How many are left?", "You ate none. Two are left."
CONCEPTS = [
    ("I have two figs.", Role.PROMPT),
    ("How many are left?", Role.PROMPT),
    ("You ate none.", Role.RESPONSE),
    ("Two are left.", Role.RESPONSE),
]


def turns(*words, speakers=("user", "assistant")):
    return [{"role": speakers[n % len(speakers)], "content": text} for n, text in enumerate(words)]


@pytest.fixture
def read(tmp_path):
    def read(*rows, name="a.jsonl", kind=""):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return list(Source.parse(f"{kind}{tmp_path / name}").documents())

    return read


ROWS = [
    {"messages": turns(ASK, REPLY)},
    {"messages": turns([{"type": "text", "text": ASK}], REPLY, speakers=("User", "MODEL"))},
    {"messages": turns("I have two figs.", "How many are left?", REPLY, speakers=("system", "user", "assistant"))},
    {"messages": json.dumps(turns(ASK, REPLY))},
    {"prompt": ASK, "messages": turns(ASK, REPLY)},
    {"id": 4, "conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": REPLY}]},
    {"Question": ASK, "Answer": REPLY},
    {"prompt": ASK, "completion": REPLY},
    {"prompt": turns(ASK), "completion": turns(REPLY, speakers=["assistant"])},
    {"prompt": ASK, "response": REPLY},
    {"instruction": ASK, "input": "", "output": REPLY},
    {"instruction": "I have two figs.", "input": "How many are left?", "output": REPLY},
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_every_layout_gives_the_same_prompts_and_responses(read, name):
    for row in ROWS:
        (document,) = read(row, name=name)
        assert split_document(document, HashEncoder()) == CONCEPTS, row


def test_a_table_of_questions_is_found_below_its_title(tmp_path):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([["Sums"], [], ["QUESTION", "ANSWER"], [ASK, REPLY]])
    (document,) = Source.parse(f"{tmp_path}/a.csv").documents()
    assert split_document(document, HashEncoder()) == CONCEPTS


def test_turns_keep_their_order_and_fenced_code_stays_code(read):
    (document,) = read({"messages": turns("Add.", "So, 2*3*4:\n```python\nx = 1\n```\nDone.", "And then?", 7)})
    assert document.passages == (
        Passage("Add.", role=Role.PROMPT),
        Passage("So, 2*3*4:", role=Role.RESPONSE),
        Passage("x = 1\n", "python", Role.RESPONSE),
        Passage("Done.", role=Role.RESPONSE),
        Passage("And then?", role=Role.PROMPT),
        Passage("7", role=Role.RESPONSE),
    )


def test_answers_to_one_prompt_share_a_split_but_a_greeting_ties_no_chats_together(read):
    first, again, *greeted = read(
        {"question": ASK, "answer": REPLY},
        {"messages": turns(ASK.upper(), "Two.")},
        *({"messages": turns("Hi", "Hello.", ask, "Yes.")} for ask in ("Is it late?", "Is it cold?")),
    )
    assert first.split_key == again.split_key
    assert len({document.split_key for document in (first, *greeted)}) == 3


def test_what_cannot_be_kept_is_reported(read):
    call = {"role": "assistant", "tool_calls": [{"name": "count"}]}
    items = read(
        {"question": ASK, "answer": None},
        {"messages": []},
        {"messages": turns(ASK, REPLY, speakers=("Ada", "Ben"))},
        {"messages": [*turns([{"type": "image_url"}, {"text": ASK}]), call, *turns(REPLY, speakers=["assistant"])]},
    )
    assert [item.reason for item in items[:-1]] == [
        *["row with no prompt or no response"] * 2,
        "chat with a speaker other than user, assistant, system or tool",
        "part of a prompt or response that is not text",
        "call of a tool in a chat",
    ]
    assert split_document(items[-1], HashEncoder()) == CONCEPTS
    with pytest.raises(UserError, match=r"line 1: a turn of a chat should have role and content.*'who'"):
        read({"messages": [{"who": "Ada", "says": ASK}]})


@pytest.mark.parametrize("text", [{"text": "Figs."}, {"sentences": ["Figs."]}])
def test_a_column_of_text_counts_first_unless_the_kind_is_named(read, text):
    row = {"question": ASK, "answer": REPLY} | text
    assert [passage.text for passage in read(row)[0].passages] == ["Figs."]
    assert split_document(read(row, kind="chat:")[0], HashEncoder()) == CONCEPTS


def test_messages_that_are_no_turns_are_rows_of_text(read, tmp_path):
    found = read({"messages": [{"from": "Ada", "text": "Figs."}]}, name="a.json")
    assert found == [Document((Passage("Figs."),), f"{tmp_path}/a.json, item 1")]
