import json
from dataclasses import replace

import numpy as np
import pytest

from data_prep import chunks, embedding
from data_prep.chunks import DUPLICATE, TOO_SHORT
from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.parts import Part
from data_prep.prepare import prepare
from data_prep.preview import preview
from data_prep.sources.vectors import VectorSource
from tests.synthetic import HashEncoder, ListSource, document

TEXTS = [[f"Line {line} of story {n}." for line in range(2 + n % 5)] for n in range(40)]
FLAT = [text for texts in TEXTS for text in texts]
VECTORS = HashEncoder().encode(FLAT)
WITH_TEXT = [{"concepts": texts} for texts in TEXTS]
LENGTHS = [{"length": len(texts)} for texts in TEXTS]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST", 1200)
    monkeypatch.setattr(embedding, "BATCH", 32)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(workplace):
    def run(vectors=VECTORS, lines=WITH_TEXT, *others, out="data", encoder=None, **options):
        np.save("mine.npy", vectors)
        listing = "\ufeff" + "\r\n\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (workplace / "mine.jsonl").write_bytes(listing.encode())
        sources = [VectorSource.parse("vectors:mine.npy"), *others]
        return prepare(sources, workplace / out, encoder or HashEncoder(), **options)

    return run


def stored(folder="data"):
    data = Dataset(folder)
    return data.texts(range(data.concepts)), data.vectors(0, data.concepts).tolist(), data.documents.split.tolist()


def test_vectors_with_texts_give_the_data_set_that_embedding_the_texts_gives(run, workplace):
    assert list(run()["domains"]) == ["mine"]
    prepare([ListSource("mine", [document(texts) for texts in TEXTS])], workplace / "text", HashEncoder())
    assert stored() == stored("text")


@pytest.mark.parametrize("lines", [WITH_TEXT, LENGTHS])
def test_edited_vectors_replace_the_old_ones_and_are_stored_as_given(run, lines):
    run(VECTORS, lines)
    edited = VECTORS.astype(np.float64) + 0.001
    run(np.asfortranarray(edited), lines)
    assert stored()[1] == edited.astype(np.float16).tolist()


def test_without_texts_duplicates_and_equal_concepts_go_by_the_vectors(run):
    repeats = np.concatenate([VECTORS, VECTORS[:2], VECTORS[:1], VECTORS[1:3]])
    summary = run(repeats, [*LENGTHS, {"length": 2}, {"length": 1}, {"length": 2}])
    assert summary["left_out"] == {DUPLICATE: 1, TOO_SHORT: 1}
    assert summary["domains"]["mine"]["without_text"] == summary["concepts"] == len(FLAT) + 2
    assert len(set(Dataset("data").text_hashes(0, summary["concepts"]))) == len(FLAT)
    with pytest.raises(UserError, match="'mine' of data has only vectors"):
        Dataset("data").require_text("decoding")
    shown = preview([VectorSource.parse("vectors:mine.npy")], HashEncoder())["preview"][0]["concepts"]
    assert [(concept["text"], concept["tokens"]) for concept in shown] == [(text, None) for text in stored()[0][:2]]


def test_vectors_mix_with_text_and_keep_their_rows_under_a_limit(run):
    text = ListSource("text", [document(TEXTS[0]), *(document([f"Other {n}.", "More."]) for n in range(900))])
    summary = run(VECTORS, WITH_TEXT, text, max_concepts=104)
    assert summary["left_out"][DUPLICATE] == 1 and summary["domains"]["mine"]["concepts"] == 52
    texts, vectors, _ = stored()
    assert vectors == HashEncoder().encode(texts).astype(np.float16).tolist()


def test_a_run_that_stopped_resumes_to_the_same_data_set(run, workplace):
    broken = VECTORS.copy()
    broken[-3, 1] = np.nan
    with pytest.raises(UserError, match=f"mine.npy: row {len(FLAT) - 3} holds NaN"):
        run(broken)
    receipts = {path: path.stat().st_mtime_ns for path in workplace.glob("data/shards/*/shard.json")}
    run(part=Part(1, 2))
    run()
    run(out="unbroken")
    assert receipts and receipts == {path: path.stat().st_mtime_ns for path in receipts}
    assert stored() == stored("unbroken")


@pytest.mark.parametrize(
    ("vectors", "lines", "message"),
    [
        (VECTORS[:, :8], LENGTHS, "8 wide, and those of hash are 16"),
        (np.roll(VECTORS, 1, axis=0), WITH_TEXT, "line 1: the vector of concept 1 is not what hash gives"),
        (VECTORS * 2, WITH_TEXT, "cosine 1.00, length 2.00 against 1.00"),
        (VECTORS * 2, LENGTHS, "not of unit length"),
        (VECTORS * 1e6, LENGTHS, "row 0 holds .* beyond float16"),
        (VECTORS[1:], LENGTHS, "lists 160 concepts, and mine.npy has 159"),
        (VECTORS[0], LENGTHS, r"shape \[concepts, width\]"),
        (VECTORS.astype(object), LENGTHS, "not a whole array of numbers"),
        (VECTORS[:2], [{"concepts": ["Short.", "word " * 33]}], "concept 2 has 33 tokens"),
        (VECTORS, [LENGTHS[0], {"concepts": ["One.", " "]}], "line 3: expected"),
        (VECTORS, [{"concepts": ["One."], "length": 160}], "line 1: expected"),
        (VECTORS, ["[" * 100_000], "line 1: not valid JSON"),
        (VECTORS, [{"length": 10**9}], "at most 100,000 concepts"),
    ],
)
def test_a_mistake_is_named(run, vectors, lines, message):
    with pytest.raises(UserError, match=message):
        run(vectors, lines)


def test_normalised_vectors_do_not_enter_a_raw_space(run):
    class Raw(HashEncoder):
        def encode(self, texts):
            return 3 * super().encode(texts)

    raw = Raw()
    raw.space = replace(raw.space, normalized=False)
    with pytest.raises(UserError, match="not normalised"):
        run(VECTORS, LENGTHS, encoder=raw)
    assert run(3 * VECTORS, LENGTHS, encoder=raw)["concepts"] == len(FLAT)
