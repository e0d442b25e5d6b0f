import functools
import re

import jax
import numpy as np
import pytest

from tests.networks import LEAN, assert_trees_close, batch, blueprint, busy_weights, small_config
from vmmoe_jax.train.step import Trainer

CONFIG = small_config("model.layers=1", "model.top_k=1", *LEAN)
OTHER_PARTS = "model.mixers=[mamba]", "model.router=xmoe", "model.shared_expert=true", "train.expert_dropout=0.25"
BATCH = batch([[(20 * row, 3 + row), (200 + 9 * row, 5)] for row in range(8)], length=16)


@functools.cache
def gradients_on(shape, config=CONFIG, **options):
    plan = blueprint(config, shape, **options)
    trainer = Trainer(config, plan)
    gradients = jax.jit(trainer.gradients)

    def run(*, one_expert=False):
        weights = busy_weights(plan)
        if one_expert:  # a tie, which the first expert wins
            weights = {name: weight * (".router." not in name) for name, weight in weights.items()}
        result, tally = gradients(weights, jax.device_put(BATCH, trainer.batch_sharding), 0)
        return result, tally.compute()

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
    actual = gradients_on((1, 1, 2), small_config(*plain, "train.accumulate=2"), remat=True)()
    assert_trees_close(actual[0], expected[0])
    assert actual[1]["loss"] == pytest.approx(float(expected[1]["loss"]), rel=1e-5)


def test_expert_weights_and_their_moments_are_split_and_never_gathered_over_the_expert_axis():
    config = small_config("model.layers=1", "model.expert_width=22", *LEAN)  # sizes that no other array has
    trainer = Trainer(config, blueprint(config, (1, 2, 4)))
    state, name = trainer.state_shapes, "blocks.0.moe.experts.up"
    for leaf in (state.weights[name], state.optimizer.mu[name], state.optimizer.nu[name]):
        assert (leaf.shape, leaf.sharding.shard_shape(leaf.shape)) == ((8, 16, 44), (2, 8, 44))
    program = trainer.step.lower(state, trainer.batch_shapes()).compile().as_text()
    experts_at_once = {int(count) for count in re.findall(r"f32\[(\d+),(?:16,44|8,44|22,16|11,16)\]", program)}
    assert max(experts_at_once) == 2
