"""Code, problems, papers and Wikipedia, in the forms in which they are published."""

import json
from pathlib import Path

import pytest

from data_prep.concepts import split_document
from data_prep.document import Document, LeftOut, Passage, Role
from data_prep.errors import UserError
from data_prep.sources import Source
from tests.synthetic import HashEncoder


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def documents(spec):
    return [item for item in Source.parse(spec).documents() if isinstance(item, Document)]


def from_rows(*rows, kind="", options=""):
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    return documents(f"{kind}rows.jsonl{options}")


def concepts(document, budget=32):
    return [text for text, _ in split_document(document, HashEncoder(max_tokens=budget))]


# A header, then two definitions of the same length, none indented, so that only the syntax tells where to cut.
BRACES = "{\nint b = a;\nint c = b;\nreturn c;\n}"
CODE = {
    "a.c": ("#include <a.h>\n#include <b.h>", "int NAME(int a)\n" + BRACES),
    "a.cpp": ("#include <a>\nusing namespace std;", "template <class T>\nint NAME(T a)\n" + BRACES),
    "a.cs": ("using System;", "[Serializable]\nclass NAME\n{\nint a = 1;\nint b = 2;\n}"),
    "a.java": ("import java.util.List;", "@Deprecated\nclass NAME {\nint a = 1;\nint b = 2;\n}"),
    "a.go": ("package main", "func NAME(a int) int {\nb := a\nc := b\nreturn c\n}"),
    "a.js": ("import a from 'a';", "function NAME(a) {\nlet b = a;\nlet c = b;\nreturn c;\n}"),
    "a.ts": ("import a from 'a';", "function NAME(a: number) {\nlet b = a;\nlet c = b;\nreturn c;\n}"),
    "a.tsx": ("import a from 'a';", "function NAME(a: number) {\nlet b = a;\nlet c = b;\nreturn <p/>;\n}"),
    "a.php": ("<?php", "function NAME($a) {\n$b = $a;\n$c = $b;\nreturn $c;\n}"),
    "a.rb": ("require 'a'", "def NAME(a)\nb = a\nc = b\nreturn c\nend"),
    "a.rs": ("use std::io;", "/// Same.\n#[inline]\nfn NAME(a: i32) {\nlet b = a;\nlet c = b;\n}"),
    "a.sh": ("set -e", "NAME() {\necho a b\necho c d\necho e f\n}"),
}


@pytest.mark.parametrize("name", CODE)
def test_code_is_cut_between_definitions_in_every_language(name):
    header, definition = CODE[name]
    parts = [header, *(definition.replace("NAME", word) for word in ("One", "Two", "Six"))]
    write(name, "\n".join(parts))
    assert concepts(documents(name)[0], budget=len(definition.split())) == parts


def test_a_project_gives_its_own_code_even_if_that_does_not_parse():
    for name in ("p/broken.js", "p/plain.lua", "p/node_modules/a.js", "p/app.min.js", "p/tsconfig.json"):
        write(name, "if ((( {\n  x")
    write("p/film.ts", "G\0\0")
    assert [concepts(document) for document in documents("p")] == [["if ((( {\n  x"]] * 2
    assert {item.origin: item.reason for item in Source.parse("p").documents() if isinstance(item, LeftOut)} == {
        "p/node_modules": "vendored code",
        "p/app.min.js": "vendored code",
        "p/tsconfig.json": "other kind of file",
        "p/film.ts": "binary file",
    }


def test_rows_of_code_know_their_language_and_no_name_decides_their_split():
    names = {"max_stars_repo_path": "a.rs", "max_stars_repo_name": "r", "max_stars_count": 3, "id": "1"}
    found = from_rows(
        {"content": "<reponame>r<filename>a.rs<gh_stars>1-10\nfn a() {}", **names},
        {"content": "int a;", "blob_id": "0", "language": "C++", "path": "/a.ipp", "repo_name": "r"},
        {"repo_name": "s", "files": [{"blob_id": "1", "path": "a.py", "content": "a = 1"}]},
    )
    assert [d.passages[0] for d in found] == [
        Passage("fn a() {}", "rust"),
        Passage("int a;", "cpp"),
        Passage("a = 1", "python"),
    ]
    assert found[0].split_key is found[1].split_key is None
    files = [{"path": "a.py", "content": "a = 1"}, {"path": "b.py", "content": "b = 2"}]
    keys = [d.split_key for d in from_rows({"repo_name": "s", "files": files}, {"repo_name": "fork", "files": files})]
    assert keys == [keys[0]] * 4
    assert keys[0] not in (None, found[2].split_key)
    with pytest.raises(UserError, match=r'line 1: .*blob_id.*"content"'):
        from_rows({"blob_id": "0", "language": "C"})


QUESTION = "Add them.\n\n-----Input-----\nTwo numbers."
SOLUTIONS = ["return a + b", "raise SystemExit", "return a + b", "return b + a"]


@pytest.mark.parametrize("kind", ["", "apps:"])
def test_apps_gives_the_same_prompts_and_responses_from_folders_and_rows(kind):
    for name, content in [
        ("question.txt", QUESTION),
        ("starter_code.py", "def f():"),
        ("solutions.json", json.dumps(SOLUTIONS)),
    ]:
        write(f"apps/train/0/{name}", content)
    row = {"question": QUESTION, "starter_code": "def f():", "solutions": json.dumps(SOLUTIONS), "input_output": ""}
    found = documents(f"{kind}apps")
    assert [(d.passages, d.split_key) for d in found] == [(d.passages, d.split_key) for d in from_rows(row)]
    prompt = [(text, Role.PROMPT) for text in ("Add them.", "Input", "Two numbers.", "def f():")]
    assert [split_document(d, HashEncoder()) for d in found] == [
        [*prompt, (code, Role.RESPONSE)] for code in dict.fromkeys(SOLUTIONS)
    ]
    assert len(from_rows(row, options=",solutions=2")) == 2
    assert len(from_rows(row | {"solutions": ""})) == 1


def test_code_contests_gives_description_limits_solution_and_test_in_one_split():
    row = {
        "description": "Add them.",
        "time_limit": {"seconds": 1, "nanos": 500_000_000},
        "memory_limit_bytes": 256_000_000,
        "solutions": {"language": [3, 2], "solution": ["print(3)", "int a;"]},
        "incorrect_solutions": {"language": [3], "solution": ["print(4)"]},
        "public_tests": {"input": ["9 " * 999, "1 2\n"], "output": ["0", "3\n"]},
    }
    python, cpp, same, other = from_rows(row, *({"question": q, "solutions": ""} for q in ("Add\nthem.", "Halve it.")))
    limits = ["The time limit is 1.5 seconds.", "The memory limit is 256 megabytes."]
    assert concepts(python) == ["Add them.", *limits, "print(3)", "Input:\n1 2\nOutput:\n3"]
    assert [p for p in cpp.passages if p.role != Role.PROMPT] == [Passage("int a;", "cpp", Role.RESPONSE)]
    assert python.split_key == cpp.split_key == same.split_key != other.split_key


def test_a_paper_is_its_abstract_then_its_sections():
    row = {"article": "We ask @xcite why.\nIt is @xmath3 long.", "abstract": "<S> In short. </S>"}
    named, unnamed = from_rows(row | {"section_names": "Aim\nResult"}, row | {"section_names": "Aim"})
    assert concepts(named) == ["In short.", "Aim", "We ask why.", "Result", "It is (formula) long."]
    assert concepts(unnamed) == ["In short.", "We ask why.", "It is (formula) long."]


ARTICLE = (
    "Holm\n\nHolm ( ; ) is an [[isle|island]] of formula_1 acres &amp; more.<ref>A book</ref>\n\n"
    "== Birds ==\n\nTerns nest there.{{cn}}\n\nReferences\n\nA list.\n\nCategory:Islands\n"
)


def test_wikipedia_gives_the_same_clean_article_in_every_form():
    row = {"title": "Holm", "text": ARTICLE}
    write("xml/AA/wiki_00", f'<doc id="1" url="u" title="Holm">\n{ARTICLE}</doc>\n')
    write("json/AA/wiki_00", json.dumps(row))
    found = [*documents("wikipedia:xml"), *documents("wikipedia:json"), *from_rows(row, kind="wikipedia:")]
    clean = ["Holm is an island of (formula) acres & more.", "Birds", "Terns nest there."]
    assert [concepts(document) for document in found] == [clean] * 3
    assert from_rows(row)[0].passages == (Passage(ARTICLE),)  # a title and a text alone could be anything


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("Row hard<BR />rest later.", ["Row hard rest later."]),
        (
            "<section begin=Ice/>\nIce, <chem>H2O</chem>, is <q>hard</q>.<ref name='a/b'>Ibid.</ref>",
            ["Ice, H2O, is hard."],
        ),
        ("It is <math>x^2</math> in a complex<double>.", ["It is (formula) in a complex<double>."]),
        ('It won.\n!scope="row"|1990\n!Goals\n7||2||-\nalign=left|Cup\nIt lost.', ["It won.", "It lost."]),
        ("!Kung is a language.\n\nIts norm is ||x||.", ["!Kung is a language.", "Its norm is ||x||."]),
    ],
)
def test_wikipedia_loses_its_tags_and_tables_but_no_prose(text, clean):
    assert concepts(from_rows({"title": "Holm", "text": text}, kind="wikipedia:")[0]) == clean


def test_a_dump_that_is_cut_short_is_refused():
    write("wiki_00", '<doc id="1" title="A">\nOne.\n</doc>\n<doc id="2" title="B">\nTw')
    with pytest.raises(UserError, match=r"wiki_00, line 4: .*cut short"):
        documents("wikipedia:wiki_00")
