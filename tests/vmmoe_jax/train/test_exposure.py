import jax
import numpy as np
import pytest

from tests.networks import batch, blueprint, busy_weights, small_config
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.train.exposure import exposed

ROWS = batch([[(0, 100), (200, 100, True)]], length=200).rows
CLEAN = np.float32(ROWS.vectors)


def spoiled(setting):
    config = small_config("model.layers=1", "model.rank_head=false", "model.sample_head=false", setting)
    network = (plan := blueprint(config)).build(busy_weights(plan))

    def run():
        own = network.normaliser(network(ROWS).predictions)
        return exposed(network.normaliser(CLEAN), ROWS, network, config.train, Noise(0)), network.normaliser(CLEAN), own

    return (array[0] for array in jax.device_get(jax.jit(run)()))


@pytest.mark.parametrize(("key", "share"), [("context_dropout", 0.5), ("context_noise", 1), ("own_predictions", 0.5)])
def test_a_share_of_the_context_is_spoiled_but_never_an_opening_or_an_ending(key, share):
    inputs, clean, own = spoiled(f"train.{key}=0.5")
    changed = np.flatnonzero(np.abs(inputs - clean).max(-1) > 1e-4)
    assert len(changed) / 197 == pytest.approx(share, abs=0.1) and not {0, 100, 101} & set(changed)
    if key == "context_noise":
        assert (inputs - clean).std() == pytest.approx(0.5, abs=0.03)
    else:
        np.testing.assert_allclose(inputs[changed], own[changed - 1] * (key == "own_predictions"), atol=1e-4)
