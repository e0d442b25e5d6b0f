"""The PRNG keys that seed `nnx.Rngs`: a counter-based integer hash behind JAX's own key interface.

Threefry, the default, added 5 s of compilation to the start of a small run on a CPU, and its draws took 3 to 6 times
as long. Like it, this gives the same numbers on any mesh. A stored model's seeded samples depend on these very bits.
"""

import math

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key


def key(seed: Array | int, *more: Array | int) -> Key[Array, ""]:
    """A key that all of the numbers decide."""
    made = jax.random.wrap_key_data(_seed(jnp.asarray(seed)), impl=_MURMUR)
    for number in more:
        made = jax.random.fold_in(made, number)
    return made


def _scramble(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.jit
def _fold_in(state: Array, number: Array | int) -> Array:
    return _scramble(state + np.uint32(0x9E3779B9)) ^ jnp.asarray(number).astype(jnp.uint32)


def _seed(seed: Array) -> Array:
    return _fold_in(np.zeros(1, np.uint32), seed)


def _counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _split(state: Array, shape: tuple[int, ...]) -> Array:
    return _fold_in(_scramble(state), _counters(shape)[..., None])


def _random_bits(state: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    stream = _scramble(_scramble(state[0]) + 1)
    bits = _scramble(_scramble(_counters(shape) + stream) ^ stream)
    wide = bits.astype(f"uint{bit_width}")
    return wide << 32 | _scramble(bits) if bit_width == 64 else wide


_MURMUR = jax.extend.random.define_prng_impl(
    key_shape=(1,), seed=_seed, split=_split, random_bits=_random_bits, fold_in=_fold_in, name="murmur", tag="murmur"
)
