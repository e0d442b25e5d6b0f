from itertools import pairwise

import jax
import numpy as np
import pytest

import vmmoe_jax
from data_prep.document import Role
from data_prep.errors import UserError
from data_prep.space import Space
from tests.networks import CONCEPTS, WIDTH, assert_trees_close, batch, busy_weights, network_def, small_config
from vmmoe_jax.inference.bundle import write_bundle
from vmmoe_jax.model.definition import StoredModel
from vmmoe_jax.model.network import Network

X = CONCEPTS.astype(np.float32)


def exported(folder, *overrides):
    space = Space("none", "0", "mean", False, False, 32, WIDTH)
    stored = StoredModel(small_config(*overrides), space, ("a", "b"), "id", 0, 32, busy_weights)
    return vmmoe_jax.load(write_bundle(stored, stored.weights(), folder / "bundle").folder)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("hybrid"), "model.mixers=[mamba,attention]", "model.router=xmoe")


@pytest.mark.parametrize("opening", [3, 45])
def test_cached_generation_equals_reading_afresh_in_a_batch_and_past_the_window(hybrid, opening):
    openings = np.stack([X[:opening], X[-opening:]])
    for start, generated in zip(openings, hybrid.generate(openings, 50, domain="b", temperature=0), strict=True):
        afresh = hybrid.predict(np.vstack([start, generated]), domain="b")
        np.testing.assert_allclose(generated, afresh[opening - 1 : -1], atol=1e-3)


def test_what_follows_a_prompt_is_read_back_as_a_response_past_the_window_too(hybrid):
    roles = [Role.CONTEXT, Role.PROMPT, Role.PROMPT]
    generated = hybrid.generate(np.stack([X[:3], X[-3:]]), 50, roles=roles, temperature=0)[0]
    whole = np.vstack([X[:3], generated])
    np.testing.assert_allclose(generated, hybrid.predict(whole, roles=roles + [Role.RESPONSE] * 50)[2:-1], atol=1e-3)
    assert not np.allclose(generated, hybrid.predict(whole)[2:-1], atol=0.01)


@pytest.mark.slow
def test_decode_step_takes_concepts_in_any_portions_and_refuses_more_than_its_cache_was_made_for(hybrid):
    cache, afresh = hybrid.init_cache(48), hybrid.predict(X[:48])
    for start, stop in pairwise([0, 3, 4, 29, 32, 48]):
        cache, prediction = hybrid.decode_step(cache, X[None, start:stop])
        np.testing.assert_allclose(prediction.predictions[0, 0], afresh[stop - 1], atol=1e-3)
    with pytest.raises(UserError, match="made for 48"):
        hybrid.decode_step(cache, X[None, :1])
    with pytest.raises(UserError, match="same rows"):
        hybrid.decode_step(cache, X[:2, None])


def test_an_ending_is_given_in_generation_as_it_is_in_training(hybrid):
    packed = batch([[(0, 9, True)]], length=9)
    expected, cache = (
        hybrid._predictor.run(Network.__call__, packed.inputs)[0].heads["rank"],
        hybrid.init_cache(9, ending=X[9], roles=[*packed.inputs.role[0, 1:], Role.CONTEXT]),
    )
    for start, stop in pairwise([0, *range(3, 9)]):
        cache, prediction = hybrid.decode_step(cache, X[None, start:stop])
        assert_trees_close(prediction.heads["rank"].summed[:, 0], expected.summed[:, stop])
        assert_trees_close(prediction.heads["rank"].reranker.mixes[:, 0, :, :9], expected.reranker.mixes[:, stop])


def test_a_mamba_model_keeps_a_cache_of_one_size_at_any_length():
    def cache_size(capacity, mixer):
        model_def = network_def(
            small_config(f"model.mixers=[{mixer}]", "model.copy_path=false", "model.reranker=false")
        )
        cache = jax.eval_shape(lambda weights: model_def.merge(weights).init_cache(1, capacity), model_def.shapes)
        return sum(part.size for part in jax.tree.leaves((cache.mixers, cache.context)))

    assert 0 < cache_size(16, "mamba") == cache_size(256, "mamba") < cache_size(256, "attention")
