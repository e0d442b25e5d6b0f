import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.splits import Split
from tests.synthetic import write_dataset
from tests.vmmoe_jax.evaluation.fakes import (
    SPACE,
    WIDTH,
    ChosenSplits,
    FakeModel,
    copy_last,
    evaluate,
    oracle,
    rotations,
    three_splits,
    topics,
)
from vmmoe_jax.evaluation import baselines, early_exit, held_out, measurement, pool
from vmmoe_jax.evaluation.held_out import HeldOut


def evaluated(predict=oracle, split=Split.VALIDATION, seed=0, **domains):
    return evaluate({"run": FakeModel(predict)}, ChosenSplits(**domains), split=split, seed=seed)


@pytest.fixture(scope="module")
def result():
    dataset = ChosenSplits(topics=three_splits(topics), rotations=three_splits(rotations, 10))
    return evaluate({"oracle": FakeModel(oracle), "copier": FakeModel(copy_last)}, dataset)


def test_a_perfect_model_beats_the_baselines_and_a_copier_does_not(result):
    assert result["model"] == result["models"]["oracle"]
    assert result["model"]["mrr"] == 1
    assert result["model"]["cosine"] == pytest.approx(1)
    assert result["verdict"] == "beats"
    assert result["runs"]["copier"]["verdict"] == "does_not_beat"


def test_figures_do_not_depend_on_how_much_is_done_at_once(result, monkeypatch):
    monkeypatch.setattr(measurement, "CONCEPTS_AT_ONCE", 80)
    monkeypatch.setattr(baselines, "CONCEPTS_AT_ONCE", 200)
    monkeypatch.setattr(early_exit, "COLUMNS", 64)
    again = evaluated(copy_last, topics=three_splits(topics))["domains"]["topics"]
    whole = result["domains"]["topics"]
    assert again["model"] == pytest.approx(whole["models"]["copier"]) and again["settings"] == whole["settings"]
    assert jax.tree.leaves(again["baselines"]) == pytest.approx(jax.tree.leaves(whole["baselines"]), abs=1e-4)


@pytest.mark.parametrize(("room", "readings"), [(16, 1), (15, 2)])
def test_a_corpus_is_read_once_if_it_fits_and_is_always_whole(room, readings, monkeypatch):
    monkeypatch.setattr(held_out, "HELD_BYTES", room)
    parts, calls = [(np.int64([1]),), (np.int64([2]),)], []
    corpus = held_out._read_once(lambda: calls.append(1) or iter(parts))
    assert list(corpus()) == list(corpus()) == parts and len(calls) == readings


def test_a_model_that_copies_is_measured_as_the_copying_baseline_is(result):
    for domain in result["domains"].values():
        settings = domain["settings"]["copy_last"]
        unwhitened = [metric for metric, setting in settings.items() if "shrinkage" not in setting]
        assert {"cosine", "margin"} <= set(unwhitened)
        for metric in unwhitened:
            assert domain["models"]["copier"][metric] == pytest.approx(domain["baselines"]["copy_last"][metric])


def test_baselines_find_each_domains_structure(result):
    assert result["domains"]["rotations"]["baselines"]["ridge"]["recall_at_1"] > 0.95
    scattered = result["domains"]["topics"]
    assert scattered["settings"]["ema"]["cosine"]["decay"] >= 0.8
    assert scattered["baselines"]["ema"]["mrr"] > scattered["baselines"]["copy_last"]["mrr"]


def test_overall_the_model_faces_each_domains_own_best(result):
    best = [max(b["mrr"] for b in domain["baselines"].values()) for domain in result["domains"].values()]
    assert result["best_baseline"]["mrr"] == pytest.approx(np.mean(best))
    assert result["best_baseline"]["mrr"] > max(baseline["mrr"] for baseline in result["baselines"].values())
    assert result["against_best"]["mrr"]["difference"] == pytest.approx(1 - np.mean(best))


def test_entropy_is_per_document_while_load_is_over_all(result):
    assert result["experts"]["entropy_by_layer"] == pytest.approx([0, np.log(2)])
    assert result["experts"]["load"] == [[1, 0, 0, 0], [0.25] * 4]


def test_whitening_is_chosen_where_a_loud_direction_hides_the_topic():
    def loud(count, seed):
        rng = np.random.default_rng(seed + 100)
        return [document + rng.normal(size=(8, 1)) * 8 * np.eye(WIDTH)[0] for document in topics(count, seed)]

    domain = evaluated(copy_last, a=three_splits(loud))["domains"]["a"]
    assert "shrinkage" in domain["settings"]["copy_last"]["mrr"]
    assert domain["baselines"]["copy_last"]["mrr"] > domain["model"]["mrr"]
    assert domain["baselines"]["copy_last"]["cosine"] == pytest.approx(domain["model"]["cosine"])


def test_another_domain_changes_no_baseline(result):
    alone = evaluated(topics=three_splits(topics))["domains"]["topics"]
    for name, figures in result["domains"]["topics"]["baselines"].items():
        assert alone["baselines"][name] == pytest.approx(figures, abs=1e-4)


def test_test_documents_influence_no_setting():
    training, validation, _ = three_splits(topics)
    on_validation = evaluated(a=(training, validation, []))
    on_test = evaluated(split=Split.TEST, a=(training, validation, rotations(15, 5)))
    assert on_test["documents"] == 15
    assert on_test["domains"]["a"]["settings"] == on_validation["domains"]["a"]["settings"]


def test_the_seed_alone_decides_a_pool_of_whole_documents(monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONCEPTS", 100)
    first, again, other = (evaluated(copy_last, seed=seed, a=three_splits(topics)) for seed in (0, 0, 1))
    assert first == again
    assert first["model"]["cosine"] != other["model"]["cosine"]
    assert (first["documents"], first["positions"], first["domains"]["a"]["pool_size"]) == (12, 84, 96)


def test_a_document_longer_than_the_pool_gives_its_opening(monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONCEPTS", 100)
    result = evaluated(a=(topics(20, 0), topics(1, 1, length=500), []))
    assert (result["positions"], result["model"]["mrr"], result["verdict"]) == (99, 1, "too_few_documents")


def test_repeated_and_seen_texts_are_counted():
    training, new = topics(20, 0), topics(1, 1)[0]
    document = np.stack([new[0], new[1], training[0][0], new[2], new[1], new[3]])
    domain = evaluated(a=(training, [document, new[7:]], []))["domains"]["a"]
    assert (domain["documents"], domain["pool_size"], domain["positions"]) == (1, 5, 5)
    assert (domain["targets_in_training"], domain["targets_already_read"]) == (0.2, 0.2)


def test_domains_without_a_pool_are_left_out_by_name():
    result = evaluated(a=three_splits(topics), none=(topics(3, 7), [], []), tiny=([], topics(1, 8, length=4), []))
    assert (list(result["domains"]), list(result["left_out"])) == (["a"], ["none", "tiny", "trained_on"])


def test_a_domain_with_only_test_documents_borrows_the_other_splits():
    result = evaluated(split=Split.TEST, a=three_splits(rotations), new=([], [], rotations(12, 9)))
    assert result["domains"]["new"]["baselines"]["ridge"]["recall_at_1"] > 0.95


def test_a_model_gets_only_the_domain_tags_that_it_knows():
    model = FakeModel(oracle, domains=("b",))
    evaluate({"run": model}, ChosenSplits(a=three_splits(topics), b=three_splits(topics, 10)))
    assert model.tags_given == [None, "b"]


def test_a_missing_split_is_refused():
    with pytest.raises(UserError, match="test split of data is empty"):
        evaluated(split=Split.TEST, a=(topics(20, 0), topics(5, 1), []))
    with pytest.raises(UserError, match="too little validation text"):
        evaluated(split=Split.TEST, a=(topics(20, 0), [], topics(5, 1)))


def test_a_model_of_another_space_is_refused_before_any_work():
    dataset = ChosenSplits(a=three_splits(topics))
    models = {"run": FakeModel(oracle), "other": FakeModel(oracle, replace(SPACE, revision="1"))}
    with pytest.raises(UserError, match=r"'other'.*different spaces: revision"):
        HeldOut.of(models, dataset, Split.VALIDATION, dataset)
    assert dataset.concepts_read == 0


def test_a_diverged_model_is_refused_by_name():
    with pytest.raises(UserError, match=r"'run' predicted .* not finite"):
        evaluated(lambda document: document * np.nan, a=three_splits(topics))


def test_a_data_set_on_disk_gives_plain_json(tmp_path):
    dataset = write_dataset(tmp_path / "data", {"a": rotations(200, 0)})
    result = evaluate({"run": FakeModel(oracle, dataset.space)}, dataset)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["documents"] == (dataset.documents.split == Split.VALIDATION).sum()
    assert result["baselines"]["ridge"]["mrr"] > 0.9 > result["baselines"]["ema"]["mrr"]
