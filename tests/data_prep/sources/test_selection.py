"""What `split=` chooses, and what is left out without it."""

from collections import Counter
from pathlib import Path

import pytest

from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.sources import Source

FILES = {
    "rows.csv": "Split,text\ntrain,A\nTEST,B\n Dev ,C\nextra,D\n,E\ntest,F\n",
    "plain.csv": "text\nA\n",
    "hive/split=train/lang=en/a.jsonl": '{"text": "A"}',
    "hive/Split=Validation/a.jsonl": '{"text": "B"}',
    "hive/split=test/a.txt": "C",
    "shards/0.jsonl": '{"text": "A", "split": "train"}',
    "shards/1.jsonl": '{"text": "B", "split": "val"}',
    "shards/notes.txt": "C",
    "pairs.csv": "en,de,split\nA,X,train\nB,Y,valid\n",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def held_out(what, split):
    return f"{what} marked as held out; read it with ,split={split}"


@pytest.mark.parametrize(
    ("spec", "texts", "reasons"),
    [
        ("rows.csv", "ADE", {held_out("row", "test"): 2, held_out("row", "dev"): 1}),
        ("rows.csv,split=train", "A", {"row outside split=train": 5}),
        ("rows.csv,split=Test", "BF", {"row outside split=test": 4}),
        ("hive", "A", {held_out("file", "validation"): 1, held_out("file", "test"): 1}),
        ("hive,split=train", "A", {"file outside split=train": 2}),
        ("hive/**/*.jsonl,split=validation", "B", {"file outside split=validation": 1}),
        ("hive/split=test/a.txt", "", {held_out("file", "test"): 1}),
        ("hive/split=test/a.txt,split=test", "C", {}),
        ("shards,split=val", "B", {"row outside split=val": 1, "file outside split=val": 1}),
        ("parallel:pairs.csv", "A", {held_out("row", "valid"): 1}),
    ],
)
def test_the_chosen_rows_are_read_and_the_others_counted(spec, texts, reasons):
    items = list(Source.parse(spec).documents())
    assert "".join(item.passages[0].text for item in items if isinstance(item, Document)) == texts
    assert Counter(item.reason for item in items if isinstance(item, LeftOut)) == reasons


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("plain.csv,split=train", 'no filled "split" column and no folder such as split=train/'),
        ("shards/notes.txt,split=train", 'no filled "split" column'),
        ("parallel:shards/notes.txt,response=plain.csv,split=train", 'no filled "split" column'),
        ("rows.csv,split=val", "nothing in rows.csv is marked as split=val; .* dev, extra, test, train"),
        ("hive,split=dev", "nothing in hive is marked as split=dev; .* test, train, validation"),
        ("stdlib:reference,split=train", "no use for the option split="),
    ],
)
def test_a_split_that_chooses_nothing_is_refused_with_the_cause(spec, message):
    with pytest.raises(UserError, match=message):
        list(Source.parse(spec).documents())


def test_each_choice_has_its_own_fingerprint_and_size():
    assert len({Source.parse(f"rows.csv{option}").fingerprint() for option in ("", ",split=train", ",split=test")}) == 3
    assert Source.parse("hive,split=test").size() == len("C")
