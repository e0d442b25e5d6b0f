"""Parallel text, in each form that it is published in."""

import gzip
import json

import pytest

from data_prep.document import Document, LeftOut, Role
from data_prep.errors import UserError
from data_prep.sources import Source
from data_prep.sources.options import Options
from data_prep.sources.schemas import implied_by

PAIRS = [('"Hello, world', '"Hallo, Welt'), ("The bear sleeps.", "Der Bär schläft.")]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, lines):
        content = "".join(f"{line}\n" for line in lines).encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    write("news.en", [en for en, _ in PAIRS])
    write("news.de.gz", [f"\ufeff{PAIRS[0][1]}\r", f"{PAIRS[1][1]}\r", "", ""])
    return write


def read(spec):
    documents = [item for item in Source.parse(spec).documents() if isinstance(item, Document)]
    assert all([p.role for p in document.passages] == [Role.PROMPT, Role.RESPONSE] for document in documents)
    return [tuple(passage.text for passage in document.passages) for document in documents]


def test_every_form_gives_the_same_pairs(files):
    files("commentary-v18.de-en.tsv.gz", [f"{de}\t{en}\n\t" for en, de in PAIRS])
    files("headed.de-en.tsv", ["EN\tDE", *map("\t".join, PAIRS)])
    files("bare.tsv", map("\t".join, PAIRS))
    files("rows.jsonl", [json.dumps({"de": de, "en": en}) for en, de in PAIRS])
    files("hub.jsonl", [json.dumps({"translation": {"de": de, "en": en}}) for en, de in PAIRS])
    files("sheet.csv", ["German;English", '"""Hallo, Welt";"""Hello, world"', "Der Bär schläft.;The bear sleeps."])
    for spec in (
        "parallel:news.en,response=news.de.gz",
        "parallel:commentary-v18.de-en.tsv.gz",
        "parallel:headed.de-en.tsv,quotes=no",
        "parallel:bare.tsv,header=0,quotes=no,prompt=1,response=2",
        "parallel:rows.jsonl",
        "parallel:hub.jsonl",
        "parallel:sheet.csv,prompt=English,response=German",
    ):
        assert read(spec) == PAIRS, spec
    assert read("parallel:commentary-v18.de-en.tsv.gz,prompt=de,response=en") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("lines", [["Eins"], ["Eins", "Zwei", "Drei"], ["Eins", "", "Zwei"], ["Ei\rns", "Zwei"]])
def test_misaligned_files_give_no_pair(files, lines):
    files("off.de", lines)
    with pytest.raises(UserError, match="not aligned"):
        next(Source.parse("parallel:news.en,response=off.de").documents())


def test_an_empty_side_is_reported_and_shifts_no_later_pair(files):
    files("gap.de", ["", PAIRS[1][1]])
    spec = "parallel:news.en,response=gap.de"
    assert read(spec) == PAIRS[1:]
    assert LeftOut("pair with an empty side", "news.en, line 1") in list(Source.parse(spec).documents())


def test_a_sentence_keeps_its_split_however_it_is_spaced_or_translated(files):
    files("other.de-en.tsv", ["Der Bär ruht .\tthe bear sleeps ."])
    first, second = Source.parse("parallel:news.en,response=news.de.gz").documents()
    (again,) = Source.parse("parallel:other.de-en.tsv").documents()
    assert again.split_key == second.split_key != first.split_key


def test_editing_the_translations_changes_the_fingerprint(files):
    source = Source.parse("parallel:news.en,response=news.de.gz")
    before = source.fingerprint()
    files("news.de.gz", ["Eins", "Zwei"])
    assert source.fingerprint() != before


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("parallel:news.en", "add ,response=FILE"),
        ("parallel:news.en,response=absent.de", "is not a file"),
        ("parallel:news.en,response=./news.en", "is the file of the prompts"),
        ("text:news.en,response=news.de.gz", "are for the kind parallel"),
        ("parallel:scored.de-en.tsv", "more than two columns"),
        ("parallel:news.fr-en.tsv", "prompt=NAME,response=NAME"),
        ("parallel:news.fr-en.tsv,response=en", 'both "en"'),
    ],
)
def test_a_mistake_is_named(files, spec, message):
    files("news.fr-en.tsv", ["Oui\tYes"])
    files("scored.de-en.tsv", ["1.21\tJa\tYes"])
    with pytest.raises(UserError, match=message):
        read(spec)


def test_language_columns_alone_do_not_make_rows_parallel_but_a_wmt_name_does(files):
    files("tales.jsonl", [json.dumps({"sentences": ["One.", "Two."], "en": "Title", "de": "Titel"})])
    (document,) = Source.parse("tales.jsonl").documents()
    assert [passage.text for passage in document.passages] == ["One.", "Two."]
    assert implied_by("wmt14_translate", Options()) == "parallel"
