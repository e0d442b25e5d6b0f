import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import vmmoe_jax
from tests.networks import LEAN, batch, busy_network, busy_weights, network_def, small_config
from vmmoe_jax import prng
from vmmoe_jax.training.optimizers import optimizer_for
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
    optimizer, gradients = optimizer_for(config, model_def), jax.tree.map(lambda w: scale * np.sin(9 * w), weights)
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
