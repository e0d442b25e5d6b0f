"""Uniform noise from an integer hash of (seed, index), the same on any mesh.

It stands in for `jax.random`, whose generator takes seconds to compile and costs a CPU more than the layer it drops
out of. Initial weights, dropout masks and the sample head need no more than this.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, UInt32


def _scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class Noise:
    """A stream of independent draws, decided by the numbers that it is made from."""

    def __init__(self, *seeds: Array | int) -> None:
        self._seed, self._draws = jnp.uint32(0), 0
        for seed in seeds:
            self._seed = _scramble(self._seed + jnp.uint32(0x9E3779B9)) ^ jnp.asarray(seed).astype(jnp.uint32)

    def uniform(self, shape: tuple[int, ...]) -> Float32[Array, "..."]:
        """From 0 to below 1."""
        self._draws += 1
        key = _scramble(_scramble(self._seed) + self._draws)
        key = key.reshape(key.shape + (1,) * len(shape))
        index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return (_scramble(_scramble(index + key) ^ key) >> 8).astype(jnp.float32) * 2.0**-24

    def normal(self, shape: tuple[int, ...]) -> Float32[Array, "..."]:
        return 2**0.5 * jax.lax.erf_inv(2 * self.uniform(shape) - (1 - 2.0**-24))

    def each(self, ids: Array) -> "Noise":
        """A stream for each id, whatever its place among them. A draw has the shape of `ids`, then its own."""
        self._draws += 1
        return Noise(self._seed, self._draws, ids)
