import textwrap
import time
import unicodedata
from string import ascii_lowercase
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.concepts import CODE_TOKENS, split_document, split_text
from data_prep.document import Document, Passage, Role
from data_prep.errors import UserError
from data_prep.syntax import GRAMMARS


class Counter:
    """A token for every six characters of a word, and one to end the text. It keeps a tally of its work."""

    def __init__(self, max_tokens=32):
        self.space = SimpleNamespace(max_tokens=max_tokens)
        self.calls = self.characters = 0

    def count_tokens(self, texts):
        self.calls += 1
        self.characters += sum(map(len, texts))
        return np.array([1 + sum(-(-len(word) // 6) for word in text.split()) for text in texts])


def split(text, form, counter):
    return [concept for concept, _ in split_document(Document((Passage(text, form),), "a file"), counter)]


def ink(text):
    return "".join(c for c in text if not c.isspace() and unicodedata.category(c) not in ("Cc", "Cf"))


BITS = ["Word", "the", "and", "Mr.", "3.5", "é", "好。", "x" * 70, "def f():", "if a:", "# note", "@", "1.", '"""']
BITS += ["'em", "boys' ", "et al. [3]", "Wow! ", "“好。”", "他说。", "Age: 3", "\u200b"]
BITS += [*" .,;:!?\"'()[]-\t\n\r\f", ". ", ", ", "\n\n", "\n    ", " ", " ", " "]
JOINED = st.binary(max_size=120).map(lambda picks: "".join(BITS[n % len(BITS)] for n in picks))  # quicker than lists
WORDS = st.tuples(st.text(ascii_lowercase, min_size=1, max_size=12), st.sampled_from(["", ",", ";"])).map("".join)
TEXTS = JOINED | st.text(max_size=200)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(TEXTS, st.sampled_from(["prose", "concept", "code"]) | st.sampled_from(list(GRAMMARS)), st.integers(2, 40))
def test_splitting_loses_and_reorders_nothing_and_keeps_the_budget(text, form, budget):
    counter = Counter(budget)
    concepts = split(text, form, counter)
    assert ink("".join(concepts)) == ink(text)
    assert all(concept and concept == concept.strip() for concept in concepts)
    assert all(counter.count_tokens(concepts) <= budget)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(WORDS, max_size=80), st.integers(4, 20))
def test_a_word_that_fits_is_never_cut(words, budget):
    assert " ".join(split_text(" ".join(words), Counter(budget))).split() == words


def test_sentences_that_fit_are_the_concepts():
    text = "Dr. Ito paid 3.50 for tea.   It was\tcold!\n\nA heading\n\nWas it good?"
    assert split_text(text, Counter()) == ["Dr. Ito paid 3.50 for tea.", "It was cold!", "A heading", "Was it good?"]


def test_a_long_sentence_is_cut_at_its_strongest_clause_boundary():
    text = "The old, grey boat left the port at dawn; nobody on the quay, or in the town, saw it go."
    assert split_text(text, Counter(16)) == [
        "The old, grey boat left the port at dawn;",
        "nobody on the quay, or in the town, saw it go.",
    ]


def test_a_sentence_just_over_the_budget_leaves_no_scrap():
    lengths = [len(concept.split()) for concept in split_text("Well, " + "word " * 32, Counter(32))]
    assert sorted(lengths) == [16, 17]


PARAGRAPHS = [
    "The ferry to Holm Island leaves at six, and Mrs. Anders has never once missed it. She keeps a well-worn timetable "
    'from 1998 in her coat. "It has not changed. Why would I need another?" she asks the Harbour Master every Monday.',
    "On the island she counts seals for the North Sea Trust. Last spring there were 412, which pleased nobody but her.",
]


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize("width", [40, 55, 72, 80, 100])
def test_hard_wrapping_changes_no_concept(width, gap):
    wrapped = gap.join(textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS).replace("\n", "\r\n")
    assert split_text(wrapped, Counter()) == split_text("\n\n".join(PARAGRAPHS), Counter())


def test_headings_and_list_items_on_single_lines_stay_apart():
    lines = [
        "Making tea",
        "1. Boil the water in a kettle or a small pan",
        "2. Pour it on the leaves",
        "- milk",
        "Enjoy",
    ]
    assert split_text("\n".join(lines), Counter()) == lines


SENTENCES = [
    "I told 'em to wait.|Nobody did.|The girls' bus had gone.",
    "It shut in the '80s.|Weeds grew.|Now it is the miners' club.",
    "Gather 'round the fire.|It is cold.|We are runnin' late.",
    'The nail is 3" long.|It bent.|Use a 4" one.',
    'She wrote "soon.|Weeks passed.|Then she wrote "never" instead.',
    'That was all."|He stood up.|"Good night.',
    "'Sit down. Eat,' she said.|The 'boys' sat.",
    '"Sit down. Eat," she said.|We sat.',
    "Okoro et al. [2011] counted the bats.|As in Lind et al. [4], few were found.",
    "Okoro et al. [4, 7] counted the bats.|Few were found.",
    "**Boil it.**|Then pour.|*Drink it.*",
    "Bats are few.[4]|They sleep by day.",
    "The musical Oklahoma! opened in spring.|Was it good?|Yes!",
    "hello!|are you there?|Thanks!|that is all.",
    "“船已经开了。”姐姐说。|我们只好回家。",
    "“船已经开了。”|我们都不知道。",
    "「船は出た。」と姉は言った。|家に帰った。",
]


@pytest.mark.parametrize("sentences", SENTENCES)
def test_marks_that_only_look_like_a_quotation_or_an_end_move_no_cut(sentences):
    text = sentences.replace("|", " " if sentences.isascii() else "")
    assert split_text(text, Counter(64)) == sentences.split("|")


@pytest.mark.parametrize(
    "lines",
    [
        ["Vessel: The Grey Heron of Holm", "Home port: north of the old light", "Crew: 6"],
        ["vessel: the grey heron", "home port: holm.", "crew: six."],
        ["The North Sea Trust for Seals", "14 Harbour Road, Upper Holm", "Orkney Islands"],
        ["每天早上六点开往小岛的渡船", "每天下午五点返回码头的渡船", "周末加开的渡船"],
    ],
)
def test_the_lines_of_a_form_or_an_address_are_a_concept_each(lines):
    assert split_text("\n".join(lines), Counter()) == lines


def test_a_field_may_be_wrapped():
    text = "ANNA: I have never once missed the ferry to\nHolm Island.\nBEN: Nor have I."
    assert split_text(text, Counter()) == [
        "ANNA: I have never once missed the ferry to Holm Island.",
        "BEN: Nor have I.",
    ]


@pytest.mark.parametrize("width", [15, 18, 22, 35])
def test_wrapped_chinese_is_joined_without_spaces(width):
    sentences = [
        "渡船每天早上六点离开码头开往对面的小岛。",
        "岛上的人靠打鱼为生已经有300年了。",
        "冬天风大的时候船就停在港里。",
    ]
    assert split_text(textwrap.fill("".join(sentences), width), Counter()) == sentences


def test_invisible_characters_make_no_concept_and_hide_no_end_but_stay_in_words():
    text = "\ufeff\n\nIt rained.\u200b We left. \u2060\u200e\n\u200b\nAuf\u200clage\n\n\x1a"
    assert split_text(text, Counter()) == ["It rained.", "We left.", "Auf\u200clage"]
    assert split("\u200b", "concept", Counter()) == []


@pytest.mark.parametrize("unit", ["'a ", 'a" ', "\u200b", "a. [", "好\n", "A: b\n", "“好。”他说。"])
def test_repeated_marks_take_linear_time(unit):
    start = time.process_time()
    assert split_text("x" + unit * 20_000 + "x", Counter(10**6))
    assert time.process_time() - start < 2


def test_a_paragraph_of_any_length_gives_the_same_sentences():
    sentences = [f'"Boat {number} is late. Wait," said Dr. Ito again.' for number in range(700)]
    assert split_text(" ".join(sentences), Counter()) == sentences


def test_each_concept_has_its_passages_role():
    document = Document(
        (Passage("Add one. Be brief.", role=Role.PROMPT), Passage("x + 1", "python", Role.RESPONSE)), ""
    )
    assert split_document(document, Counter()) == [
        ("Add one.", Role.PROMPT),
        ("Be brief.", Role.PROMPT),
        ("x + 1", Role.RESPONSE),
    ]


CODE = """\
import os
import sys
from pathlib import Path

class Shelf:
    def __init__(self, root):
        self.root = Path(root)
        self.names = []
    # Hidden files are not books.
    @property
    def books(self):
        return sorted(os.listdir(self.root))
    def add(self, name):
        if name not in self.names:
            self.names.append(name)
        return len(self.names)
"""


def test_python_is_cut_between_definitions_and_headers_keep_their_bodies():
    assert split(CODE, "python", Counter(24)) == [
        "import os\nimport sys\nfrom pathlib import Path",
        "class Shelf:\n    def __init__(self, root):\n        self.root = Path(root)\n        self.names = []",
        "# Hidden files are not books.\n@property\ndef books(self):\n    return sorted(os.listdir(self.root))",
        textwrap.dedent(CODE[CODE.index("    def add") :]).strip(),
    ]


@pytest.mark.parametrize("code", [CODE * 5, CODE.replace("(self", "((self") * 5], ids=["sound", "broken"])
def test_code_comes_in_whole_lines_and_small_pieces_under_a_large_budget(code):
    counter = Counter(512)
    concepts = split(code, "python", counter)
    assert counter.count_tokens(concepts).max() <= CODE_TOKENS
    assert counter.count_tokens(concepts).mean() > CODE_TOKENS / 3
    assert [ink(line) for line in "\n".join(concepts).split("\n") if line] == [ink(x) for x in code.split("\n") if x]


@pytest.mark.parametrize(
    ("text", "form"),
    [("word " * 6_000, "prose"), ("x" * 30_000, "prose"), ("x = " + "[\n" * 1_500 + "]\n" * 1_500, "python")],
    ids=["one sentence", "one word", "deep nesting"],
)
def test_awkward_text_is_counted_a_few_times_over_in_a_few_calls(text, form):
    counter = Counter()
    assert ink("".join(split(text, form, counter))) == ink(text)
    assert counter.calls < 120
    assert counter.characters < 6 * len(text)


def test_code_that_a_grammar_is_too_slow_on_is_cut_without_it(monkeypatch):
    monkeypatch.setattr("data_prep.syntax.SLOWEST_PARSE", 0.05)
    code = "a<\n" * 3_000
    assert split(code, "csharp", Counter(512)) == split(code, "code", Counter(512))


def test_half_a_character_is_refused_by_origin():
    with pytest.raises(UserError, match=r"a file: .*ud83d.*not valid Unicode"):
        split("Smile \ud83d", "prose", Counter())


def test_a_budget_too_small_for_one_character_is_refused():
    with pytest.raises(UserError, match="over the budget of 1 tokens"):
        split_text("Hello.", Counter(1))
