"""Small networks and hand-packed batches."""

import jax
import numpy as np
from jax.sharding import Mesh

from data_prep.document import Role
from vmmoe_jax import prng
from vmmoe_jax.config import load_config
from vmmoe_jax.metrics import computed
from vmmoe_jax.model.definition import NetworkDef
from vmmoe_jax.model.inputs import Batch, Window, labelled, pack
from vmmoe_jax.training.autotune import preferred_placement
from vmmoe_jax.training.sharding import AUTO, AXES
from vmmoe_jax.training.step import NextConceptTask

WIDTH = 12
LEAN = "model.reranker=false", "model.sample_head=false"  # compiles sooner, for tests that are about something else
CONCEPTS = np.random.default_rng(0).normal(size=(400, WIDTH)).astype(np.float16)


def small_config(*overrides):
    return load_config("tiny", ["model.layers=2", "model.experts=8", "model.width=16", *overrides])


def mesh(shape=(1, 1, 1)):
    return Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), AXES, AUTO)


def network_def(config):
    return NetworkDef(config, vector_width=WIDTH, domains=2)


def task_on(config, shape=(1, 1, 1), *, vector_width=WIDTH, domains=2):
    placement = preferred_placement(config, mesh(shape), "cpu")
    return NextConceptTask(config, mesh(shape), placement, vector_width=vector_width, domains=domains)


def busy_weights(shapes):
    """Random everywhere. A new network has many zeros, behind which a leak could hide."""
    rng = np.random.default_rng(1)
    return {
        name: jax.device_put(np.float32(rng.normal(size=like.shape) * 0.3 + (like.ndim < 2)), like.sharding)
        for name, like in sorted(shapes.items())
    }


def busy_network(config, key=None):
    model_def = network_def(config)
    return model_def.merge(busy_weights(model_def.shapes), key)


def gradients_and_metrics(task):
    """A function of weights and a batch."""
    gradients = jax.jit(lambda weights, batch: task.gradients(weights, batch, prng.key(0)))
    shardings = jax.tree.map(lambda like: like.sharding, task.batch_shapes)

    def run(weights, batch):
        result, metrics, _ = gradients(weights, jax.device_put(batch, shardings))
        return result, computed(jax.device_get(metrics))

    return run


def batch(layout, *, length, concepts=CONCEPTS):
    """`layout` lists each row's windows as (start, length) in `concepts`, and then True for one with an ending."""
    windows = [[Window(start, size, start % 3 - 1, *ending) for start, size, *ending in row] for row in layout]
    ids = np.arange(len(concepts), dtype=np.uint32)
    roles = np.array([Role.CONTEXT, Role.PROMPT, Role.RESPONSE])[ids % 3]
    labels = labelled(*pack(windows, concepts, roles, length=length), concepts, ids, ids % 7 == 0)
    return Batch(*labels, np.zeros(len(layout), np.int32), concepts[None, -64:], ids[None, -64:])


def assert_trees_close(actual, expected, *, tolerance=2e-4):
    """Leaf by leaf, against each leaf's own size."""

    def check(path, ours, theirs):
        scale = max(np.abs(theirs).max(), 1e-3)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * scale, equal_nan=False, err_msg=str(path))

    jax.tree.map_with_path(check, *jax.device_get((actual, expected)))
