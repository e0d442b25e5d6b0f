import gzip
import json
import lzma

import pytest

from data_prep.document import Document, LeftOut, Passage
from data_prep.errors import UserError
from data_prep.sources import Source, divide, lines, text


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Source.parse(str(path)).documents())


def passages(items):
    return [item.passages for item in items if isinstance(item, Document)]


CLEAN = {
    "a.txt": "Café 好.\n\nTwo.\n",
    "a.md": "---\ntitle: x\n---\n# Café\n\nTwo.\n\n```py\nx = 1\n```\n",
    "a.jsonl": '{"text": "Café\u2028好."}\n{"text": "Two."}\n',
    "a.py": "def café():\n    return 1\n",
}
SAVED = {
    "bom": lambda name, content: (name, "\ufeff" + content),
    "crlf": lambda name, content: (name, content.replace("\n", "\r\n")),
    "cr": lambda name, content: (name, content.replace("\n", "\r")),
    "gzip": lambda name, content: (f"{name}.gz", gzip.compress(content.encode())),
    "xz": lambda name, content: (f"{name}.xz", lzma.compress(content.encode())),
    "capitals": lambda name, content: (name.upper(), content),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_as_users_save_it_gives_the_clean_result(tmp_path, name, way):
    clean = passages(read(tmp_path / name, CLEAN[name]))
    other_name, content = SAVED[way](name, CLEAN[name])
    assert "afé" in clean[0][0].text
    assert passages(read(tmp_path / other_name, content)) == clean


def test_json_lines_pass_over_blank_rows_and_report_rows_without_text(tmp_path):
    path = tmp_path / "a.jsonl"
    assert read(path, '{"id": 1, "text": "One."}\n\n{"text": null}\n{"text": " "}\n{" Text": "Two."}') == [
        Document((Passage("One."),), f"{path}, line 1"),
        LeftOut("no text", f"{path}, line 3"),
        LeftOut("no text", f"{path}, line 4"),
        Document((Passage("Two."),), f"{path}, line 5"),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut sh', "one JSON object a line"),
        (b'["text"]', "one JSON object a line"),
        (b'{"body": "x"}', "no \"text\" field among .'body'."),
        (b'{"text": 3}', "should be a string"),
        (b'{"text": "caf\xe9"}', "not UTF-8 text .byte 0xe9"),
        ('{"text": "x"}'.encode("utf-16-le"), "not UTF-8"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{cause}"):
        read(tmp_path / "a.jsonl", b'{"text": "Fine."}\n' + line)


@pytest.mark.parametrize("content", [gzip.compress(b"Some text.\n" * 99)[:-12], b"Not gzip."], ids=["cut", "plain"])
def test_damaged_gzip_is_refused(tmp_path, content):
    with pytest.raises(UserError, match=r"a\.txt\.gz, line \d+: cannot be read"):
        read(tmp_path / "a.txt.gz", content)


def test_damaged_xz_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt\.xz, line 1: cannot be read"):
        read(tmp_path / "a.txt.xz", b"This is not compressed at all.")


def test_nan_is_no_text_and_half_a_character_is_marked(tmp_path):
    path = tmp_path / "a.jsonl"
    assert read(path, '{"text": NaN}\n{"text": "Smile \\ud83d. \\ud83d\\ude00", "doc_id": NaN}') == [
        LeftOut("no text", f"{path}, line 1"),
        Document((Passage("Smile \ufffd. 😀"),), f"{path}, line 2"),
    ]


@pytest.mark.parametrize("spec", ["{}/a.html", "{}/a.PDF", "{}/a.docx", "text:{}/a.docx", "{}"])
def test_what_no_kind_reads_must_be_converted_first(tmp_path, spec):
    for name in ("a.html", "a.PDF", "a.docx"):
        (tmp_path / name).write_text("<p>One.</p>")
    with pytest.raises(UserError, match="must be converted to text or Markdown first") as error:
        Source.parse(spec.format(tmp_path)).fingerprint()
    assert "text:" not in str(error.value)


def ebook(words):
    return (
        "The Project Gutenberg eBook of Tides\n\nTitle: Tides\n\n"
        "*** START OF THE PROJECT GUTENBERG EBOOK TIDES,\nAND OTHER TALES ***\n\nProduced by A. Reader and\nfriends\n\n"
        f"{words}\n\nEnd of the Project Gutenberg EBook of Tides\n\n"
        "*** END OF THE PROJECT GUTENBERG EBOOK TIDES ***\n\nThe Project Gutenberg licence follows.\n"
    )


def test_project_gutenbergs_header_and_licence_are_left_out_and_reported(tmp_path):
    items = read(tmp_path / "a.txt", ebook("The tide rose.\n\nIt fell.") + ebook("A second book."))
    assert passages(items) == [(Passage("The tide rose.\n\nIt fell."),), (Passage("A second book."),)]
    assert {item.reason for item in items if isinstance(item, LeftOut)} == {"Project Gutenberg's header or licence"}
    essay = "Its books open with *** START OF THE PROJECT GUTENBERG EBOOK *** and a title."
    assert passages(read(tmp_path / "b.txt", essay)) == [(Passage(essay),)]


def test_a_line_or_a_parsed_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "LIMIT", 100)
    with pytest.raises(UserError, match="line 2: longer than the limit of 100"):
        read(tmp_path / "a.txt", "Short.\n" + "x" * 101)
    with pytest.raises(UserError, match=r"a\.py is longer than the limit of 100"):
        read(tmp_path / "a.py", "x = 1\n" * 20)


PAGE = """\
# A *small* page

![photo](a.png)

Read [the guide](https://example.org) and **run** `make`\\
&amp; wait.[^1]

- [x] First
  > Quoted

| Name | Age |
|---|---|
| Ada | 36 |

<div><!-- hidden --><script>alert(1)</script><p>Shown <b>here</b></p></div>

```Python
x = 1
```

```sh
ls
```

[^1]: A note.
"""


@pytest.mark.parametrize("front", ["", "---\ntitle: T\n\ntags: [a]\n---\n", '\n+++\ntitle = "T"\n+++\n', "---\n---\n"])
def test_markdown_keeps_words_and_code_and_drops_markup(tmp_path, front):
    prose = ["A small page", "Read the guide and run make & wait.", "First", "Quoted", "Name; Age", "Ada; 36"]
    rest = [Passage("Shown here"), Passage("x = 1\n", "python"), Passage("ls\n", "bash"), Passage("A note.")]
    assert passages(read(tmp_path / "a.md", front + PAGE)) == [(*map(Passage, prose), *rest)]


def test_text_between_two_rules_is_not_front_matter(tmp_path):
    assert passages(read(tmp_path / "a.md", "---\n\nKeep me.\n\n---\n\n#\xa0End")) == [
        (Passage("Keep me."), Passage("End"))
    ]


@pytest.mark.parametrize(
    ("page", "texts"),
    [
        ("---\n\nNote: read on\n\n---\n\nEnd", ["Note: read on", "End"]),
        ("---\nPart one: the ferry\n\nIt left at six.\n\n---\nEnd", ["Part one: the ferry", "It left at six.", "End"]),
        ("---\n# Ferries\n\n---\nEnd", ["Ferries", "End"]),
        ("---\n\ntitle: Ferries: a history\n# draft\ntags:\n- sea\nLast edit: May\n---\nEnd", ["End"]),
        ("Put a Set<Object> in <file name> if a<b and b>c.", ["Put a Set<Object> in <file name> if a<b and b>c."]),
        ("Run\n\n<command>\n\n<div>Keep Box<T> here</div>", ["Run", "<command>", "Keep Box<T> here"]),
        ('Press <kbd>Q</kbd><img src="q.png"> or<br>wait<!-- long --> <b>now', ["Press Q or wait now"]),
        ("A well-\nworn coat from\nParis, 小\n岛", ["A well-worn coat from Paris, 小岛"]),
        ("**Vessel:** Heron  \n**Crew:** six", ["Vessel: Heron\n\nCrew: six"]),
    ],
)
def test_markdown_keeps_what_only_looks_like_markup(tmp_path, page, texts):
    assert passages(read(tmp_path / "a.md", page)) == [tuple(map(Passage, texts))]


def test_markdown_too_deep_to_parse_is_refused_rather_than_dropped(tmp_path):
    with pytest.raises(UserError, match="deeper than the limit"):
        read(tmp_path / "a.md", ">" * 150 + " Deep.")


def book(gap):
    return gap.join(f"This is sentence {number} of a rather long book." for number in range(3_000))


@pytest.mark.parametrize("gap", ["\n\n", "\n", " "])
def test_one_book_becomes_many_documents_of_whole_sentences(tmp_path, gap):
    parts = ["".join(passage.text for passage in part) for part in passages(read(tmp_path / "a.txt", book(gap)))]
    assert divide.PARTS <= len(parts) <= 4 * divide.PARTS
    assert "".join(parts) == book(gap)
    assert all(part.rstrip().endswith("book.") for part in parts)


def test_a_long_document_among_many_stays_whole(tmp_path):
    rows = "\n".join(json.dumps({"text": book(" ")}) for _ in range(12))
    assert len(read(tmp_path / "a.jsonl", rows)) == 12


def test_a_large_text_file_streams_without_losing_text(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "STRETCH", 5_000)
    parts = [part[0].text for part in passages(read(tmp_path / "a.txt", book("\n\n")))]
    assert max(map(len, parts)) < 5_100
    assert "".join(parts) == book("\n\n")
