import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from data_prep import chunks, embedding
from data_prep.checksums import digest
from data_prep.chunks import CUT_SHORT, DUPLICATE, PAST_LIMIT, TOO_SHORT
from data_prep.dataset import Dataset
from data_prep.document import LeftOut
from data_prep.errors import UserError
from data_prep.files import read_record, sole_writer, write_record
from data_prep.manifest import MANIFEST
from data_prep.parts import Part
from data_prep.prepare import prepare
from tests.synthetic import HashEncoder, ListSource, document, one_concept_a_passage


class Killed(BaseException):
    pass


class Counting(HashEncoder):
    def __init__(self, calls=-1):
        super().__init__()
        self.calls, self.texts = calls, 0

    def encode(self, texts):
        if self.calls == 0:
            raise Killed
        self.calls -= 1
        self.texts += len(texts)
        return super().encode(texts)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST", 2000)
    monkeypatch.setattr(embedding, "BATCH", 32)
    monkeypatch.setattr("os.fsync", lambda _: None)  # no test cuts the power


def source(name, count=40):
    items = [document([f"Line {line} of {name} {n}." for line in range(5)]) for n in range(count)]
    return ListSource(name, items, location=f"/home/someone/{name}")


def run(out, *sources, encoder=None, **options):
    return prepare(sources, out, encoder or HashEncoder(), split_document=one_concept_a_passage, **options)


def content(out):
    data = Dataset(out)
    data.verify()
    arrays = [*vars(data.documents).values(), data.vectors(0, data.concepts), data.statistics.covariance]
    return data.snapshot, data.summary(), data.texts(range(data.concepts)), [array.tolist() for array in arrays]


def files(out):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.rglob("[!.]*") if path.is_file()}


def test_each_text_is_stored_with_its_vector_and_the_rest_is_reported(tmp_path):
    a, b = source("a"), source("b")
    a.items += [a.items[0], document(["Alone."]), LeftOut("binary file", "x"), document(["Twice.", "Twice."])]
    b.items += [a.items[1]]
    summary = run(tmp_path, a, b, ListSource("short", [document(["Tiny."])]))
    assert (summary["documents"], summary["concepts"], list(summary["domains"])) == (81, 402, ["a", "b"])
    assert summary["left_out"] == {DUPLICATE: 2, TOO_SHORT: 2, "binary file": 1}
    data = Dataset(tmp_path)
    expected = HashEncoder().encode(data.texts(range(402))).astype(np.float16)
    np.testing.assert_array_equal(data.vectors(0, 402), expected)
    assert "someone" not in (tmp_path / "dataset.json").read_text()


def test_disk_and_time_are_estimated(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("data_prep"), "propagate", True)
    with caplog.at_level(logging.INFO, "data_prep"):
        run(tmp_path, source("a"))
    assert 190 < int(caplog.messages[0].split()[1]) < 210
    assert "of disk" in caplog.messages[0]
    assert "to go" in caplog.text


@pytest.mark.parametrize("calls", [0, 2, 7])
def test_a_kill_loses_no_finished_batch_and_changes_nothing(tmp_path, calls):
    sources, first, second = (source("a"), source("b", 20)), Counting(calls), Counting()
    run(tmp_path / "unbroken", *sources)
    with pytest.raises(Killed):
        run(tmp_path / "killed", *sources, encoder=first)
    with pytest.raises(UserError, match=r"not complete.*again"):
        Dataset(tmp_path / "killed")
    run(tmp_path / "killed", *sources, encoder=second)
    assert first.texts + second.texts == 300
    assert content(tmp_path / "killed") == content(tmp_path / "unbroken")
    assert not (tmp_path / "killed" / "work").exists()


def test_the_same_command_again_reads_and_writes_nothing(tmp_path):
    a = source("a")
    summary, before = run(tmp_path, a), files(tmp_path)
    a.documents = None
    assert run(tmp_path, a) == summary
    assert files(tmp_path) == before


def test_an_edit_is_brought_up_to_date_even_after_a_move(tmp_path):
    out, a = tmp_path / "data", source("a")
    run(out, a)
    snapshot, encoder = Dataset(out).snapshot, Counting()
    a.location = "/elsewhere/a"
    run(out, a, encoder=encoder)
    a.items[-1] = document(["A new", "ending."])
    run(out, a, encoder=encoder)
    run(tmp_path / "fresh", a)
    assert content(out) == content(tmp_path / "fresh")
    assert 0 < encoder.texts < 100
    assert len(files(out)) == len(files(tmp_path / "fresh"))
    with pytest.raises(UserError, match="edited"):
        Dataset(out, snapshot=snapshot)


@pytest.mark.parametrize("name_both", [False, True])
def test_adding_a_source_equals_having_had_it(tmp_path, name_both):
    a, b, encoder = source("a"), source("b"), Counting()
    b.items.append(a.items[3])
    run(tmp_path / "together", a, b)
    run(tmp_path / "added", a)
    run(tmp_path / "added", *([b, a] if name_both else [b]), encoder=encoder)
    assert content(tmp_path / "added") == content(tmp_path / "together")
    assert encoder.texts == 200


def test_a_broken_line_harms_nothing_and_mending_it_is_enough(tmp_path):
    a, b, encoder = source("a"), source("b"), Counting()
    run(tmp_path, a)
    before = content(tmp_path)
    for good in (a, b):
        with pytest.raises(UserError, match="line 41"):
            run(tmp_path, replace(good, items=[*good.items[::-1], UserError("line 41")]))
        assert content(tmp_path) == before
    assert run(tmp_path, replace(b, items=b.items[::-1]), encoder=encoder)["concepts"] == 400
    assert encoder.texts < 100


@pytest.mark.parametrize("pattern", ["vectors.*", "texts.*", "hashes.*", "documents.*", "statistics/*"])
def test_running_again_repairs_damage(tmp_path, pattern):
    sources, encoder = (source("a"), source("b")), Counting()
    run(tmp_path, *sources, max_concepts=333)
    before, path = content(tmp_path), next(tmp_path.rglob(pattern))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        Dataset(tmp_path).verify()
    run(tmp_path, *sources, max_concepts=333, encoder=encoder)
    assert content(tmp_path) == before
    assert encoder.texts < 150


def test_a_lost_shard_of_an_unnamed_source_names_that_source(tmp_path):
    run(tmp_path, source("a"))
    shutil.rmtree(next(tmp_path.glob("shards/*")))
    with pytest.raises(UserError, match="name its source, 'a'"):
        run(tmp_path, source("b"))


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([source("a")], {"encoder": HashEncoder(width=8)}, "different spaces"),
        ([source("a")], {"min_concepts": 3}, "--min-concepts 2"),
        ([source("a")], {"max_concepts": 50}, "no --max-concepts"),
        ([replace(source("c"), domain="a")], {}, "name both"),
        ([source("a", 39)], {}, "name that source too"),
        ([source("c")], {"max_concepts": 1}, "at least 2"),
    ],
)
def test_what_does_not_fit_the_data_set_is_refused_and_overwrites_nothing(tmp_path, sources, options, message):
    run(tmp_path, source("a"), source("b", 5))
    before = files(tmp_path)
    with pytest.raises(UserError, match=message):
        run(tmp_path, *sources, **options)
    assert files(tmp_path) == before


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(UserError, match="not a data set"):
        run(tmp_path, source("a"))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_second_writer_is_refused(tmp_path):
    run(tmp_path, source("a"))
    with sole_writer(tmp_path), pytest.raises(UserError, match="another process"):
        run(tmp_path, source("b"))


def test_a_limit_is_shared_and_what_a_small_source_leaves_is_passed_on(tmp_path):
    summary = run(tmp_path, source("a"), source("b"), source("small", 4), max_concepts=124)
    assert {name: row["concepts"] for name, row in summary["domains"].items()} == {"a": 52, "b": 52, "small": 20}
    assert summary["left_out"] == {PAST_LIMIT: 58, CUT_SHORT: 2}
    assert run(tmp_path, source("a"), source("b"), source("small", 8), max_concepts=124)["concepts"] == 124
    assert run(tmp_path, source("c"), max_concepts=10)["concepts"] == 134


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e5])
def test_vectors_that_float16_cannot_hold_are_refused(tmp_path, value):
    broken = HashEncoder(width=4)
    broken.encode = lambda texts: np.full((len(texts), 4), value, np.float32)
    with pytest.raises(UserError, match=r"not finite.*Line 0 of a 0"):
        run(tmp_path, source("a"), encoder=broken)
    assert run(tmp_path, source("a"))["concepts"] == 200


def test_too_few_documents_say_why_and_leave_the_folder_usable(tmp_path):
    lines = ListSource("lines", [document([f"Line {n}."]) for n in range(9)])
    with pytest.raises(UserError, match=f"too few documents.*9 {TOO_SHORT}"):
        run(tmp_path, lines)
    assert run(tmp_path, lines, min_concepts=1)["documents"] == 9


@pytest.mark.parametrize("max_concepts", [None, 500])
def test_parts_side_by_side_give_what_one_process_does(tmp_path, max_concepts):
    out, sources, encoders = tmp_path / "parts", (source("a", 90), source("b")), [Counting() for _ in range(4)]
    sources[1].items += sources[0].items[::9]
    whole = run(tmp_path / "whole", *sources, max_concepts=max_concepts)

    def part(index, encoder=None):
        return run(out, *sources, part=Part(index, 4), encoder=encoder or encoders[index], max_concepts=max_concepts)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(part, [2, 0]))
    with pytest.raises(Killed):
        part(1, Counting(calls=0))
    with pytest.raises(UserError, match="missing: 1/4, 3/4"):
        Dataset(out)
    assert [part(index)["missing_parts"] for index in (3, 1, 1)] == [[1], [], []]
    with pytest.raises(UserError, match="all 4 parts are done"):
        Dataset(out)
    run(out, *sources, max_concepts=max_concepts, encoder=Counting(calls=0))
    assert content(out) == content(tmp_path / "whole")
    assert all(encoder.texts for encoder in encoders)
    assert sum(encoder.texts for encoder in encoders) == whole["concepts"]


@pytest.mark.parametrize("text", ["4/4", "0/0", "-1/2", "1", "a/b"])
def test_a_part_that_does_not_exist_is_refused(text):
    with pytest.raises(UserError, match="I/N"):
        Part.parse(text)


class KnowsNoB(Counting):
    def encode_and_count(self, texts):
        return self.encode(texts), np.array([(len(text.split()), text.split().count("b")) for text in texts])


def test_the_unknown_share_is_per_domain_and_survives_a_kill(tmp_path):
    with pytest.raises(Killed):
        run(tmp_path, source("b"), source("a"), encoder=KnowsNoB(calls=2))
    domains = run(tmp_path, source("b"), source("a"), encoder=KnowsNoB())["domains"]
    assert {name: domain["unknown_token_share"] for name, domain in domains.items()} == {"a": 0, "b": 1 / 5}


def test_a_data_set_that_records_no_unknown_share_stays_as_it_is(tmp_path):
    run(tmp_path, source("b"))
    record = read_record(tmp_path / MANIFEST, version=2)
    del record["checksum"]
    for shard in record["sources"][0]["shards"]:
        del shard["tokens"], shard["unknown_tokens"], shard["without_text"]
    write_record(tmp_path / MANIFEST, record | {"checksum": digest(record)}, version=1)
    before = files(tmp_path)
    assert run(tmp_path, source("b"), encoder=KnowsNoB(calls=0))["domains"] == {"b": {"documents": 40, "concepts": 200}}
    assert files(tmp_path) == before
    more = replace(source("more"), domain="b")
    assert "unknown_token_share" not in run(tmp_path, source("b"), more, encoder=KnowsNoB())["domains"]["b"]
