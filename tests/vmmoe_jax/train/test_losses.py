import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

from tests.networks import assert_trees_close, batch, blueprint, busy_weights, small_config
from vmmoe_jax.model.moe import Routing
from vmmoe_jax.train.routing_losses import clustering, routing_terms
from vmmoe_jax.train.step import Trainer

A, B, C, D = (0, 9), (20, 5), (40, 12, True), (70, 1)
NOT_TERMS = {"negatives", "cluster_gap"}
CONFIG = small_config("train.dropout=0", "model.clusters=1", "model.layers=1")


@functools.cache
def compiled(config):
    plan = blueprint(config)
    return busy_weights(plan), jax.jit(Trainer(config, plan).gradients)


def gradients_and_terms(rows, *, config=CONFIG, zeroed=()):
    weights, gradients = compiled(config)
    weights = {name: weight * 0 if name.endswith(zeroed) else weight for name, weight in weights.items()}
    result, tally = gradients(weights, rows, 0)
    return result, tally.compute()


def test_neither_padding_nor_packing_changes_a_loss_or_a_gradient():
    tight = gradients_and_terms(batch([[A, B], [C, D]], length=14))
    assert all(tight[1][f"{name}_loss"] > 0 for name in dataclasses.asdict(CONFIG.loss).keys() - NOT_TERMS)
    assert_trees_close(gradients_and_terms(batch([[D], [], [C, A], [B]], length=32)), tight)


def test_a_zero_router_and_a_batch_of_padding_stay_finite():
    balanced = gradients_and_terms(batch([[A, B], [C, D]], length=14), zeroed=("scores.kernel", "domain_bias"))
    empty = gradients_and_terms(batch([[], []], length=14))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((balanced, empty)))
    assert empty[1]["loss"] == 0


def test_a_repeat_of_the_target_is_no_rival():
    rows = batch([[D], []], length=14)
    assert gradients_and_terms(rows)[1]["rank_loss"] > 0.1
    repeats = rows.negatives._replace(text_hash=np.full((1, 64), rows.targets.text_hash[0, 0]))
    assert gradients_and_terms(rows._replace(negatives=repeats))[1]["rank_loss"] == 0


def test_bfloat16_gives_nearly_the_float32_loss_and_float32_gradients():
    plan = blueprint(CONFIG, dtype="bfloat16")
    rows = batch([[A, B], [C, D]], length=14)
    gradients, tally = jax.jit(Trainer(CONFIG, plan).gradients)(busy_weights(plan), rows, 0)
    exact = gradients_and_terms(rows)[1]["loss"]
    assert tally.compute()["loss"] != exact and tally.compute()["loss"] == pytest.approx(float(exact), rel=0.03)
    assert {str(gradient.dtype) for gradient in gradients.values()} == {"float32"}


@pytest.mark.parametrize(
    ("experts", "entropy", "balance"),
    [
        ([0] * 8 + [0] * 8, 0.0, 8.0),
        ([*range(8)] * 2, math.log(8), 1.0),
        ([0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2, math.log(4), 1.0),
    ],
)
def test_diversity_judges_each_window_and_balance_the_batch(experts, entropy, balance):
    routed = np.eye(8, dtype=np.float32)[experts][None, :, None]
    rows, config = batch([[(0, 8), (8, 8)]], length=16).rows, small_config("model.top_k=1", "model.clusters=2")
    terms = routing_terms(Routing(routed, routed), rows, config).compute()
    assert terms["expert_entropy"] == pytest.approx(entropy, abs=1e-5)
    assert terms["diversity_loss"] == pytest.approx(max(math.log(4) - entropy, 0), abs=1e-5)
    assert terms["balance_loss"] == pytest.approx(balance)


def test_clustering_counts_only_differences_inside_a_cluster_and_can_reward_a_gap_between_clusters():
    config = small_config("model.experts=4")
    even_inside, uneven = np.float32([0.4, 0.4, 0.1, 0.1]), np.float32([0.7, 0.1, 0.1, 0.1])
    assert clustering(even_inside, config) == 0
    assert clustering(uneven, config) == pytest.approx(4 * (0.09 + 0) / 2)
    rewarding = small_config("model.experts=4", "loss.cluster_gap=2")
    assert clustering(uneven, rewarding) == pytest.approx(0.18 * math.exp(-2 * 0.3 / 0.4))


def test_the_reranker_and_the_sample_head_teach_the_rest_of_the_network_nothing():
    rows, own = batch([[A, B], [C, D]], length=14), ("reranker.", "sample_head.")
    silent = dataclasses.replace(CONFIG, loss=dataclasses.replace(CONFIG.loss, rerank=0, sample=0, end=0))
    with_them, without = gradients_and_terms(rows)[0], gradients_and_terms(rows, config=silent)[0]
    assert all(np.any(with_them[name]) and not np.any(without[name]) for name in without if name.startswith(own))
    assert_trees_close(*({k: v for k, v in g.items() if not k.startswith(own)} for g in (with_them, without)))
