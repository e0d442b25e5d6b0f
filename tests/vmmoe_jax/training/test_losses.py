import functools
import math

import jax
import numpy as np
import pytest

from tests.networks import assert_trees_close, batch, busy_weights, gradients_and_metrics, small_config, task_on
from vmmoe_jax.heads.rank import Logits
from vmmoe_jax.metrics import computed
from vmmoe_jax.model.layers import attention_mask
from vmmoe_jax.model.moe import Routing, clustering_loss, routing_loss

A, B, C, D = (0, 9), (20, 5), (40, 12, True), (70, 1)
TERMS = "squared", "cosine", "rank", "rerank", "sample", "end", "balance", "diversity", "clustering"


@functools.cache
def compiled(*overrides):
    task = task_on(small_config("train.dropout=0", "model.clusters=1", "model.layers=1", *overrides))
    return busy_weights(task.state_shapes.weights), gradients_and_metrics(task)


def gradients_and_terms(rows, *overrides, zeroed=()):
    weights, run = compiled(*overrides)
    gradients, metrics = run({name: w * 0 if name.endswith(zeroed) else w for name, w in weights.items()}, rows)
    del metrics["packing_efficiency"]
    return gradients, metrics


def test_neither_padding_nor_packing_changes_a_loss_or_a_gradient():
    tight = gradients_and_terms(batch([[A, B], [C, D]], length=14))
    assert all(tight[1][f"{name}_loss"] > 0 for name in TERMS)
    assert_trees_close(gradients_and_terms(batch([[D], [], [C, A], [B]], length=32)), tight)


def test_a_zero_router_and_a_batch_of_padding_stay_finite():
    balanced = gradients_and_terms(batch([[A, B], [C, D]], length=14), zeroed=("scores.kernel", "domain_bias"))
    empty = gradients_and_terms(batch([[], []], length=14))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((balanced, empty)))
    assert empty[1]["loss"] == 0


def test_a_repeat_of_the_target_is_no_negative():
    rows = batch([[D], []], length=14)
    assert gradients_and_terms(rows)[1]["rank_loss"] > 0.1
    repeats = np.full((1, 64), rows.target_hash[0, 0])
    assert gradients_and_terms(rows._replace(negative_hash=repeats))[1]["rank_loss"] == 0


def test_bfloat16_activations_give_nearly_the_float32_loss_and_float32_gradients():
    rows = batch([[A, B], [C, D]], length=14)
    gradients, metrics = gradients_and_terms(rows, "train.precision=bfloat16", "mesh.matmul=batched")
    exact = gradients_and_terms(rows)[1]["loss"]
    assert metrics["loss"] != exact and metrics["loss"] == pytest.approx(float(exact), rel=0.03)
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
    rows, config = batch([[(0, 8), (8, 8)]], length=16).inputs, small_config("model.top_k=1", "model.clusters=2")
    terms = computed(routing_loss(Routing(routed, routed), rows, attention_mask(rows), config)[1])
    assert terms["expert_entropy"] == pytest.approx(entropy, abs=1e-5)
    assert terms["diversity_loss"] == pytest.approx(max(math.log(4) - entropy, 0), abs=1e-5)
    assert terms["balance_loss"] == pytest.approx(balance)


def test_clustering_counts_only_differences_inside_a_cluster_and_can_reward_a_gap_between_clusters():
    config = small_config("model.experts=4")
    even_inside, uneven = np.float32([0.4, 0.4, 0.1, 0.1]), np.float32([0.7, 0.1, 0.1, 0.1])
    assert clustering_loss(even_inside, config) == 0
    assert clustering_loss(uneven, config) == pytest.approx(4 * (0.09 + 0) / 2)
    rewarding = small_config("model.experts=4", "loss.cluster_gap=2")
    assert clustering_loss(uneven, rewarding) == pytest.approx(0.18 * math.exp(-2 * 0.3 / 0.4))


def test_the_reranker_and_the_sample_head_teach_the_rest_of_the_network_nothing():
    rows, own = batch([[A, B], [C, D]], length=14), ("heads.rank.reranker.", "heads.sample.")
    silent = "loss.rerank=0", "loss.sample=0", "loss.end=0"
    with_them, without = gradients_and_terms(rows)[0], gradients_and_terms(rows, *silent)[0]
    assert all(np.any(with_them[name]) and not np.any(without[name]) for name in without if name.startswith(own))
    assert_trees_close(*({k: v for k, v in g.items() if not k.startswith(own)} for g in (with_them, without)))


def test_with_a_stride_the_reranker_and_the_flow_learn_from_either_row_and_on_average_from_both():
    strides, rows = ("loss.rerank_stride=2", "loss.sample_stride=2"), batch([[A, B], [C, D]], length=14)
    # The first target's hash picks the row. Where it has no target, a position's hash changes nothing else.
    rows = jax.tree.map(lambda array: array[::-1] if len(array) == 2 else array, rows)
    assert not rows.loss_mask[0, 0]
    first, second = (
        gradients_and_terms(rows._replace(target_hash=np.where(rows.loss_mask, rows.target_hash, pick)), *strides)[0]
        for pick in np.uint32([1000, 1001])
    )
    whole = gradients_and_terms(rows._replace(target_hash=np.where(rows.loss_mask, rows.target_hash, np.uint32(1000))))
    assert_trees_close(jax.tree.map(lambda one, other: (one + other) / 2, first, second), whole[0])
    for name in ("heads.rank.reranker.out.kernel", "heads.sample.out.kernel"):
        assert not np.allclose(first[name], second[name])


def test_info_nce_is_the_cross_entropy_and_keeps_its_gradient_however_far_a_negative_leads():
    def loss(positive, negatives):
        return Logits(positive, (negatives,), (np.array([True, True, False]),)).info_nce()

    negatives = np.float32([1, 3, 500])
    assert loss(np.float32(2), negatives) == pytest.approx(np.log(np.exp([2, 1, 3]).sum()) - 2)
    assert np.hstack(jax.grad(loss, (0, 1))(np.float32(0), np.float32([1, 500, 0]))) == pytest.approx([-1, 0, 1, 0])
