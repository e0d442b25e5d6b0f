from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import vmmoe_jax
from data_prep.document import Role
from vmmoe_jax.evaluation.generation import GenerationEvaluator, energy_score
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.evaluation.middles import MarkovBridge, Spans, bridge
from vmmoe_jax.evaluation.pool import Pool
from vmmoe_jax.evaluation.report.tables import generation_tables
from vmmoe_jax.evaluation.rollouts import Rollouts
from vmmoe_jax.evaluation.summary import expert_figures


def pool_of(documents, roles=None):
    vectors, lengths = np.concatenate(documents, dtype=np.float32), np.array([len(part) for part in documents])
    return Pool(lengths.cumsum() - lengths, lengths, vectors, np.arange(len(vectors)), np.random.default_rng(0), roles)


@pytest.fixture(scope="module")
def topics():
    rng = np.random.default_rng(0)
    return pool_of(rng.normal(size=(20, 1, 64)) + rng.normal(size=(20, 36, 64)))


def test_the_markov_bridge_equals_counting_every_path():
    transitions, span = np.random.default_rng(0).dirichlet(np.ones(3), 3), 4
    for first, last in product(range(3), repeat=2):
        chances = np.zeros((span - 1, 3))
        for middle in product(range(3), repeat=span - 1):
            chances[range(span - 1), middle] += transitions[[first, *middle], [*middle, last]].prod()
        np.testing.assert_allclose(bridge(transitions, [first], [last], span)[0], chances / chances[0].sum())


def test_the_markov_bridge_finds_the_way_round_a_ring():
    ring = np.eye(6, dtype=np.float32)
    markov = MarkovBridge(pool_of([np.tile(ring, (10, 1))] * 10), 64)
    assert markov.between(ring[[0, 4]], ring[[4, 2]], 3).argmax(-1).tolist() == [[1, 2, 3], [5, 0, 1]]


def test_a_loop_takes_three_repeats_running_within_eight_steps(topics):
    rollouts = Rollouts(topics, topics, 4, np.random.default_rng(0))
    outputs = rollouts.real.copy()
    outputs[0, 18:21] = outputs[0, 10:13]  # a loop
    outputs[1, 19:22] = outputs[1, 10:13]  # too far back
    outputs[2, 18:20] = outputs[2, 10:12]  # too short
    figures = rollouts.measure(outputs, rollouts.within)
    assert (figures["loop_rate"], figures["distinct_share"]) == (0.25, 1 - 8 / 128)


def test_one_sentence_said_again_and_again_is_a_loop_however_noisy(topics):
    rollouts = Rollouts(topics, topics, 20, np.random.default_rng(0))
    noisy = rollouts.real[:, :1] + 0.7 * np.random.default_rng(1).normal(size=rollouts.real.shape)
    figures = rollouts.measure(noisy, rollouts.within)
    assert figures["step_cosine"][2] < 0.9 and figures["loop_rate"] == 1 and figures["distinct_share"] < 0.05
    assert rollouts.measure(rollouts.real, rollouts.within)["loop_rate"] == 0


def test_rollouts_have_their_documents_roles_and_go_on_in_the_last():
    roles = np.array([Role.PROMPT] * 5 + [Role.RESPONSE] * 4, np.uint8)
    pool, given = pool_of([np.random.default_rng(0).normal(size=(9, 4))], roles), {}
    model = SimpleNamespace(roll_out=lambda *_, **options: (given.update(options), None))
    Rollouts(pool, pool, 1, np.random.default_rng(0)).made("raw", model, None, None, None)
    assert given["roles"].tolist() == [[Role.PROMPT] * 5 + [Role.RESPONSE] * 31]


def test_noise_does_not_pass_for_a_document(topics):
    rollouts = Rollouts(topics, topics, 20, np.random.default_rng(0))
    real = rollouts.measure(rollouts.real, rollouts.within)
    noise = rollouts.measure(np.random.default_rng(1).normal(size=rollouts.real.shape), rollouts.within)
    assert real["nearer_own_opening"] == 1 and noise["nearer_own_opening"] == pytest.approx(0.5, abs=0.2)
    assert (
        noise["step_cosine"][1] < real["step_cosine"][0] and noise["nearest_distance"][1] > real["nearest_distance"][2]
    )


def test_the_given_concepts_are_no_negatives_but_the_rest_of_the_middle_is(topics):
    spans = Spans(topics, 1, 10, np.random.default_rng(0))
    scores = np.zeros((10, len(topics.candidates)), np.float32)
    np.put_along_axis(scores, spans.rows, [9, 4, 3, 2, 1, 9], axis=1)
    np.testing.assert_allclose(spans.reciprocal_ranks([scores] * 4), [[1, 1 / 2, 1 / 3, 1 / 4]] * 10)


def test_the_true_distribution_has_the_lowest_energy_score():
    draws = np.random.default_rng(0).normal(size=(2000, 5, 3))
    scores = [energy_score(spread * draws[:, 1:], draws[:, 0]).mean() for spread in (0, 0.5, 1, 2)]
    assert np.argmin(scores) == 2


def test_information_is_full_when_each_domain_has_its_cluster_and_an_idle_expert_is_dead():
    apart = expert_figures([np.array([[[5, 5, 0, 0]]]), np.array([[[0, 0, 90, 0]]])], [0, 0, 1, 1])
    assert apart["domain_cluster_information"] == pytest.approx(np.log(2)) and apart["dead"] == 1
    mixed = expert_figures([np.array([[[5, 0, 5, 0]]]), np.array([[[0, 5, 0, 5]]])], [0, 0, 1, 1])
    assert mixed["domain_cluster_information"] == pytest.approx(0) and mixed["dead"] == 0
    assert mixed["domain_expert_information"] == pytest.approx(np.log(2))


def test_a_decoder_quantises_and_a_judge_rates_each_line(trained_run, walks):
    def decoder(vectors):
        return ["written"] * len(vectors), np.ones_like(vectors)

    judge = SimpleNamespace(rate=lambda prompts: np.array([1.0 if "written" in prompt else 5.0 for prompt in prompts]))
    trial = GenerationEvaluator(
        HeldOut(walks, walks), rollouts=2, decoder=decoder, judge=lambda: judge, judge_samples=3
    )
    with trial.started({"it": vmmoe_jax.load(trained_run)}) as finished:
        generation = finished()
    section = generation["domains"]["a"]
    modes = section["models"]["it"]["closed_loop"]["sample"]
    assert modes["quantised"]["step_cosine"][1] == pytest.approx(1) and modes["teacher_forced"]["step_cosine"][0] < 0.99
    assert (section["real"]["coherence"], modes["raw"]["coherence"]) == (5, 1)
    energy = {
        name: line["energy_score"] for name, line in section["models"]["it"]["one_step"].items() if name != "positions"
    }
    assert energy["mean_with_noise"] == pytest.approx(energy["unstretched_mean"] / 2**0.5, rel=0.15)
    assert generation_tables(generation)[0].headings[-1] == "coherence"
