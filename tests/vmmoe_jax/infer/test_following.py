import jax
import numpy as np
import pytest

import vmmoe_jax
from data_prep.space import Space
from tests.networks import CONCEPTS, WIDTH, assert_trees_close, batch, busy_weights, small_config
from vmmoe_jax.infer.bundle import export
from vmmoe_jax.infer.following import _extend
from vmmoe_jax.model.network import Network
from vmmoe_jax.model.trained import Trained

X = CONCEPTS.astype(np.float32)


def exported(folder, *overrides):
    space = Space("none", "0", "mean", False, False, 32, WIDTH)
    trained = Trained(small_config(*overrides).model, space, ("a", "b"), "id", 0, 32, busy_weights)
    return vmmoe_jax.load(export(trained, folder / "bundle").folder)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("hybrid"), "model.mixers=[mamba,attention]", "model.router=xmoe")


@pytest.mark.parametrize("opening", [3, 45])
def test_cached_generation_equals_reading_afresh_in_a_batch_and_past_the_window(hybrid, opening):
    openings = np.stack([X[:opening], X[-opening:]])
    for start, generated in zip(openings, hybrid.generate(openings, 50, domain="b", temperature=0), strict=True):
        afresh = hybrid.predict(np.vstack([start, generated]), domain="b")
        np.testing.assert_allclose(generated, afresh[opening - 1 : -1], atol=1e-3)


def test_an_ending_is_given_in_generation_as_it_is_in_training(hybrid):
    rows = batch([[(0, 9, True)]], length=9).rows
    trained_way = hybrid._predictor.run(Network.__call__, rows._replace(role=np.where(rows.predicting, 0, rows.role)))
    follower = hybrid.follow(X[None, :3], 6, ending=X[9])
    for cell in range(3, 9):
        forecast = follower.send(X[None, cell - 1]) if cell > 3 else next(follower)
        assert_trees_close(forecast.query.votes[:, 0], trained_way.query.votes[:, cell])
        assert_trees_close(forecast.query.lens.mixes[:, 0, :, :9], trained_way.query.lens.mixes[:, cell])


def test_a_mamba_model_keeps_a_cache_of_one_size_at_any_length(tmp_path):
    def cache_size(capacity, mixer):
        plain = f"model.mixers=[{mixer}]", "model.copy_path=false", "model.reranker=false"
        predictor = exported(tmp_path / f"{mixer}{capacity}", *plain)._predictor
        network, facts = predictor.blueprint.build(predictor.weights), np.array([0, 1, 0, 0])
        return sum(part.size for part in jax.eval_shape(lambda: _extend(network, [], X[None, :1], facts, capacity))[0])

    assert 0 < cache_size(16, "mamba") == cache_size(256, "mamba") < cache_size(256, "attention")
