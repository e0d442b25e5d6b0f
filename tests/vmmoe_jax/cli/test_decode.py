"""`evaluate` and `decode` from the vectors on, with fake models in place of trained ones."""

import json
import re
import shutil
import socket
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

from data_prep.dataset import Dataset
from data_prep.lineage import Lineage
from data_prep.prepare import prepare
from tests.judges import judge_server
from tests.synthetic import HashEncoder, ListSource, document, one_concept_a_passage, write_dataset
from tests.vmmoe_jax.evaluation.fakes import FakeModel, copy_last, oracle
from vmmoe_jax.cli import main
from vmmoe_jax.decoders.base import NearestDecoder
from vmmoe_jax.decoders.nearest import DatasetBank
from vmmoe_jax.evaluation import pipeline

MARKUP = "<script>alert(1)</script> {{ 7 * 7 }} \x1b[2J &amp;"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    documents = [document([f"Tale {n} line {line} {MARKUP}" for line in range(6)]) for n in range(150)]
    path = tmp_path_factory.mktemp("tales") / "data"
    prepare([ListSource("tales", documents)], path, HashEncoder(), split_document=one_concept_a_passage)
    return path


@pytest.fixture(scope="module")
def saved(vmmoe, data, tmp_path_factory):
    """The folder, and what `evaluate` printed as it wrote it."""
    root, predictors = tmp_path_factory.mktemp("saved"), {"<b>oracle": oracle, "copier": copy_last}

    class Named(FakeModel):
        stored, dataset, lineage = None, None, Lineage()

        def __init__(self, path):
            super().__init__(predictors[path.name], HashEncoder().space)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "Model", Named)
        models = [root / name for name in predictors]
        options = "--decoder", "nearest", "--samples", 20, "--save-vectors", root / "vectors"
        return root / "vectors", vmmoe("evaluate", *models, "--data", data, *options)


def test_a_saved_folder_gives_the_scores_that_evaluate_gave(vmmoe, data, saved):
    folder, evaluated = saved
    decoded = vmmoe("decode", folder, "--like", data)
    assert all(decoded[key] == evaluated[key] for key in ("text", "samples", "models", "baselines"))
    assert len(decoded["sentences"]) == decoded["text"]["positions"] == 20
    assert decoded["text"]["bleu"] == decoded["text"]["ceiling"]["bleu"] != decoded["text"]["models"]["copier"]["bleu"]
    assert {file.suffix for file in folder.iterdir()} == {".json", ".npy"}


def test_evaluation_retrieves_training_text_only_and_a_file_retrieves_any(vmmoe, data, saved):
    folder, evaluated = saved
    dataset = Dataset(data)
    training = dataset.texts(np.flatnonzero(dataset.in_training(0, dataset.concepts)))
    assert all(shown["ceiling"] in training for shown in evaluated["samples"])
    truths = [shown["truth"] for shown in evaluated["samples"]]
    assert vmmoe("decode", folder / "references.npy", "--like", data)["sentences"] == truths


def test_written_text_is_encoded_again_and_the_decoders_path_is_not_published(vmmoe, data, saved, monkeypatch):
    whole = NearestDecoder(HashEncoder().space, DatasetBank(Dataset(data)))
    monkeypatch.setattr(pipeline, "open_decoder", lambda *_, **__: whole)
    monkeypatch.setitem(sys.modules, "data_prep.encoder", SimpleNamespace(encoder_for=lambda *_: HashEncoder()))
    result = vmmoe("decode", saved[0], "--decoder", data / "inverter")
    assert (result["decoder"], result["retrieved"]) == ("inverter", False)
    assert (result["text"]["rouge_l"], result["text"]["round_trip_cosine"]) == pytest.approx((100, 1), abs=1e-4)


@pytest.mark.slow
def test_a_real_run_is_saved_and_reported_without_torch(trained_run, walks, tmp_path):
    program = """import sys; from vmmoe_jax.cli import main
assert main() == 0 and not {"torch", "sacrebleu"} & sys.modules.keys()"""
    outputs = ["--rollouts", "2", "--save-vectors", tmp_path / "saved", "--report", tmp_path / "report.html"]
    subprocess.run([sys.executable, "-c", program, "evaluate", trained_run, "--data", walks.path, *outputs], check=True)
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("run, training", "Validation MRR", "entropy", "context length", "Concept "))
    assert all(part in page for part in ("MI by expert", "topic: a", "sample, raw", "energy score", "Markov bridge"))
    assert str(trained_run.parent) not in page + (tmp_path / "saved" / "sample.json").read_text()


def test_the_users_files_are_refused_as_outputs_before_any_model_is_read(vmmoe, data, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    for option, place, cause in (
        ("--save-vectors", tmp_path, "not empty"),
        ("--save-vectors", notes / "below", "not a folder"),
        ("--report", notes, "not a VMMoE report"),
        ("--report", tmp_path, "not a VMMoE report"),
    ):
        assert cause in vmmoe("evaluate", tmp_path / "absent", "--data", data, option, place, fails=True)
    assert notes.read_text() == "mine"


def test_an_edited_folder_or_another_space_is_refused(vmmoe, data, saved, walks, tmp_path):
    assert "different spaces" in vmmoe("decode", saved[0], "--like", walks.path, fails=True)
    assert "different spaces" in vmmoe("decode", saved[0] / "predictions.npy", "--like", walks.path, fails=True)
    assert "--data" in vmmoe("decode", saved[0], fails=True)
    copy = shutil.copytree(saved[0], tmp_path / "copy")
    np.save(copy / "predictions.npy", np.load(copy / "previous.npy"))
    assert "edited" in vmmoe("decode", copy, "--like", data, fails=True)


@pytest.mark.parametrize(
    "stored", [np.float16, np.longdouble, np.asfortranarray, lambda x: x.astype(">f8"), lambda x: 7 * x, lambda x: x[0]]
)
def test_any_tools_file_gives_the_same_sentences(vmmoe, data, tmp_path, stored):
    dataset = Dataset(data)
    np.save(tmp_path / "x.npy", array := stored(dataset.vectors(0, 3).astype(np.float32)))
    expected = dataset.texts(range(len(np.atleast_2d(array))))
    assert vmmoe("decode", tmp_path / "x.npy", "--like", data) == {"sentences": expected, "retrieved": True}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.ones((2, 15)), "[n, 16]"),
        (np.ones((0, 16)), "n from 1"),
        (np.ones((2, 16)) * [[1], [np.nan]], "row 1 of the vectors holds NaN"),
        (np.ones((2, 16)) * [[1], [0]], "row 1 is all zeros"),
        (np.array([{}]), "not a whole .npy"),
        (b"", "not a whole .npy"),
        (b"0.1,0.2,0.3,0.4", "not a whole .npy"),
    ],
)
def test_a_bad_file_is_explained(vmmoe, data, tmp_path, content, cause):
    file = tmp_path / "x.npy"
    file.write_bytes(content) if isinstance(content, bytes) else np.save(file, content)
    assert cause in vmmoe("decode", file, "--like", data, fails=True)


def test_another_encoders_vectors_of_the_same_width_are_noticed(vmmoe, tmp_path):
    rng = np.random.default_rng(0)
    normed = [x - x.mean(1, keepdims=True) for x in rng.normal(size=(41, 8, 16))]  # as a layer norm leaves them
    like = write_dataset(tmp_path / "data", {"a": normed[:40]}).path
    np.save(tmp_path / "ours.npy", normed[40] + 0.3 * rng.normal(size=(8, 16)))
    np.save(tmp_path / "theirs.npy", rng.normal(size=(50, 16)))
    assert len(vmmoe("decode", tmp_path / "ours.npy", "--like", like)["sentences"]) == 8
    assert "not in the space" in vmmoe("decode", tmp_path / "theirs.npy", "--like", like, fails=True)


def attentive(prompt):
    """Likes only the true next line."""
    *_, (tale, line), continuation = re.findall(r"Tale (\d+) line (\d+)", prompt)
    return "5" if continuation == (tale, str(int(line) + 1)) else "2"


@pytest.fixture
def judged(data, saved, capsys):
    def run(url, *options):
        status = main(
            list(map(str, ["decode", saved[0], "--like", data, "--judge", "m", "--judge-url", url, *options]))
        )
        return status, *capsys.readouterr()

    return run


def test_a_judge_that_reads_is_told_from_one_that_does_not(judged):
    with judge_server(attentive) as server:
        result = json.loads(judged(server.url, "--judge-samples", 10, "--json")[1])
    judge = result["judge"]
    assert (judge["positions"], judge["auc"], judge["tells_apart"], judge["unparsed"]) == (10, 1, True, 0)
    assert (judge["truth"]["reasoning"], judge["shuffled"]["reasoning"], judge["coherence"]) == (5, 2, 2)
    assert ["ratings" in shown for shown in result["samples"]] == [True] * 10 + [False] * 10
    with judge_server(lambda _: "4") as server:
        status, shown, _ = judged(server.url, "--judge-samples", 10)
    assert status == 0 and "cannot tell true text from shuffled text: AUC 0.50" in " ".join(shown.split())
    assert max(map(len, shown.splitlines())) <= 100


def test_replies_without_a_rating_are_counted_and_left_out(judged):
    with judge_server(lambda prompt: "Hard to say." if "logic" in prompt else "3") as server:
        judge = json.loads(judged(server.url, "--judge-samples", 1, "--json")[1])["judge"]
    assert (3 * judge["unparsed"], judge["coherence"], judge["reasoning"]) == (judge["ratings"], 3, None)
    with judge_server(lambda _: None) as server:
        status, _, message = judged(server.url, "--judge-samples", 1)
    assert status == 2 and "never gave a rating" in message


def test_scores_outlive_a_judge_that_is_unreachable_or_fails_midway(judged, saved, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, shown, message = judged(f"http://127.0.0.1:{closed.getsockname()[1]}", "--report", tmp_path / "r.html")
    assert status == 2 and "cannot be reached" in message and message.count("\n") == 1
    page = (tmp_path / "r.html").read_text()
    assert "ROUGE-L" in shown and "ROUGE-L" in page and "127.0.0.1" not in page

    with judge_server(lambda _: "3" if len(server.requests) < 40 else (500, {}, b"")) as server:
        status, shown, _ = judged(server.url, "--json")
    result = json.loads(shown)
    assert status == 2 and result["text"] == saved[1]["text"] and 0 < result["judge"]["positions"] < 5


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def report(judged, tmp_path):
    with judge_server(attentive) as server:
        for _ in range(2):  # an earlier report may be replaced
            assert judged(server.url, "--judge-samples", 1, "--report", tmp_path / "new" / "r.html")[0] == 0
    return tmp_path / "new" / "r.html"


def test_the_report_stands_alone_and_corpus_text_stays_text(report, saved, data, capsys):
    page = Page(report.read_text())
    assert "svg" in page.tags and not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    expected = MARKUP, "<b>oracle", "quotes the corpus", "coherence 5.0", f"{saved[1]['baselines']['ema']['mrr']:.3f}"
    assert all(part in page.text for part in expected)
    assert str(saved[0].parent) not in page.text
    assert main(["decode", str(saved[0] / "predictions.npy"), "--like", str(data)]) == 0
    assert "\x1b" not in capsys.readouterr().out
