"""A split follows the text, near-copies stay together, and `as=` overrides both."""

import json
import unicodedata

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.fingerprints import Fingerprints, copies_among, fingerprints, normalised
from data_prep.prepare import prepare
from data_prep.sources import Source, Texts, sources_of
from data_prep.splits import COPIES_GIVEN, COPIES_SEVERAL, Split, split_of_key
from tests.synthetic import DISGUISES, HashEncoder, ListSource, document, stories

STORIES, BOOK = stories(60, 0), "\n\n".join(stories(250, 1))


def prepared(out, *sources, **options):
    prepare(sources, out, HashEncoder(), **options)
    return Dataset(out)


def by_domain(data):
    return {name: data.documents.split[data.documents.domain == n].tolist() for n, name in enumerate(data.domains)}


def by_sentence(data):
    splits = np.repeat(data.documents.split, data.documents.length).tolist()
    return dict(zip(data.texts(range(data.concepts)), splits, strict=True))


def test_a_tenth_goes_to_validation_and_a_tenth_to_test():
    shares = np.bincount([split_of_key(f"Text {n}.") for n in range(10_000)]) / 10_000
    np.testing.assert_allclose(shares, [0.8, 0.1, 0.1], atol=0.015)


def test_the_stored_hashes_never_change():
    assert fingerprints("The river rose in the night, and by morning the town had moved uphill.").tolist() == [
        -1603816671858172926,
        -7773583388563179215,
        -7735881558615401054,
    ]


def test_neither_an_id_nor_a_limit_nor_the_spelling_moves_a_document(tmp_path):
    expected = by_domain(prepared(tmp_path / "plain", Texts(STORIES, "a")))["a"]
    rows = (json.dumps({"doc_id": 7 * n, "text": DISGUISES["case"](text)}) for n, text in enumerate(STORIES))
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    limited = prepared(tmp_path / "limited", Source.parse(str(tmp_path / "a.jsonl")), max_concepts=240)
    assert by_domain(limited)["a"] == expected[:40] and len(set(expected[:40])) > 1


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("disguise", sorted(DISGUISES.keys() - {"same"}))
def test_near_copies_share_a_split(tmp_path, disguise, later):
    sources = [Texts(STORIES, "a"), Texts([DISGUISES[disguise](text) for text in STORIES], "b")]
    if later:
        prepared(tmp_path, sources.pop(0))
    splits = by_domain(prepared(tmp_path, *sources))
    assert splits["a"] == splits["b"]


def test_many_copies_of_one_text_stay_together_but_a_shared_preamble_ties_nothing(tmp_path):
    (long,), (preamble,) = stories(1, 2, sentences=30), stories(1, 3, sentences=8)
    copies = Texts([f"{long} Copy number {n}." for n in range(40)], "copies")
    splits = by_domain(prepared(tmp_path, copies, Texts([f"{preamble} {text}" for text in STORIES], "licensed")))
    assert len(set(splits["copies"])) == 1 and set(splits["licensed"]) == set(Split)


def test_documents_with_one_key_share_a_split_across_sources(tmp_path):
    sources = [
        ListSource(name, [document([f"{name} {n}.", "End."], f"module {n}") for n in range(50)]) for name in "ab"
    ]
    splits = by_domain(prepared(tmp_path, *sources))
    assert splits["a"] == splits["b"] and set(splits["a"]) == set(Split)


def test_a_pair_and_its_reverse_share_a_split(tmp_path):
    (file := tmp_path / "pairs.jsonl").write_text(
        "".join(f'{{"en": "Go {n}.", "de": "Geh {n}."}}\n' for n in range(50))
    )
    prepared(tmp_path / "data", Source.parse(f"there=parallel:{file}"))
    splits = by_domain(
        prepared(
            tmp_path / "data", *sources_of([f"there=parallel:{file}", f"back=parallel:{file},prompt=de,response=en"])
        )
    )
    assert splits["there"] == splits["back"] and len(set(splits["back"])) > 1


def test_a_foreword_leaves_nearly_all_of_a_book_in_its_splits(tmp_path):
    before = by_sentence(prepared(tmp_path / "plain", Texts([BOOK])))
    after = by_sentence(prepared(tmp_path / "later", Texts(["\n\n".join([*stories(3, 4), BOOK])])))
    assert set(before.values()) == set(Split) and np.mean([after[text] == before[text] for text in before]) > 0.95


def test_an_edited_document_keeps_its_split_in_its_data_set(tmp_path):
    file, splits = tmp_path / "a.jsonl", []
    for disguise in ("same", "closing line"):
        file.write_text("\n".join(json.dumps({"text": DISGUISES[disguise](text)}) for text in STORIES))
        splits.append(by_domain(prepared(tmp_path / "data", Source.parse(str(file)))))
    assert splits[0] == splits[1]


@pytest.mark.parametrize("divided_first", [True, False])
def test_a_book_is_never_both_divided_and_whole_in_other_splits(tmp_path, monkeypatch, divided_first):
    for divided, text in ((divided_first, BOOK), (not divided_first, f"{BOOK}\n\nThe end.")):
        monkeypatch.setattr("data_prep.sources.divide.LONG", 20_000 if divided else 10**9)
        data = prepared(tmp_path, Texts([text], "divided" if divided else "whole"), Texts(STORIES, "other"))
    splits = by_domain(data)
    if divided_first:
        assert data.summary()["left_out"] == {COPIES_SEVERAL: 1} and "whole" not in splits
    else:
        assert set(splits["divided"]) == set(splits["whole"])


def test_a_test_set_is_taken_whole_and_its_copies_stay_out_of_training(tmp_path):
    training = [*STORIES[:40], STORIES[40], DISGUISES["closing line"](STORIES[41])]
    data = prepared(
        tmp_path / "data", Texts(training, "a", "train"), Texts(STORIES[40:], "b", "test"), max_concepts=500
    )
    assert by_domain(data) == {"a": [Split.TRAIN] * 40, "b": [Split.TEST] * 20}
    assert data.summary()["left_out"] == {"duplicate document": 1, COPIES_GIVEN: 1}
    limited = prepared(tmp_path / "limited", Texts(STORIES, "b", "validation"), max_concepts=10)
    assert by_domain(limited) == {"b": [Split.VALIDATION] * 60}


def test_one_file_can_give_each_split_and_none_replaces_another(tmp_path):
    rows = [{"text": text, "split": "test" if n < 10 else "train"} for n, text in enumerate(STORIES)]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    training, test = (Source.parse(f"{file},As={name.title()},split={name}") for name in ("train", "test"))
    prepared(tmp_path / "data", training)
    with pytest.raises(UserError, match="name both"):
        prepared(tmp_path / "data", test)
    assert by_domain(prepared(tmp_path / "data", training, test)) == {"a": [Split.TRAIN] * 50 + [Split.TEST] * 10}
    with pytest.raises(UserError, match="with as=train, and keeps its splits"):
        prepared(tmp_path / "data", Source.parse(f"{file},split=train"), test)


def test_every_kind_of_source_takes_as_and_a_path_may_look_like_it(tmp_path):
    (odd := tmp_path / "a,as=b.txt").write_text("One. Two.")
    specs = ["stdlib:reference,as=test", "x=vectors:x.npy, as=validation", f"{odd},as=train", str(odd)]
    assert [sources_of(spec)[0].as_ for spec in specs] == ["test", "validation", "train", None]
    for wrong in ("as=dev", "as=test,as=train"):
        with pytest.raises(UserError, match="as="):
            sources_of(f"{odd},{wrong}")


def test_a_part_is_found_in_its_book_and_a_book_in_its_parts_but_a_quotation_is_no_copy():
    part, quoting = BOOK[5_000:6_500], f"{STORIES[0]} {BOOK[:60]}"
    assert copies_among(Fingerprints.of([part, quoting]), [Fingerprints.of([BOOK])]).tolist() == [True, False]
    parts = [Fingerprints.of([BOOK[start : start + 2_000]]) for start in range(0, len(BOOK), 2_000)]
    assert copies_among(Fingerprints.of([BOOK]), parts).all() and not copies_among(Fingerprints.of([BOOK]), parts[:3])


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(st.sampled_from("aZ 9_.ßİΣﬁ½é\u0301\u0323…“漢㎒\ud800"), max_size=30))
def test_the_quick_normalisation_is_the_plain_one(text):
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text)))
    assume(letters)
    assert normalised(text) == letters.casefold().encode()
