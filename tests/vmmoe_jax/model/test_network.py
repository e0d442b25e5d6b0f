import jax
import numpy as np
import pytest

from tests.networks import CONCEPTS, assert_trees_close, batch, busy_network, busy_weights, network_def, small_config
from vmmoe_jax import prng

VARIANTS = {
    "default": (),
    "hybrid": ("model.mixers=[mamba,attention]", "model.router=xmoe", "model.shared_expert=true"),
}


@pytest.fixture(scope="module", params=VARIANTS)
def outputs(request):
    """One row's outputs, for the windows in it."""
    model_def = network_def(small_config(*VARIANTS[request.param]))
    weights, forward = busy_weights(model_def.shapes), jax.jit(lambda weights, rows: model_def.merge(weights)(rows)[0])

    def run(windows, concepts=CONCEPTS, **changes):
        rows = batch([windows], length=40, concepts=concepts).inputs
        return jax.device_get(forward(weights, rows._replace(**{k: v(getattr(rows, k)) for k, v in changes.items()})))

    return run


def positions(outputs, start, stop):
    query = outputs.heads["rank"]
    mixes, visible = query.reranker.mixes[..., start:stop], query.reranker.visible[..., start:stop] * 1
    query = query._replace(reranker=query.reranker._replace(mixes=mixes, visible=visible))
    by_position = outputs._replace(heads=outputs.heads | {"rank": query}, mask=None)
    return jax.tree.map(lambda array: array[0, start:stop], by_position)


def test_a_window_reads_the_same_packed_as_alone(outputs):
    for window in ((10, 9), (10, 9, True)):
        assert_trees_close(positions(outputs([(100, 27), window, (50, 3)]), 27, 36), positions(outputs([window]), 0, 9))


def test_a_later_input_changes_no_earlier_output(outputs):
    changed = CONCEPTS.copy()
    changed[11] += 5
    before, after = outputs([(0, 20)]), outputs([(0, 20)], changed)
    assert_trees_close(positions(after, 0, 11), positions(before, 0, 11), tolerance=1e-6)
    assert np.abs(after.predictions - before.predictions)[0, 11:20].max(axis=-1).min() > 1e-4


@pytest.mark.parametrize("name", ["position", "role", "domain", "remaining"])
def test_position_role_domain_and_the_endings_distance_each_reach_the_prediction(outputs, name):
    changed = outputs([(0, 20)], **{name: lambda values: values + 1})
    assert np.abs(changed.predictions - outputs([(0, 20)]).predictions).max() > 1e-3


def test_every_concept_reaches_top_k_experts_and_padding_none(outputs):
    usage = outputs([(0, 20)]).routing.usage[0]
    np.testing.assert_array_equal(usage.sum(-1), [[2, 2]] * 20 + [[0, 0]] * 20)
    assert usage.max() == 1


def test_more_experts_add_total_parameters_but_only_routers_to_the_active_ones():
    few, many = (network_def(small_config(f"model.experts={experts}")) for experts in (8, 16))
    routers, experts = 2 * 16 * 8, 2 * 8 * 3 * 16 * 32
    assert many.active_parameters() - few.active_parameters() == routers
    assert many.parameters() - few.parameters() == routers + experts


def test_cluster_dropout_takes_the_same_share_of_every_cluster_and_routes_around_it():
    config, rows = small_config("model.layers=1", "train.expert_dropout=0.75"), batch([[(0, 200)]], length=200).inputs
    usage = jax.jit(lambda seed: busy_network(config, prng.key(seed))(rows)[0].routing.usage.sum((0, 1, 2)))
    loads = np.array([usage(seed) for seed in range(30)])
    np.testing.assert_array_equal(np.sort(loads.reshape(-1, 4)), [[0, 0, 0, 200]] * 60)
    assert loads.sum(0).all()


def test_the_xmoe_router_ignores_the_length_of_its_input_and_its_temperature_moves_only_the_gates():
    router = busy_network(small_config("model.layers=1", "model.router=xmoe")).blocks[0].moe.router
    logits = router(x := np.float32(CONCEPTS[:32].reshape(1, -1, 16)))
    np.testing.assert_allclose(router(50 * x), logits, atol=1e-4)
    expected = jax.nn.softmax(logits * 0.3 / np.exp(router.log_temperature[...]))
    np.testing.assert_allclose(router.gates(logits), expected, atol=1e-5)
    assert 0.9 < np.abs(logits * 0.3).max() <= 1


def test_scanned_layers_start_apart_and_each_makes_its_own_random_draws():
    settings = "model.layers=4", "train.scan_layers=true", "train.expert_dropout=0.75", "model.rank_head=false"
    model_def, rows = network_def(small_config(*settings)), batch([[(0, 20)]], length=20).inputs
    weights = jax.jit(model_def.init)(0)
    assert len(np.unique(weights["blocks.0.mixer.qkv.kernel"][:, 0, 0])) == 4
    usage = jax.jit(lambda: model_def.merge(weights, prng.key(0))(rows)[0].routing.usage)()
    assert usage.shape == (1, 20, 4, 8) and len(np.unique(usage[0, 0], axis=0)) > 1
