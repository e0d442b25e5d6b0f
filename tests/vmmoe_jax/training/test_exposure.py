import jax
import numpy as np
import pytest
from flax import nnx

from tests.networks import batch, busy_network, small_config
from vmmoe_jax import prng
from vmmoe_jax.training.step import corrupt_context

INPUTS = batch([[(0, 100), (200, 100, True)]], length=200).inputs


def corrupted(setting):
    config = small_config("model.layers=1", "model.rank_head=false", "model.sample_head=false", setting)

    def run():
        plain, training = busy_network(config), busy_network(config, prng.key(1))
        clean, own = plain.normaliser(INPUTS.vectors), plain.normaliser(plain(INPUTS)[0].predictions)
        return corrupt_context(clean, INPUTS, training, nnx.Rngs(prng.key(0))), clean, own

    return (array[0] for array in jax.device_get(jax.jit(run)()))


@pytest.mark.parametrize(("key", "share"), [("context_dropout", 0.5), ("context_noise", 1), ("own_predictions", 0.5)])
def test_a_share_of_the_context_is_corrupted_but_never_an_opening_or_an_ending(key, share):
    inputs, clean, own = corrupted(f"train.{key}=0.5")
    changed = np.flatnonzero(np.abs(inputs - clean).max(-1) > 1e-4)
    assert len(changed) / 197 == pytest.approx(share, abs=0.1) and not {0, 100, 101} & set(changed)
    if key == "context_noise":
        assert (inputs - clean).std() == pytest.approx(0.5, abs=0.03)
    else:
        np.testing.assert_allclose(inputs[changed], own[changed - 1] * (key == "own_predictions"), atol=1e-4)
