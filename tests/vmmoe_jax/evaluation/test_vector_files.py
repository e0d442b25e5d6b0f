import numpy as np
import pytest

from data_prep.errors import UserError
from vmmoe_jax.evaluation.vector_files import require_raw
from vmmoe_jax.metrics import unit


def test_normalised_raw_means_pass_and_a_dense_layers_output_does_not():
    rng = np.random.default_rng(0)
    raw = rng.normal(size=(20, 256)) + 0.5 * rng.normal(size=256)
    centre = raw.mean(0) / np.linalg.norm(raw, axis=1).mean()
    require_raw(unit(raw), centre, ours="v.npy", theirs="data")
    with pytest.raises(UserError, match="not in the space of data"):
        require_raw(unit(raw @ rng.normal(size=(256, 256))), centre, ours="v.npy", theirs="data")
