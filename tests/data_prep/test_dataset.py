import json
import pickle
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from data_prep import chunks, reader
from data_prep.dataset import Dataset
from data_prep.document import Document, Passage, Role
from data_prep.errors import UserError
from data_prep.prepare import prepare
from data_prep.splits import Split
from tests.synthetic import HashEncoder, ListSource, one_concept_a_passage, write_dataset


def arrays(seed, count=40, width=8):
    rng = np.random.default_rng(seed)
    return [rng.normal(1, 1, (rng.integers(1, 80), width)).astype(np.float16) for _ in range(count)]


def unit(vectors):
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def training_mask(data):
    return np.repeat(data.documents.split == Split.TRAIN, data.documents.length)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    documents = {"a": arrays(0), "b": arrays(1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "SMALLEST", 15_000)
        data = write_dataset(tmp_path_factory.mktemp("data"), documents)
    assert len(list(data.path.glob("shards/*"))) > 6
    return data, np.concatenate(documents["a"] + documents["b"])


def test_any_spans_read_back_exactly_from_many_threads(stored):
    data, vectors = stored

    def check(seed):
        rng = np.random.default_rng(seed)
        starts, lengths = rng.integers(0, len(vectors) - 700, 20), rng.integers(0, 700, 20)
        expected = np.concatenate([vectors[s : s + n] for s, n in zip(starts, lengths, strict=True)])
        return np.array_equal(data.vectors(starts, lengths), expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(40)))
    assert data.vectors([], []).shape == (0, 8)


def test_documents_keep_their_order_domain_and_text(stored):
    data, _ = stored
    assert data.domains == ("a", "b")
    assert data.documents.length.tolist() == [len(array) for array in arrays(0) + arrays(1)]
    assert data.documents.domain.tolist() == [0] * 40 + [1] * 40
    openings = [text.split(" (")[0] for text in data.texts(data.documents.start[::-1])]
    assert openings[::-1] == [f"Concept 0 of {domain} document {n}" for domain in "ab" for n in range(40)]


def test_an_id_out_of_range_is_an_error_and_not_another_concept(stored):
    data, vectors = stored
    for wrong in (-1, len(vectors)):
        with pytest.raises(IndexError):
            data.texts([wrong])


def test_open_files_are_bounded(stored, monkeypatch):
    data, vectors = stored
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))
    data, before = Dataset(data.path), len(list(Path("/dev/fd").iterdir()))
    data.vectors(0, len(vectors)), data.text_hashes(0, len(vectors)), data.texts(range(len(vectors)))
    assert len(list(Path("/dev/fd").iterdir())) - before <= 8


def test_a_worker_process_can_be_handed_the_data_set(stored):
    data, vectors = stored
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(data)).vectors(5, 50), vectors[5:55])


def test_roles_and_repeated_texts_are_known(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "SCAN", 16)
    passages = [(f"Question {n}\n« é 漢 »", "Same answer.", f"More {n}.") for n in range(60)]
    roles = [Role.PROMPT, Role.RESPONSE, Role.RESPONSE]
    items = [Document(tuple(map(Passage, texts, ["concept"] * 3, roles)), "memory") for texts in passages]
    prepare([ListSource("qa", items)], tmp_path, HashEncoder(), split_document=one_concept_a_passage)
    data = Dataset(tmp_path)
    assert data.roles([1, 0], [179, 1]).tolist() == (roles * 61)[1:181]
    assert data.texts(range(180)) == [text for texts in passages for text in texts]
    hashes = data.text_hashes(0, 180)
    assert len(set(hashes)) == 121
    np.testing.assert_array_equal(data.occurs_in_training(hashes), training_mask(data) | (np.arange(180) % 3 == 1))


def test_statistics_come_from_training_alone(stored):
    data, vectors = stored
    training = vectors[training_mask(data)].astype(np.float64)
    assert len(training) < len(vectors)
    np.testing.assert_allclose(data.statistics.mean, training.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(data.statistics.covariance, np.cov(training.T, bias=True), atol=1e-6)
    assert data.statistics.typical_norm == pytest.approx(np.linalg.norm(training, axis=1).mean())


@pytest.mark.parametrize("training_only", [False, True])
def test_a_small_index_is_exact(stored, training_only):
    data, vectors = stored
    queries = np.random.default_rng(0).normal(size=(30, 8)) * 7
    cosines = np.where(training_mask(data) | (not training_only), unit(queries) @ unit(vectors).T, -np.inf)
    ids, found = data.nearest(queries, 5, training_only=training_only)
    np.testing.assert_allclose(found, -np.sort(-cosines)[:, :5], atol=1e-3)
    np.testing.assert_allclose(found, np.take_along_axis(cosines, ids, axis=1), atol=1e-3)
    ids, _ = data.nearest(queries[:1], len(vectors) + 2, training_only=training_only)
    assert (ids >= 0).sum() == np.isfinite(cosines[0]).sum()
    assert data.summary()["index"] == {"kind": "exact"} and not (data.path / "index").exists()
    with pytest.raises(UserError, match="finite"):
        data.nearest(np.full((1, 8), np.nan), 1)


def test_a_snapshot_outlives_a_move_and_an_added_source(tmp_path):
    before = write_dataset(tmp_path / "old", {"a": arrays(0)})
    snapshot = json.loads(json.dumps(before.snapshot))
    shutil.move(tmp_path / "old", tmp_path / "new")
    grown = write_dataset(tmp_path / "new", {"b": arrays(1)})
    again = Dataset(tmp_path / "new", snapshot=snapshot)
    assert (grown.domains, again.domains) == (("a", "b"), ("a",))
    np.testing.assert_array_equal(again.documents.split, before.documents.split)
    np.testing.assert_array_equal(again.statistics.mean, before.statistics.mean)
    assert not np.array_equal(grown.statistics.mean, before.statistics.mean)
    added = arrays(1)[0]
    assert grown.nearest(added, 1)[0].min() >= before.concepts > again.nearest(added, 5)[0].max()


def test_a_snapshot_refuses_another_data_set(stored, tmp_path):
    write_dataset(tmp_path, {"a": [array + 1 for array in arrays(0)], "b": arrays(1)})
    with pytest.raises(UserError, match="not the data set that the run began with"):
        Dataset(tmp_path, snapshot=stored[0].snapshot)


def test_no_flipped_byte_or_truncation_gives_wrong_vectors(tmp_path):
    documents = arrays(0, count=5, width=4)
    write_dataset(tmp_path, {"a": documents})
    vectors, path = np.concatenate(documents), next(tmp_path.glob("shards/*/vectors.*"))
    good = path.read_bytes()
    used = np.flatnonzero(np.frombuffer(good, np.uint8))  # the rest is padding
    flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in used[::17]]
    refusals = 0
    for content in [*flipped, *(good[:size] for size in (0, 100, 65_536, len(good) - 1))]:
        path.write_bytes(content)
        try:
            np.testing.assert_array_equal(Dataset(tmp_path).vectors(0, len(vectors)), vectors)
        except UserError as error:
            refusals += "damaged" in str(error)
    assert refusals > len(flipped) / 2


def test_a_sound_file_in_the_wrong_shard_is_refused(stored, tmp_path):
    data = Dataset(shutil.copytree(stored[0].path, tmp_path / "copy"))
    first, second, *_ = data.path.glob("shards/*/vectors.*")
    shutil.copy(first, second)
    with pytest.raises(UserError, match="damaged"):
        data.vectors(0, data.concepts)


def test_an_edited_manifest_is_refused(tmp_path):
    write_dataset(tmp_path, {"a": arrays(0)})
    manifest = tmp_path / "dataset.json"
    manifest.write_text(manifest.read_text().replace('"width": 8', '"width": 4'))
    with pytest.raises(UserError, match="damaged or was edited"):
        Dataset(tmp_path)


def test_a_folder_that_is_no_data_set_says_so(tmp_path):
    with pytest.raises(UserError, match="not a data set"):
        Dataset(tmp_path)
    with pytest.raises(UserError, match="does not exist"):
        Dataset(tmp_path / "typo")


def test_reading_and_preparing_load_nothing_heavy():
    code = "import sys, data_prep.prepare; sys.exit(bool({'torch', 'faiss', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
