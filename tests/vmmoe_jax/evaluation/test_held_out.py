"""No model is scored on what it or its ancestors trained on, and a user's own test set is scored whole."""

import functools
import json
import random
import shutil

import numpy as np
import pytest

import vmmoe_jax as vm
from data_prep.errors import UserError
from data_prep.sources import Texts
from data_prep.splits import Split
from tests.networks import LEAN
from tests.synthetic import DISGUISES, HashEncoder, stories
from vmmoe_jax.cli.evaluate import render
from vmmoe_jax.evaluation import held_out, measurement, pool
from vmmoe_jax.training.loop import Trainer

STORIES, CHAPTERS = stories(90, 0), stories(100, 1)
prepare = functools.partial(vm.prepare, encoder=HashEncoder())


@pytest.fixture(scope="module", autouse=True)
def train():
    """The real `train`, but it saves its first weights in place of stepping, and so compiles little."""

    def save_at_once(self, state, checkpoints, stop):
        checkpoints.save(1, state._replace(longest_window=state.longest_window + 8))
        return self.task.config.train.steps

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "loop", save_at_once)
        yield functools.partial(vm.train, "tiny", overrides=LEAN)


@pytest.fixture(scope="module")
def first(train, tmp_path_factory):
    """A run on the first 40 stories, whose data set has no held-out split."""
    folder = tmp_path_factory.mktemp("first")
    train(prepare(Texts(STORIES[:40], "a", "train"), folder / "data"), folder / "run")
    return folder


@pytest.fixture
def mixed(tmp_path):
    """A test set of 30 stories. `first` trained on ten of them."""
    return prepare(Texts([DISGUISES["closing line"](text) for text in STORIES[30:60]], "b", "test"), tmp_path / "mixed")


def evaluate(model, data, **options):
    return vm.evaluate(model, data, **{"split": "test", "rollouts": 0} | options)


def words(data, starts, lengths):
    """Each sentence as a key that no disguise changes, but for one changed word."""
    ids = np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])
    return [" ".join(text.lower().split()) for text in data.texts(ids) if not text.startswith("Thank")]


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.slow
def test_no_sequence_of_prepare_train_init_and_evaluate_scores_a_trained_on_document(
    train, tmp_path, monkeypatch, seed
):
    rng, model, trained, scored, dropped = random.Random(seed), None, set(), [], 0
    measure = measurement.measure_model
    monkeypatch.setattr(measurement, "measure_model", lambda *given: scored.append(given[3]) or measure(*given))

    def new_data(turn):
        """Some stories in a disguise and a form, and a book that starts anywhere. It may replace the last."""
        texts = [DISGUISES[rng.choice(sorted(DISGUISES))](text) for text in rng.sample(STORIES, 60)]
        rows = [{"text": text} | ({"doc_id": n} if turn % 2 else {}) for n, text in enumerate(texts)]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "book.txt").write_text("\n\n".join([*stories(rng.randrange(4), 9), *CHAPTERS[rng.randrange(9) :]]))
        sources = [f"{tmp_path}/a.jsonl{rng.choice(['', '', ',as=train'])}", tmp_path / "book.txt"]
        own_test = Texts([*rng.sample(STORIES, 6), *stories(3, 100 + turn)], "own", "test")
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        return prepare([*sources, own_test], tmp_path / "data", max_concepts=rng.choice([None, 600]))

    data = new_data(0)
    for turn in range(1, 4):
        init = model if rng.random() < 0.7 else None
        model, old = train(data, tmp_path / f"run-{turn}", init=init), model
        own = data.documents.split == Split.TRAIN
        trained = (trained if init else set()) | set(words(data, data.documents.start[own], data.documents.length[own]))
        if old:
            shutil.rmtree(old.stored.folder)
        data = new_data(turn)
        scored.clear()
        dropped += evaluate(model, data)["left_out"]["trained_on"]
        for start, length in (span for each in scored for span in zip(each.starts, each.lengths, strict=True)):
            assert np.mean([text in trained for text in words(data, [start], [length])]) < 0.5
        assert scored
    assert dropped


def test_a_test_set_alone_is_scored_whole_against_baselines_fitted_on_the_runs_data(first, tmp_path, monkeypatch):
    fitted, fit = [], measurement.sample_moments
    monkeypatch.setattr(measurement, "sample_moments", lambda *given: fitted.append(given) or fit(*given))
    data = prepare(Texts(stories(30, 5, sentences=9), "b", "test"), tmp_path / "data")
    result = evaluate(first / "run", data, rollouts=2, report=tmp_path / "report.html")
    assert (result["documents"], result["left_out"]["trained_on"], result["targets_in_training"]) == (30, 0, 0)
    assert [(given[0].path, len(given[1])) for given in fitted] == [(first / "data", 36)]  # and four to tune on
    assert list(result["generation"]["domains"]) == ["b"]
    with pytest.raises(UserError, match="--split test"):
        evaluate(first / "run", data, split="validation")


def test_trained_on_documents_are_counted_and_no_model_of_a_table_meets_them(train, first, mixed, tmp_path):
    other = train(prepare(Texts(STORIES[55:], "a", "train"), tmp_path / "data"), tmp_path / "other")
    result = evaluate([first / "run", other], mixed)
    assert (result["documents"], result["left_out"]["trained_on"]) == (15, 15)
    assert "15 held-out documents are left out as trained on" in render(result)
    with pytest.raises(UserError, match=r"all 10 test documents .* were trained on"):
        evaluate(first / "run", prepare(Texts(STORIES[:10], "a", "test"), tmp_path / "seen"))


def test_a_bundle_holds_no_hash_of_a_text_so_its_overlap_is_known_only_beside_its_data(train, first, mixed, tmp_path):
    vm.export(first / "run", bundle := tmp_path / "bundle")
    assert {file.name for file in bundle.iterdir()} == {"bundle.json", "weights.safetensors"}
    assert (bundle / "bundle.json").stat().st_size < 2500
    with pytest.raises(UserError, match="--train-data"):
        evaluate(bundle, mixed)
    assert evaluate(bundle, mixed, train_data=first / "data")["left_out"]["trained_on"] == 10

    elsewhere = prepare(Texts(STORIES[55:], "a", "train"), tmp_path / "elsewhere")
    for model, documents in ((bundle, 30), (train(elsewhere, tmp_path / "tuned", init=bundle), 25)):
        result = evaluate(model, mixed, train_data=elsewhere)
        assert (result["documents"], result["left_out"]["trained_on"], result["targets_in_training"]) == (
            documents,
            None,
            None,
        )
        assert "is unknown" in render(result)


def test_two_sentences_from_a_trained_on_story_are_trained_on(first, tmp_path):
    excerpts = [". ".join(text.upper().split(". ")[2:4]) for text in STORIES[20:60]]
    result = evaluate(first / "run", prepare(Texts(excerpts, "b", "test"), tmp_path / "data"))
    assert (result["documents"], result["left_out"]["trained_on"]) == (20, 20)


def test_a_damaged_memory_is_an_error_and_never_a_leak(first, mixed, tmp_path):
    run = shutil.copytree(first / "run", tmp_path / "run")
    next(run.glob("trained_on/*/0.safetensors")).unlink()
    with pytest.raises(UserError, match="missing or damaged"):
        evaluate(run, mixed)


def test_a_test_set_too_large_for_one_pool_or_one_sample_is_still_scored_whole(first, mixed, monkeypatch):
    monkeypatch.setattr(held_out, "MOST_CHECKED", 70)
    monkeypatch.setattr(pool, "MAX_CONCEPTS", 50)
    result = evaluate(first / "run", mixed, decoder="nearest", samples=1000)
    assert (result["documents"], result["left_out"]["trained_on"]) == (20, 10)
    assert len(result["samples"]) == result["positions"] > 2 * result["domains"]["b"]["pool_size"]
    assert "b has no training documents, so its baselines are fitted on a." in render(result)


def test_of_another_very_large_split_only_what_was_checked_is_scored(first, tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "MOST_CHECKED", 30)
    data = prepare(stories(200, 7), tmp_path / "data")
    assert evaluate(first / "run", data)["documents"] == 5 < data.summary()["splits"]["test"]["documents"]
