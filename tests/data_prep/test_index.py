import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import faiss
import numpy as np
import pytest

from data_prep import index, index_files, ivf
from data_prep.dataset import Dataset
from data_prep.errors import UserError
from tests.synthetic import write_dataset

DOCUMENTS = list(np.random.default_rng(0).normal(1, 1, (30, 50, 8)).astype(np.float16))
VECTORS = np.concatenate(DOCUMENTS)


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index_files, "EXACT_LIMIT", 100)
        patch.setattr(index, "RECALL_QUERIES", 50)
        patch.setattr(ivf, "PROBES", 3)
        patch.setattr(ivf, "SHORTLIST", 20)
        patch.setattr(ivf, "BLOCK", 400)
        patch.setattr(ivf, "HELD_BYTES", 400 * (8 + 1))  # a block's ids and codes
        yield
    faiss.omp_set_num_threads(threads)


@pytest.mark.parametrize("length", [1, 1.008])
def test_an_exact_index_gives_true_cosines_however_near_to_unit_length_the_vectors_are(length):
    vectors = (length * index.unit(VECTORS)).astype(np.float16)
    reader = SimpleNamespace(space=SimpleNamespace(width=8, normalized=True), concepts=len(vectors))
    reader.scan, reader.vectors = lambda: [(0, 1000), (1000, 500)], lambda start, count: vectors[start : start + count]
    reader.in_training = lambda start, count: np.ones(count, bool)
    _, cosines = index.ExactIndex(reader).search(VECTORS[::50], 5, training_only=False)
    true = index.unit(VECTORS[::50]) @ index.unit(VECTORS).T
    np.testing.assert_allclose(cosines, -np.sort(-true)[:, :5], atol=1e-3)


def found(data, **options):
    return data.nearest(VECTORS[::50], 5, **options)[0].tolist()


@pytest.fixture(scope="module")
def built(small_limits, tmp_path_factory):
    data = write_dataset(tmp_path_factory.mktemp("built"), {"a": DOCUMENTS})
    assert data.summary()["index"] == {"kind": "ivf-pq"} and not (data.path / "index").exists()
    return data, found(data)


@pytest.fixture
def copy(built, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(built[0].path, tmp_path / "data")


@pytest.fixture
def written(monkeypatch):
    """The first id of each block that gets written."""
    starts, write = [], ivf.InvertedLists.write

    def noting(self, block, on_progress):
        starts.append(self.blocks[block].start)
        write(self, block, on_progress)

    monkeypatch.setattr(ivf.InvertedLists, "write", noting)
    return starts


def test_the_first_search_builds_an_index_that_reports_the_recall_that_it_has(built, written):
    data = Dataset(built[0].path)
    ids, cosines = data.nearest(VECTORS[::15], 11)
    truth = index.unit(VECTORS[::15]) @ index.unit(VECTORS).T
    np.testing.assert_allclose(cosines, np.take_along_axis(truth, ids, axis=1), atol=1e-5)
    recall = np.mean([np.isin(np.argsort(-row)[1:11], own).mean() for row, own in zip(truth, ids, strict=True)])
    assert 0.6 < recall < 0.97
    assert data.summary()["index"] == {"kind": "ivf-pq", "recall_at_10": pytest.approx(recall, abs=0.07)}
    assert not written


def test_blocks_in_turn_find_what_faiss_finds_with_all_in_memory(built, monkeypatch):
    data = Dataset(built[0].path)
    found(data)
    lists, most = data._index._lists, []
    whole = faiss.clone_index(lists._index)
    whole.reset()
    whole.add(index.unit(VECTORS))
    load = lists._load
    monkeypatch.setattr(lists, "_load", lambda *given: (load(*given), most.append(lists._index.ntotal)))
    monkeypatch.setattr(ivf, "SHORTLIST", 0)
    training = faiss.IDSelectorBatch(np.flatnonzero(data.in_training(0, data.concepts)))
    # Few queries leave their lists in memory for the next, and many need several turns.
    for rows, training_only in [([1], False), ([1, 2], False), ([2], True), (range(40), True), (range(40), False)]:
        queries = index.unit(VECTORS[list(rows)])
        only = faiss.SearchParametersIVF(sel=training if training_only else None, nprobe=ivf.PROBES)
        ids = data.nearest(queries, len(VECTORS) // 8, training_only=training_only)[0][:, None]
        distances, expected = whole.search(queries, len(VECTORS) // 8, params=only)
        is_sure = (distances < distances[:, -1:] - 1e-4) & (expected >= 0)  # equal codes tie
        assert (expected[..., None] == ids).any(axis=2)[is_sure].all()
        assert (ids >= 0).sum() == (expected >= 0).sum()
    assert ivf.BLOCK < max(most) <= 2 * ivf.BLOCK


def test_a_killed_build_resumes_and_two_searches_build_once(built, copy, written, monkeypatch):
    shutil.rmtree(copy / "index")
    with monkeypatch.context() as patch:
        write = ivf.write_column
        patch.setattr(ivf, "write_column", lambda *given: write(*given) if len(written) < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            found(Dataset(copy))
    assert Dataset(copy).summary()["index"] == {"kind": "ivf-pq"}
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(found, [Dataset(copy), Dataset(copy)])) == [built[1]] * 2
    assert written == [0, 400, 800, 800, 1200]


def flip(path):
    """One bit of every 50 bytes that are not padding."""
    content = np.fromfile(path, np.uint8)
    content[np.flatnonzero(content)[100:-100:50]] ^= 4
    content.tofile(path)


@pytest.mark.parametrize(
    ("pattern", "damage", "blocks"),
    [
        ("*-400-*", flip, [400]),
        ("*-400-*", Path.unlink, [400]),
        ("*-400-*", lambda path: shutil.copy(next(path.parent.glob("*-0-*")), path), [400]),
        ("codebook.*", flip, []),
        ("index.json", lambda path: path.write_text("{"), [0, 400, 800, 1200]),
    ],
)
def test_a_search_repairs_a_damaged_index(built, copy, written, pattern, damage, blocks):
    damage(path := next(copy.glob(f"index/*/{pattern}")))
    assert found(Dataset(copy)) == built[1]
    assert written == blocks and path.read_bytes() == (built[0].path / path.relative_to(copy)).read_bytes()


def test_a_read_only_data_set_gets_its_index_in_the_cache(built, copy, written, monkeypatch):
    def mkdir(path, *arguments, real=Path.mkdir, **options):
        if any(path.is_relative_to(root) for root in read_only):
            raise OSError(errno.EROFS, "Read-only file system")
        real(path, *arguments, **options)

    read_only = [copy.parent]
    monkeypatch.setattr(Path, "mkdir", mkdir)
    assert found(Dataset(copy)) == built[1]
    flip(next(copy.glob("index/*/*-400-*")))
    with pytest.raises(UserError, match="set XDG_CACHE_HOME"):
        found(Dataset(copy))
    read_only = [copy]
    assert [found(Dataset(copy)), found(Dataset(copy))] == [built[1]] * 2
    assert len(written) == len(list(copy.parent.glob("cache/vmmoe/index/*/*.array_record"))) == 4


def test_a_snapshot_keeps_its_index_when_a_source_is_added_and_an_edit_removes_it(built, copy, written):
    grown = write_dataset(copy, {"b": [-DOCUMENTS[0]]})
    assert found(Dataset(copy, snapshot=built[0].snapshot)) == built[1] and not written
    assert grown.nearest(-VECTORS[:1], 1)[0] == len(VECTORS)
    write_dataset(copy, {"a": DOCUMENTS[:9], "b": [-DOCUMENTS[0]]})
    assert not list(copy.glob("index/*"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_data_set_that_prepare_indexed_searches_verifies_and_grows(tmp_path, monkeypatch, version):
    monkeypatch.setattr(index_files, "EXACT_LIMIT", 10**6)
    shutil.unpack_archive(Path(__file__).parents[1] / f"vmmoe_jax/format-{version}.zip", tmp_path)
    data = Dataset(tmp_path / "data")
    data.verify()
    queries, then = data.vectors(0, 9), faiss.read_index(str(next(data.path.glob("index/*.faiss"))))
    np.testing.assert_array_equal(data.nearest(queries, 5)[0], then.search(index.unit(queries), 5)[1])
    grown = write_dataset(data.path, {"new": [-queries]}, revision=data.space.revision)
    grown.verify()
    assert grown.nearest(-queries[:1], 1)[0] == data.concepts and not list(data.path.glob("index/*"))
