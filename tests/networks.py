"""Small networks and hand-packed batches."""

import jax
import numpy as np
from jax.sharding import Mesh

from data_prep.document import Role
from vmmoe_jax.config import load_config
from vmmoe_jax.kernels.placement import AUTO, AXES, Placement
from vmmoe_jax.model.blueprint import Blueprint
from vmmoe_jax.model.rows import Window, pack
from vmmoe_jax.train.batches import Batch, Concepts, Targets

WIDTH = 12
LEAN = "model.reranker=false", "model.sample_head=false"  # compiles sooner, for tests that are about something else
CONCEPTS = np.random.default_rng(0).normal(size=(400, WIDTH)).astype(np.float16)


def small_config(*overrides):
    return load_config("tiny", ["model.layers=2", "model.experts=8", "model.width=16", *overrides])


def placement(shape=(1, 1, 1), **options):
    mesh = Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), AXES, AUTO)
    return Placement(mesh, **({"platform": "cpu", "kernel": "looped"} | options))


def blueprint(config, shape=(1, 1, 1), **options):
    return Blueprint(config.model, vector_width=WIDTH, domains=2, placement=placement(shape, **options))


def busy_weights(blueprint):
    """Random everywhere. A new network has many zeros, behind which a leak could hide."""
    rng = np.random.default_rng(1)
    return {
        name: jax.device_put(np.float32(rng.normal(size=like.shape) * 0.3 + (like.ndim < 2)), like.sharding)
        for name, like in blueprint.shapes.items()
    }


def batch(layout, *, length, concepts=CONCEPTS):
    """`layout` lists each row's windows as (start, length) in `concepts`, and then True for one with an ending."""
    windows = [[Window(start, size, start % 3 - 1, *ending) for start, size, *ending in row] for row in layout]
    ids = np.arange(len(concepts), dtype=np.uint32)
    rows, cells = pack(windows, concepts, np.array([Role.CONTEXT, Role.PROMPT, Role.RESPONSE])[ids % 3], length=length)
    after = cells + rows.predicting
    targets = Targets(concepts[after], ids[after], after % 7 == 0, np.zeros(len(layout), np.int32))
    return Batch(rows, targets, Concepts(concepts[None, -64:], ids[None, -64:]), np.uint32(0))


def assert_trees_close(actual, expected, *, tolerance=2e-4):
    """Leaf by leaf, against each leaf's own size."""

    def check(path, ours, theirs):
        scale = max(np.abs(theirs).max(), 1e-3)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * scale, equal_nan=False, err_msg=str(path))

    jax.tree.map_with_path(check, *jax.device_get((actual, expected)))
