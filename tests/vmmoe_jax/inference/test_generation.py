"""One small run, on stories that fork: opening, left or right, the same side again, and the end."""

import numpy as np
import pytest

import vmmoe_jax
from data_prep.errors import UserError
from tests.synthetic import write_dataset
from vmmoe_jax.evaluation.generation import GenerationEvaluator
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.metrics import cosine

pytestmark = pytest.mark.slow

PLACES = np.eye(16, dtype=np.float32)
OPENING, SIDES = PLACES[:4], PLACES[4:].reshape(2, 6, 16)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    stories = [np.vstack([OPENING, SIDES[number % 2, :5]]) + 0.03 * rng.normal(size=(9, 16)) for number in range(400)]
    return write_dataset(tmp_path_factory.mktemp("forks") / "data", {"forks": stories})


@pytest.fixture(scope="module")
def model(vmmoe, data):
    run, bundle = (data.path.parent / name for name in ("run", "bundle"))
    settings = "train.steps=600 train.validate_every=600 train.checkpoint_every=600 train.log_every=600"
    settings += " train.row_length=16 train.learning_rate=1e-2 train.ending_share=0.4 model.experts=1"
    settings += " model.sample_width=64"
    vmmoe("train", "tiny", "--data", data.path, "--out", run, *settings.split())
    vmmoe("export", run, "--out", bundle)
    return vmmoe_jax.load(bundle)


def sides(vectors, step=0):
    """Whether each vector is on the left, and whether on the right."""
    return cosine(vectors[:, None], SIDES[:, step]) > 0.9


def test_samples_land_on_both_branches_and_the_mean_on_neither(model):
    landed = sides(model.sample(OPENING, 200)[-1])
    assert landed.any(1).mean() > 0.85 and landed.mean(0).min() > 0.25
    assert not sides(model.predict(OPENING)[-1:]).any()


def test_a_story_keeps_to_the_branch_it_took_and_ends_where_real_ones_do(model):
    stories = [model.generate(OPENING, 20, seed=seed) for seed in range(20)]
    assert np.mean([len(story) == 5 for story in stories]) >= 0.8
    first, last = sides(np.array([s[0] for s in stories])), sides(np.array([s[-1] for s in stories]), 4)
    assert first.any(0).all() and (first == last).all(1).mean() >= 0.8
    assert len(model.generate(OPENING, 20, may_stop=False)) == 20


@pytest.mark.parametrize("side", [0, 1])
def test_an_ending_decides_the_branch(model, side):
    middles = model.generate(np.stack([OPENING] * 32), 4, ending=[SIDES[side, 4]] * 32)
    assert middles.shape == (32, 4, 16) and sides(middles[:, 0])[:, side].mean() > 0.85


def test_the_seed_decides_the_samples_temperature_their_spread_and_guidance_moves_them(model):
    draws = model.sample(OPENING, 200)
    np.testing.assert_array_equal(model.sample(OPENING, 200), draws)
    assert np.abs(model.sample(OPENING, 200, seed=1) - draws).max() > 0.1
    cool, hot = (model.sample(OPENING, 200, temperature=temperature)[1].std(0).mean() for temperature in (0.3, 1.5))
    assert cool < 0.5 * hot
    assert np.abs(model.sample(OPENING, 200, guidance=2) - draws).max() > 0.01


def test_evaluation_sees_what_samples_and_an_ending_are_worth(model, data):
    figures = GenerationEvaluator(HeldOut(data, data)).run({"it": model})["domains"]["forks"]["models"]["it"]
    sample, mean = figures["one_step"]["sample"], figures["one_step"]["mean"]
    assert sample["energy_score"] < mean["energy_score"]
    assert sample["round_trip_to_itself"] > mean["round_trip_to_itself"]
    assert figures["middles"][1]["mrr"]["with_ending"] > 1.15 * figures["middles"][1]["mrr"]["forward_only"]
    assert figures["closed_loop"]["mean"]["quantised"]["nearest_distance"] == pytest.approx([0, 0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"guidance": np.nan}, "guidance"),
        ({"drafts": 0}, "drafts"),
        ({"seed": -1}, "seed"),
        ({"steps": -1}, "steps"),
        ({"ending": OPENING}, "one concept"),
    ],
)
def test_bad_options_are_refused(model, options, cause):
    with pytest.raises(UserError, match=cause):
        model.generate(OPENING, **options)
