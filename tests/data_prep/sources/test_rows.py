"""Records in every format, and the options that say how to read them."""

import bz2
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.sources import Source

TEXTS = ['Café, "好"; one.', "Two\nlines."]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = 'id,text\n0,"Café, ""好""; one."\n1,"Two\nlines."\n'


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(spec, content=None):
    if content is not None:
        path = Path(spec.partition(",")[0].rpartition(":")[2])
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Source.parse(spec).documents())


def texts(items):
    return [[passage.text for passage in item.passages] for item in items if isinstance(item, Document)]


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


SAME = {
    "a.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": CSV.replace(',"', ';"').replace("id,", "id;"),
    "excel.csv": "sep=;\n" + CSV.replace(',"', ';"').replace("id,", "id;"),
    "a.tsv": CSV.replace(',"', '\t"').replace("id,", "id\t"),
    "header.csv": CSV.replace("id,text", " ID , Text "),
    "title.csv": "My texts\nSaved in May, 2024\n,\n" + CSV,
    "blank.csv": CSV.replace("\n1,", "\n\n,\nid,text\n2,\n3,NULL\n1,"),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "column.csv,column=Body Text": CSV.replace("text", "body_text"),
    "bare.csv,header=0,column=2": CSV.partition("\n")[2],
    "wide.csv,encoding=utf-16": CSV.encode("utf-16"),
    "tilde.csv,separator=~": CSV.replace(',"', '~"').replace("id,", "id~"),
    "a.json": json.dumps(RECORDS),
    "strings.json": json.dumps(TEXTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "lines.json": JSON_LINES,
    "frames.jsonl.zst": b"".join(map(zstd, JSON_LINES.splitlines(keepends=True))),
    "nested.jsonl,column=pair.en": "".join(json.dumps({"pair": {"en": text}}) + "\n" for text in TEXTS),
    "a.parquet": parquet([*RECORDS, {"id": 2, "text": None}]),
    "a.txt": f"<|endoftext|>\n{TEXTS[0]}\n<|endoftext|>\n{TEXTS[1]}<|endoftext|>\n",
    "marks.txt,separator=%%": f"{TEXTS[0]}\n%%\n{TEXTS[1]}\n",
}


@pytest.mark.parametrize("spec", SAME)
def test_the_same_records_give_the_same_documents_however_they_are_saved(spec):
    assert texts(read(spec, SAME[spec])) == [[text] for text in TEXTS]


@pytest.mark.parametrize(
    ("spec", "content", "message"),
    [
        ("a.csv", "id,body\n1,x\n", "a.csv, line 1: .*'body'.*,column=NAME"),
        ("a.csv", "id,kind,body\n1,text,x\n", "a.csv, line 1: .*,column=NAME"),
        ("a.csv", "id,text\n1,One, two.\n", "a.csv, line 2: 3 cells under 2 columns.*,separator="),
        ("a.csv", "text,Text\na,b\n", "a.csv, line 1: two columns"),
        ("a.tsv", 'id\ttext\n1\t"Go," he said.\n', "a.tsv, line 2: .*,quotes=no"),
        ("a.csv", b"text\ncaf\xe9\n", "a.csv, line 2: not UTF-8.*,encoding=cp1252"),
        ("a.csv", "sentence\nOne.\n", "a.csv, line 2: .*,rows=sentences"),
        ("a.csv,group=story", CSV, "line 2: group=story is not among"),
        ("a.csv,colum=x", CSV, "colum= is not an option"),
        ("a.csv,rows=lines", CSV, "should be one of documents"),
        ("a.csv,encoding=zip", CSV, "not a text encoding"),
        ("a.txt,column=x", "One.", "no use for the option column="),
        ("a.json", '[\n{"text": "x"},\n{"text" "y"}]', "a.json, line 3: expected JSON"),
        ("a.tsv", 'name\ttext\nAda\t"Go on.\nBen\tNo."\n', "line 2: .*runs on to line 3.*,quotes=no"),
        ("a.csv", 'id,text,n\nr1,"Go on.,4\nr2,No.",5\n', "line 2: .*runs on to line 3.*,quotes=no"),
        ("a.csv", "story_id,text\n7,One.\n8,Two.\n7,Three.\n", "line 4: the rows of story_id '7' are not together"),
        ("a.parquet", parquet(RECORDS)[:-9], "cannot be read as Parquet"),
        ("a.jsonl.zst", zstd(JSON_LINES)[:-9], "cannot be read"),
        ("a.jsonl.bz2", bz2.compress(JSON_LINES.encode())[:-9], "cannot be read"),
        ("a.json", "[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_what_is_ambiguous_or_broken_is_named_with_its_remedy(spec, content, message):
    with pytest.raises(UserError, match=message):
        read(spec, content)


def test_bare_quotes_can_be_text():
    assert texts(read("a.tsv,quotes=no", 'id\ttext\n1\t"Go," he said.\n')) == [['"Go," he said.']]


def test_a_cell_of_several_lines_is_one_cell_unless_its_lines_look_like_rows():
    assert texts(read("a.csv", 'id,text\n1,"Dear Ada\nYours, Ben"\n')) == [["Dear Ada\nYours, Ben"]]
    assert texts(read("a.tsv,quotes=yes", 'id\ttext\n1\t"Go on.\n2\tNo."\n')) == [["Go on.\n2\tNo."]]


def test_rows_of_one_document_are_joined_and_their_id_decides_no_split():
    items = read("a.csv", "Document ID,text\na,One.\na,\na,Two.\nb,Three.\nc,Four.\n")
    assert texts(items) == [["One.", "Two."], ["Three."], ["Four."]]
    assert LeftOut("no text", "a.csv, line 3") in items
    assert {item.split_key for item in items if isinstance(item, Document)} == {None}
    assert texts(read("a.csv,rows=documents")) == [["One."], ["Two."], ["Three."], ["Four."]]
    assert texts(read("b.csv,rows=sentences", "sentence\nOne.\nTwo.\n")) == [["One.", "Two."]]
    assert texts(read("c.csv,group=tale", "tale,text\n1,One.\n1,Two.\n2,Three.\n")) == [["One.", "Two."], ["Three."]]


@pytest.mark.parametrize(
    ("spec", "content"),
    [
        ("concepts:a.txt", "One. Two.\nThree\n\n\nFour\n"),
        ("a.json", '[["One. Two.", "Three"], ["Four"]]'),
        ("a.jsonl", '{"concepts": ["One. Two.", "Three"]}\n{"concepts": ["Four"]}'),
        ("a.csv,rows=concepts", "doc_id,text\n1,One. Two.\n1,Three\n2,Four\n"),
    ],
)
def test_ready_made_concepts_stay_as_they_are(spec, content):
    items = read(spec, content)
    assert texts(items) == [["One. Two.", "Three"], ["Four"]]
    assert {passage.form for item in items for passage in item.passages} == {"concept"}


def test_options_belong_to_one_source_and_to_its_fingerprint():
    Path("a,b=c.csv").write_text("text,other\nOne.,Two.\n")
    plain, other = Source.parse("a,b=c.csv"), Source.parse("x=a,b=c.csv,column=other")
    assert (texts(plain.documents()), texts(other.documents())) == ([["One."]], [["Two."]])
    assert other.domain == "x"
    assert plain.fingerprint() != other.fingerprint()


def test_a_folder_reports_the_files_beside_its_corpus():
    read("d/a.csv", CSV)
    Path("d/info.json").write_text('{"licence": "MIT"}')
    items = read("d")
    assert len(texts(items)) == 2
    assert [item.origin for item in items if isinstance(item, LeftOut)] == ["d/info.json"]
