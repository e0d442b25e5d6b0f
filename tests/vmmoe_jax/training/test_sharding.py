import functools
import re

import jax
import numpy as np
import optax
import pytest

from tests.networks import LEAN, assert_trees_close, batch, busy_weights, gradients_and_metrics, small_config, task_on

pytestmark = pytest.mark.slow

CONFIG = small_config("model.layers=1", "model.top_k=1", *LEAN)
OTHER_PARTS = "model.mixers=[mamba]", "model.router=xmoe", "model.shared_expert=true", "train.expert_dropout=0.25"
BATCH = batch([[(20 * row, 3 + row), (200 + 9 * row, 5)] for row in range(8)], length=16)


@functools.cache
def gradients_on(shape, config=CONFIG):
    task = task_on(config, shape)
    gradients = gradients_and_metrics(task)

    def run(*, one_expert=False):
        weights = busy_weights(task.state_shapes.weights)
        if one_expert:  # a tie, which the first expert wins
            routers = ("scores.kernel", "domain_bias")
            weights = {name: weight * (not name.endswith(routers)) for name, weight in weights.items()}
        return gradients(weights, BATCH)

    return run


@pytest.mark.parametrize("shape", [(2, 1, 2), (1, 2, 4), (1, 1, 8)])
def test_gradients_and_metrics_are_the_same_on_any_mesh_even_if_one_expert_gets_everything(shape):
    for one_expert in (False, True):
        expected = gradients_on((1, 1, 1))(one_expert=one_expert)
        assert (np.max(expected[1]["expert_load"]) == 1) == one_expert
        assert_trees_close(gradients_on(shape)(one_expert=one_expert), expected)


def test_four_devices_agree_with_one_on_every_head_mamba_xmoe_and_two_experts_a_concept():
    config = small_config("model.layers=1", *OTHER_PARTS)
    assert_trees_close(gradients_on((1, 2, 2), config)(), gradients_on((1, 1, 1), config)())


def test_accumulation_and_rematerialisation_change_no_gradient():
    plain = [
        "model.layers=1",
        "train.dropout=0",
        "loss.balance=0",
        "loss.diversity=0",  # those two see one part at a time
        *LEAN,
    ]
    expected = gradients_on((1, 1, 1), small_config(*plain))()
    actual = gradients_on((1, 1, 2), small_config(*plain, "train.accumulate=2", "train.remat=true"))()
    assert_trees_close(actual[0], expected[0])
    assert actual[1]["loss"] == pytest.approx(float(expected[1]["loss"]), rel=1e-5)


def test_expert_weights_and_their_moments_are_split_and_never_gathered_over_the_expert_axis():
    config = small_config("model.layers=1", "model.expert_width=22", *LEAN)  # sizes that no other array has
    task = task_on(config, (1, 2, 4))
    state, name = task.state_shapes, "blocks.0.moe.experts.up"
    for leaf in (state.weights[name], *(optax.tree.get(state.optimizer, moment)[name] for moment in ("mu", "nu"))):
        assert (leaf.shape, leaf.sharding.shard_shape(leaf.shape)) == ((8, 16, 44), (2, 8, 44))
    program = task.train_step.lower(state, task.batch_shapes, 0, task.schedule).compile().as_text()
    experts_at_once = {int(count) for count in re.findall(r"f32\[(\d+),(?:16,44|8,44|22,16|11,16)\]", program)}
    assert max(experts_at_once) == 2


def test_scanning_over_layers_changes_no_gradient_and_splits_each_layers_experts():
    plain = "model.layers=4", "model.mixers=[mamba,attention]", "model.rank_head=false", "train.dropout=0", *LEAN
    looped = task_on(small_config(*plain))
    scanned = task_on(small_config(*plain, "train.scan_layers=true", "train.remat=true"), (1, 2, 2))
    experts = scanned.state_shapes.weights["blocks.1.moe.experts.up"]
    assert (experts.shape, experts.sharding.shard_shape(experts.shape)) == ((2, 8, 16, 64), (2, 4, 8, 64))
    weights = busy_weights(looped.state_shapes.weights)
    stacked = jax.device_get(scanned.model_def.stacked(weights))
    gradients, metrics = gradients_and_metrics(scanned)(stacked, BATCH)
    unstacked = scanned.model_def.unstacked(jax.device_get(gradients))
    assert_trees_close((unstacked, metrics), gradients_and_metrics(looped)(weights, BATCH), tolerance=1e-3)
