import jax
import numpy as np
import pytest

from vmmoe_jax.studies.slots.config import SlotConfig, SlotModel
from vmmoe_jax.studies.slots.model import Sizes, autoencoder_def

LENGTH, WIDTH, WORDS = 6, 8, 20
CONFIG = SlotModel(slots=2, slot_width=4, width=WIDTH, layers=2, positions=False, max_tokens=LENGTH)
MODEL_DEF = autoencoder_def(CONFIG, Sizes(WIDTH, WIDTH, WORDS))


@pytest.fixture(scope="module")
def call():
    rng = np.random.default_rng(0)
    weights = {name: (0.5 * rng.normal(size=like.shape)).astype(like.dtype) for name, like in MODEL_DEF.shapes.items()}
    network = MODEL_DEF.merge(jax.device_put(weights))
    return jax.jit(lambda method, *arrays: getattr(network, method)(*arrays), static_argnums=0)


def test_pooling_ignores_the_order_of_its_inputs_and_their_padding(call):
    rng = np.random.default_rng(1)
    states, real = rng.normal(size=(1, LENGTH, WIDTH)), np.arange(LENGTH)[None] < 4
    slots, order = call("encode", states, real), rng.permutation(LENGTH)
    np.testing.assert_allclose(call("encode", states[:, order], real[:, order]), slots, atol=1e-5)
    np.testing.assert_allclose(call("encode", states + 5 * ~real[..., None], real), slots, atol=1e-5)
    assert not np.allclose(call("encode", states + real[..., None], real), slots, atol=1e-3)


def test_the_decoder_sees_neither_the_token_that_it_predicts_nor_a_later_one(call):
    rng = np.random.default_rng(2)
    slots, context = rng.normal(size=(1, 2, 4)), rng.normal(size=(1, LENGTH, WIDTH))
    for place in range(LENGTH):
        changed = context + (np.arange(LENGTH) == place)[:, None]
        moved = np.abs(call("read", slots, changed) - call("read", slots, context)).max(-1)[0] > 0
        assert moved.tolist() == [cell > place for cell in range(LENGTH)]


def test_writing_token_by_token_agrees_with_reading_the_whole(call):
    slots = np.random.default_rng(3).normal(size=(8, 2, 4))
    written = call("quantised", slots)
    assert len(np.unique(written)) > 2
    np.testing.assert_array_equal(call("teacher_forced", slots, written), written)


def test_the_recipes_keep_to_their_sizes():
    reference, scaled = (SlotConfig.of(recipe).model for recipe in ("reference", "scaled"))
    assert (reference.slots, reference.slot_width) == (1, 64) and scaled.slots * scaled.slot_width <= 1_024
    assert autoencoder_def(reference, Sizes(768, 768, 30_000)).parameters() < 1_000_000
