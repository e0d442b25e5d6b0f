import jax
import numpy as np
import pytest

from tests.networks import CONCEPTS, assert_trees_close, batch, blueprint, busy_weights, small_config
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.layers import Dropout

VARIANTS = {
    "default": (),
    "hybrid": ("model.mixers=[mamba,attention]", "model.router=xmoe", "model.shared_expert=true"),
}


@pytest.fixture(scope="module", params=VARIANTS)
def outputs(request):
    """One row's outputs, for the windows in it."""
    plan = blueprint(small_config(*VARIANTS[request.param]))
    weights, forward = busy_weights(plan), jax.jit(lambda weights, rows: plan.build(weights)(rows))

    def run(windows, concepts=CONCEPTS, **changes):
        rows = batch([windows], length=40, concepts=concepts).rows
        return jax.device_get(forward(weights, rows._replace(**{k: v(getattr(rows, k)) for k, v in changes.items()})))

    return run


def cells(outputs, start, stop):
    lens = outputs.query.lens
    lens = lens._replace(mixes=lens.mixes[..., start:stop], visible=lens.visible[..., start:stop] * 1)
    return jax.tree.map(lambda array: array[0, start:stop], outputs._replace(query=outputs.query._replace(lens=lens)))


def test_a_window_reads_the_same_packed_as_alone(outputs):
    for window in ((10, 9), (10, 9, True)):
        assert_trees_close(cells(outputs([(100, 27), window, (50, 3)]), 27, 36), cells(outputs([window]), 0, 9))


def test_a_later_input_changes_no_earlier_output(outputs):
    changed = CONCEPTS.copy()
    changed[11] += 5
    before, after = outputs([(0, 20)]), outputs([(0, 20)], changed)
    assert_trees_close(cells(after, 0, 11), cells(before, 0, 11), tolerance=1e-6)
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
    few, many = (blueprint(small_config(f"model.experts={experts}")) for experts in (8, 16))
    routers, experts = 2 * 16 * 8, 2 * 8 * 3 * 16 * 32
    assert many.parameters(active=True) - few.parameters(active=True) == routers
    assert many.parameters() - few.parameters() == routers + experts


def test_cluster_dropout_takes_the_same_share_of_every_cluster_and_routes_around_it():
    plan, rows = blueprint(small_config("model.layers=1")), batch([[(0, 200)]], length=200).rows
    weights = busy_weights(plan)
    usage = jax.jit(lambda seed: plan.build(weights)(rows, Dropout(0, Noise(seed), 0.75)).routing.usage.sum((0, 1, 2)))
    loads = np.array([usage(seed) for seed in range(30)])
    np.testing.assert_array_equal(np.sort(loads.reshape(-1, 4)), [[0, 0, 0, 200]] * 60)
    assert loads.sum(0).all()


def test_the_xmoe_router_ignores_the_length_of_its_input_and_its_temperature_moves_only_the_gates():
    plan = blueprint(small_config("model.layers=1", "model.router=xmoe"))
    router, x = plan.build(busy_weights(plan)).blocks[0].moe.router, np.float32(CONCEPTS[:32].reshape(1, -1, 16))
    logits, gates = router(x, np.full(x.shape[:2], -1))
    np.testing.assert_allclose(router(50 * x, np.full(x.shape[:2], -1))[0], logits, atol=1e-4)
    np.testing.assert_allclose(gates * np.exp(router.log_temperature[...]), logits * 0.3, atol=1e-5)
    assert 0.9 < np.abs(logits * 0.3).max() <= 1
