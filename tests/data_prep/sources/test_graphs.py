import random
import re
from collections import Counter, defaultdict

import pytest

from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.sources import Source, graphs
from data_prep.splits import Split, split_of_key


@pytest.fixture
def read(tmp_path):
    def read(content, options=""):
        (tmp_path / "graph.csv").write_text(content)
        return list(Source.parse(f"triples:{tmp_path}/graph.csv{options}").documents())

    return read


def sentences(items):
    return [passage.text for item in items if isinstance(item, Document) for passage in item.passages]


def reasons(items):
    return Counter(item.reason for item in items if isinstance(item, LeftOut))


def assertion(relation, head, tail):
    return f'/a/[/r/{relation}/,{head}/,{tail}/]\t/r/{relation}\t{head}\t{tail}\t{{"weight": 1.0, "a": "b"}}\n'


LAYOUTS = {
    "assertions": assertion("Antonym", "/c/en/hot/a/wn", "/c/en/cold")
    + assertion("UsedFor", "/c/en/ice_box", "/c/en/food"),
    "head first": "hot\tAntonym\tcold\nice box\tUsedFor\tfood\n",
    "relation first": "Antonym\thot\tcold\t1.0\nUsedFor\tice box\tfood\t2.0\n",
    "spreadsheet": '\ufeffTitle\r\n\r\nObject;Subject; Predicate\r\ncold;hot;antonym\r\n;;\r\nfood;"ice box";used for',
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_edges_are_full_sentences_in_every_layout(read, layout):
    assert sorted(sentences(read(LAYOUTS[layout]))) == ["Ice box is used for food.", "The opposite of hot is cold."]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Ibsen,wasBornIn,Skien\n", ""),
        ("Ibsen\tSkien\twasBornIn\n", ""),
        ("was_born_in;Ibsen;Skien\n", ""),
        ("person,place,Relation\nIbsen,Skien,was born in\n", ""),
        ("id,e1,e2,relation_type\n1,Ibsen,Skien,wasBornIn\n", ""),
        ("note,entity2,entity1,relation\nx,Skien,Ibsen,wasBornIn\n", ""),
        ("object,person,predicate\nSkien,Ibsen,wasBornIn\n", ""),
        ("who,where,how\nIbsen,Skien,wasBornIn\n", ",relation=How"),
        ("who,where,how\nIbsen,Skien,wasBornIn\n", ",relation=3,header=1"),
    ],
)
def test_an_unknown_relation_is_found_in_any_column_and_read_out(read, content, options):
    assert sentences(read(content, options)) == ["Ibsen was born in Skien."]


def test_a_relation_that_could_be_in_either_column_must_be_named(read):
    assert sentences(read("Ibsen,wrote,Brand\n")) == ["Ibsen wrote Brand."]
    with pytest.raises(UserError, match=r"which of .*Ibsen.* is the relation.*,relation=2"):
        read("Ibsen,Brand,wrote\n")
    assert sentences(read("Ibsen,Brand,wrote\n", ",relation=3")) == ["Ibsen wrote Brand."]


def test_ends_that_could_be_in_any_of_three_columns_must_be_named(read):
    with pytest.raises(UserError, match='rename them "head" and "tail"'):
        read("note,person,place,relation\nx,Ibsen,Skien,wasBornIn\n")


def test_a_split_column_chooses_edges(read):
    content = "head,relation,tail,split\nice,IsA,solid,trn\nsteam,IsA,gas,tst\n"
    assert sentences(read(content)) == ["Ice is a kind of solid."]
    assert sentences(read(content, ",split=tst")) == ["Steam is a kind of gas."]


@pytest.mark.parametrize(
    "content",
    [
        'event,xReact,oWant,split\nPersonX eats ___,"[""full"", ""none"", ""Full.""]",[],trn\n',
        "PersonX eats ___\txReact\tfull\nPersonX eats ___\txReact\tnone\nPersonX eats ___\txReact\tFull.\n",
    ],
    ids=["ATOMIC", "ATOMIC-2020"],
)
def test_atomic_reports_tails_that_are_none_or_repeated(read, content):
    items = read(content)
    assert sentences(items) == ["PersonX eats something, and then PersonX feels full."]
    assert reasons(items) == {'edge whose tail is "none"': 1, "repeated edge": 1}


def test_assertions_that_make_no_english_sentence_are_reported(read):
    items = read(assertion("IsA", "/c/fr/a", "/c/en/b") + assertion("ExternalURL", "/c/en/a", "http://example.org/a"))
    assert reasons(items) == {"edge outside English": 1, "edge to a web address": 1}


def test_a_row_that_is_no_triple_is_named(read):
    with pytest.raises(UserError, match=r"graph\.csv, line 2: expected a head.*separator="):
        read("a\tIsA\tb\nc\tIsA\n")


RNG = random.Random(0)
PAIRS = sorted({tuple(RNG.sample(range(500), 2)) for _ in range(1_200)} | {(0, n) for n in range(1, 500)})
LINES = [f"n{a}\tIsA\tn{b}\nN{b}\tHasA\tn{a}\n" for a, b in PAIRS]


def ends(passage):
    return frozenset(re.findall(r"n\d+", passage.text.lower()))


def test_two_nodes_are_joined_in_one_split_only_whatever_the_seed_or_source(read):
    splits = defaultdict(set)
    for chain in read("".join(LINES)) + read("".join(LINES[::2]), ",seed=1"):
        for passage in chain.passages:
            splits[ends(passage)].add(split_of_key(chain.split_key))
    assert {len(found) for found in splits.values()} == {1}
    assert set.union(*splits.values()) == set(Split)


def test_chains_are_connected_and_bounded_and_tell_every_edge_once(read):
    chains = read("".join(LINES))
    assert len(sentences(chains)) == len(set(sentences(chains))) == 2 * len(PAIRS)
    assert max(len(chain.passages) for chain in chains) == graphs.LONGEST
    for chain in chains:
        reached = set(ends(chain.passages[0]))
        for passage in chain.passages:
            assert reached & ends(passage)
            reached |= ends(passage)


def test_a_hub_does_not_fill_a_chain(read):
    chains = read("".join(f"hub\tHasA\tleaf {n}\n" for n in range(300)))
    assert graphs.FAN <= max(len(chain.passages) for chain in chains) <= graphs.FAN + 1


def test_chains_follow_the_seed_and_not_the_order_of_the_file(read):
    assert read("".join(LINES)) == read("".join(reversed(LINES))) != read("".join(LINES), ",seed=1")
