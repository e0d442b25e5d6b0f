import jax
import numpy as np
from flax import nnx

from vmmoe_jax import prng


def test_draws_are_uniform_and_unrelated_across_seeds_steps_calls_splits_and_neighbours():
    stream = nnx.Rngs(prng.key(0, 0))
    draws = [stream.uniform((50_000,)), stream.uniform((50_000,))]
    keys = [*(prng.key(*seeds) for seeds in [(0, 1), (1, 0), (1, 1)]), *jax.random.split(prng.key(0, 1))]
    draws += [jax.random.uniform(key, (50_000,)) for key in keys]
    draws = np.array([*draws, np.roll(draws[0], 1), np.roll(draws[1], 1)])
    assert draws.min() >= 0 and draws.max() < 1
    np.testing.assert_allclose(np.quantile(draws, [0.1, 0.5, 0.9], axis=1).T, [[0.1, 0.5, 0.9]] * 9, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(9), atol=0.02)
