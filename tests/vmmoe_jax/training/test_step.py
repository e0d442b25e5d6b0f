import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import vmmoe_jax
from tests.networks import LEAN, batch, busy_network, busy_weights, network_def, small_config, task_on
from vmmoe_jax import prng
from vmmoe_jax.kernels import cpu_matmul
from vmmoe_jax.training.optimizers import Schedule, optimizer_for
from vmmoe_jax.training.step import next_concept_loss


def test_a_batch_crosses_at_most_ten_files_on_its_way_to_the_loss():
    config, rows, files = small_config(), batch([[(0, 9)]], length=12), set()

    def loss():
        network, rngs = busy_network(config, prng.key(0)), nnx.Rngs(prng.key(1))
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            return next_concept_loss(network, rows, rngs)
        finally:
            sys.setprofile(None)

    jax.eval_shape(loss)
    ours = {file for file in files if Path(file).is_relative_to(Path(vmmoe_jax.__file__).parent)}
    ours -= {vmmoe_jax.config.__file__}  # it gives settings, and sees no array
    assert 5 < len(ours) <= 10, ours


def first_update(*settings, scale=1.0):
    config = small_config(*LEAN, "model.rank_head=false", "train.warmup=0", "train.learning_rate=0.1", *settings)
    model_def = network_def(config)
    weights = busy_weights({name: model_def.shapes[name] for name in model_def.trainable})
    optimizer = optimizer_for(config, model_def, Schedule.of(config.train))
    gradients = jax.tree.map(lambda w: scale * np.sin(9 * w), weights)
    return weights, jax.jit(lambda: optimizer.update(gradients, optimizer.init(weights), weights)[0])()


def test_muon_orthogonalises_each_expert_of_each_layer_at_adamws_size():
    _, updates = first_update("train.optimizer=muon", "train.scan_layers=true", "train.weight_decay=0")
    experts = updates["blocks.0.moe.experts.down"]
    singular = np.linalg.svd(experts, compute_uv=False)
    assert singular.shape == (2, 8, 16) and singular.max() < 2 * singular.min()
    assert experts.std() == pytest.approx(0.2 * 0.1, rel=0.2)
    assert np.ptp(np.abs(updates["final_norm.scale"])) < 1e-3  # Adam's first step is a sign


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_weight_decay_takes_matrices_and_spares_stacked_norms(optimizer):
    weights, updates = first_update(f"train.optimizer={optimizer}", "train.scan_layers=true", scale=0)
    for name in ("concept.kernel", "blocks.0.mixer.qkv.kernel", "blocks.0.moe.experts.up"):
        np.testing.assert_allclose(updates[name], -0.1 * 0.1 * weights[name], atol=1e-7)
    assert not np.any(updates["blocks.0.moe_norm.scale"]) and not np.any(updates["final_norm.scale"])


@pytest.mark.slow
def test_a_step_with_bf16_products_has_nearly_the_float32_gradients_on_two_devices(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_SMALLEST", 0)
    monkeypatch.setattr(cpu_matmul, "_NARROWEST", 12)
    rows = batch([[(20 * row, 7), (200 + 9 * row, 9)] for row in range(8)], length=16)

    def first_moments(precision, shape):
        task = task_on(small_config("model.layers=1", *LEAN, f"train.precision={precision}"), shape)
        state = task.init(busy_weights(task.state_shapes.weights), 0, 0)
        placed = jax.device_put(rows, jax.tree.map(lambda like: like.sharding, task.batch_shapes))
        moments = optax.tree.get(task.train_step(state, placed, 0, task.schedule)[0].optimizer, "mu")
        return np.concatenate([np.ravel(moment) for moment in moments.values()])

    exact, rounded = first_moments("float32", (1, 1, 1)), first_moments("bfloat16", (1, 1, 2))
    assert np.linalg.norm(exact) == pytest.approx(0.1, rel=1e-3)  # clipped to one, times 1 - beta1
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05


def test_another_learning_rate_or_length_compiles_nothing_new():
    def program(*settings):
        task = task_on(small_config("model.layers=0", "model.rank_head=false", *LEAN, *settings))
        return task.train_step.lower(task.state_shapes, task.batch_shapes, 0, task.schedule).as_text()

    assert program() == program("train.steps=77", "train.learning_rate=0.5", "train.warmup=0.3")
