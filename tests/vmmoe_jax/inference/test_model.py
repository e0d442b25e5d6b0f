import shutil
from dataclasses import replace

import numpy as np
import pytest

import vmmoe_jax
from data_prep.document import Role
from data_prep.errors import UserError
from data_prep.files import sole_writer
from data_prep.splits import Split
from tests.synthetic import write_dataset
from vmmoe_jax.inference import predictor
from vmmoe_jax.metrics import unit
from vmmoe_jax.training.run import Run

X = np.random.default_rng(3).normal(size=(100, 16)).cumsum(0).astype(np.float32)


@pytest.fixture(scope="module")
def model(trained_run):
    return vmmoe_jax.load(trained_run)


@pytest.fixture(scope="module")
def bundle(vmmoe, trained_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "plain"
    vmmoe("export", trained_run, "--out", folder)
    return folder


def test_a_long_text_is_read_through_the_longest_trained_window(model, walks):
    whole = model.predict(X)
    np.testing.assert_allclose(np.linalg.norm(whole, axis=1), walks.statistics.typical_norm, rtol=1e-4)
    for length in (1, 32, 33, 71):  # no row depends on what follows it
        np.testing.assert_allclose(model.predict(X[:length]), whole[:length], atol=1e-4)
    np.testing.assert_allclose(model.predict(X[48:80])[16:], whole[64:80], atol=1e-4)


def test_documents_read_together_give_what_each_gives_alone(model):
    documents = [X[: 1 + 7 * i % 100] + i for i in range(70)]
    reading = model.read_documents(documents, domain="a")
    alone = np.concatenate([model.predict(document, domain="a") for document in documents])
    np.testing.assert_allclose(reading.predictions, alone, atol=1e-3)
    np.testing.assert_array_equal(reading.expert_usage.sum((1, 2)), [2 * len(document) for document in documents])


def test_a_candidate_scores_the_same_in_any_company(model):
    scores = model.score(X[:5], X)
    np.testing.assert_allclose(model.score(X[:5], X[40:43]), scores[:, 40:43], atol=1e-4)
    assert scores[4, 5] > np.median(scores[4])


@pytest.mark.parametrize(("x", "cause"), [(X[0], "shape"), (X[:, :3], "16"), (X[:0], "n from 1"), (X * np.nan, "NaN")])
def test_bad_vectors_are_refused(model, x, cause):
    with pytest.raises(UserError, match=cause):
        model.predict(x)


def test_an_unknown_domain_lists_the_known(model):
    with pytest.raises(UserError, match="knows a, b"):
        model.predict(X, domain="c")


def test_generation_follows_its_seed_and_repeats_nothing(model, walks):
    opening = walks.vectors(0, 2)
    generated = model.generate(opening, may_stop=False, steps=40)
    said = unit(np.vstack([opening[-1:], generated]))
    assert len(set(model.decode(generated))) == 40 and np.tril(said @ said.T, -1).max() < 0.951
    np.testing.assert_array_equal(model.generate(opening, may_stop=False, steps=40), generated)
    assert not np.array_equal(model.generate(opening, may_stop=False, steps=40, seed=1), generated)


def test_a_bundle_predicts_as_its_run_does_and_holds_nothing_of_the_corpus(model, bundle, walks, trained_run):
    loaded = vmmoe_jax.load(bundle)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.score(X, X), model.score(X, X))
    assert sorted(file.name for file in bundle.iterdir()) == ["bundle.json", "weights.safetensors"]
    assert trained_run.parent.parent.name not in (bundle / "bundle.json").read_text()
    with pytest.raises(UserError, match="--bank"):
        loaded.decode(X)
    assert vmmoe_jax.load(bundle, data=walks.path).decode(walks.vectors(5, 3)) == walks.texts(np.arange(5, 8))


def test_a_bank_holds_training_concepts_and_generation_ends_with_it(vmmoe, trained_run, walks, tmp_path):
    assert vmmoe("export", trained_run, "--out", tmp_path / "bundle", "--bank", 20)["bank"] == 20
    model, documents = vmmoe_jax.load(tmp_path / "bundle"), walks.documents
    training = np.flatnonzero(np.repeat(documents.split == Split.TRAIN, documents.length))
    texts = model.decode(model.generate(X[None, :1].repeat(2, 0), steps=30)[0])
    assert 10 < len(texts) == len(set(texts)) <= 20 and set(texts) <= set(walks.texts(training))
    with pytest.raises(UserError, match="nothing new"):
        model.generate(X[:1], steps=30, may_stop=False)


def test_export_overwrites_nothing_and_damage_is_noticed(vmmoe, trained_run, bundle, tmp_path):
    assert "already exists" in vmmoe("export", trained_run, "--out", bundle, fails=True)
    weights = shutil.copytree(bundle, tmp_path / "copy") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(UserError, match="damaged"):
        vmmoe_jax.load(weights.parent)


def test_a_data_set_of_another_space_is_refused(bundle, tmp_path):
    other = write_dataset(tmp_path / "other", {"a": [X[:4] + i for i in range(20)]}, revision="other")
    with pytest.raises(UserError, match="different spaces"):
        vmmoe_jax.load(bundle, data=other.path)


def test_roles_reach_the_prediction_and_must_match_the_concepts(model):
    assert np.abs(model.predict(X[:2], roles=[Role.CONTEXT, Role.PROMPT]) - model.predict(X[:2])).max(1).argmax() == 1
    with pytest.raises(UserError, match="each of the 2"):
        model.predict(X[:2], roles=[Role.PROMPT])


def test_a_pairs_score_is_the_same_in_any_company(model):
    bank = np.random.default_rng(0).normal(size=(1100, 16)).astype(np.float32) * 5
    scores = model.score(X, bank)  # over several windows, and several blocks of candidates
    np.testing.assert_allclose(scores[:, 1090:], model.score(X, bank[1090:]), atol=1e-3)
    np.testing.assert_allclose(scores[:, ::-1], model.score(X, bank[::-1]), atol=1e-3)


@pytest.mark.parametrize("shared", [False, True])
def test_a_shortlist_has_the_true_scores_at_the_top_and_keeps_the_first_stages_order_below(model, shared, monkeypatch):
    if shared:  # as with long windows, whose positions go together and take only the keys that they see
        for name, size in {"_SHORT_CONTEXT": 8, "_KEY_STEP": 16, "_RERANKED_A_CALL": 4}.items():
            monkeypatch.setattr(predictor, name, size)
    bank, documents = np.random.default_rng(0).normal(size=(1100, 16)).astype(np.float32) * 5, [X[:20], X[20:26]]
    queries = model.read_documents(documents).queries[np.r_[2:4, 20:26]]
    scores, exact = (model.scorer(bank, shortlist=shortlist)(queries) for shortlist in (True, False))
    top, rest = np.split(np.argsort(-scores), [model.shortlist], axis=1)
    np.testing.assert_allclose(np.take_along_axis(scores - exact, top, 1), 0, atol=1e-3)
    assert np.abs(np.take_along_axis(scores - exact, rest, 1)).max() > 0.01 and (exact.argmax(1) == top[:, 0]).all()


def test_an_overflow_is_an_error_in_every_method_and_never_a_nan(trained_run, model):
    with pytest.raises(UserError, match="beyond 65,504"):
        model.predict(X[:3] * 1e30)
    broken = vmmoe_jax.load(trained_run)
    broken._predictor._compiled = model._predictor._compiled
    broken._predictor.weights["segment"] *= np.nan
    for call in (
        lambda: model.sample(X[:3], temperature=3e38),
        lambda: broken.predict(X),
        lambda: broken.score(X, X),
        lambda: broken.generate(X[:3], 8, temperature=0),
        lambda: broken.decode_step(broken.init_cache(11), X[None, :3]),
    ):
        with pytest.raises(UserError, match="not a number"):
            call()


def test_a_run_whose_data_has_moved_says_so_and_does_not_turn_to_raw_samples(trained_run, walks, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    replace(Run.open(run), data=tmp_path / "gone").save()
    with pytest.raises(UserError, match=r"no longer at .*gone.*data="):
        vmmoe_jax.load(run).generate(X[:3], 8)
    np.testing.assert_array_equal(
        vmmoe_jax.load(run, data=walks).generate(X[:3], 8), vmmoe_jax.load(trained_run).generate(X[:3], 8)
    )


def test_the_next_export_clears_what_a_killed_one_left_and_spares_one_at_work(model, tmp_path):
    killed, working = (tmp_path / f".export-{digit * 32}.partial" for digit in "01")
    (killed / "bundle").mkdir(parents=True)
    with sole_writer(working):
        model.export(tmp_path / "bundle")
    assert set(tmp_path.iterdir()) == {working, tmp_path / "bundle"}
