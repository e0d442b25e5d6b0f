import jax
import numpy as np
import pytest

from tests.networks import assert_trees_close
from vmmoe_jax.kernels.scan import ScanInputs, chunked_scan, stepwise_scan


@pytest.mark.parametrize(("length", "chunk"), [(1, 8), (29, 8), (32, 32)])
def test_chunks_give_the_recurrences_outputs_state_and_gradients(length, chunk):
    rng = np.random.default_rng(length)
    query, key, value, rate, state = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(3, length, 5), (3, length, 5), (3, length, 2, 4), (3, length, 2), (3, 2, 4, 5)]
    )
    resets = rng.random((3, length)) < np.array([[0], [0.1], [0.5]])

    def results(scan):
        def run(query, key, value, log_decay, state):
            return scan(ScanInputs(query, key, value, log_decay, resets), state)

        outputs, pull = jax.vjp(run, query, key, value, -0.3 * np.abs(rate), state)
        return outputs, pull(outputs)

    chunked = jax.jit(lambda: results(lambda *arguments: chunked_scan(*arguments, chunk=chunk)))()
    assert_trees_close(chunked, jax.jit(lambda: results(stepwise_scan))())
