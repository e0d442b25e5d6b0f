"""Checksums of arrays, taken where the arrays are. They are the same on any mesh, and no host gathers a whole one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def checksums(tree: Any) -> dict[str, int]:
    """By each leaf's path. Every process of a job must call this together."""
    arrays = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    return {name: int(value) for name, value in _of_each(arrays, _checksum).items()}


def all_finite(tree: Any) -> bool:
    return all(_of_each(jax.tree.leaves(tree), _is_finite))


def _of_each(arrays: Any, function: Any) -> Any:
    """NumPy does it for arrays in the host's memory, which spares `load` a compilation."""
    if all(_on_host(array) for array in jax.tree.leaves(arrays)):
        return jax.tree.map(lambda array: function(np.asarray(array), np), arrays)
    return jax.device_get(_on_devices(arrays, function))


def _on_host(array: jax.Array) -> bool:
    return array.is_fully_addressable and all(device.platform == "cpu" for device in array.devices())


_on_devices = jax.jit(lambda arrays, function: jax.tree.map(lambda a: function(a, jnp), arrays), static_argnums=1)


def _is_finite(array: Any, xp: Any) -> Any:
    return xp.isfinite(array).all()


def _checksum(array: Any, xp: Any) -> Any:
    """A sum of each word's bits, mixed with its place. The mixing is one to one, so no lone change can go unseen."""
    array = xp.atleast_1d(array)
    words, stride = array.view(f"uint{8 * array.dtype.itemsize}").astype(np.uint32), 0x9E3779B1
    for places in xp.indices(array.shape, np.uint32, sparse=True):  # an axis at a time, since any may be sharded
        words, stride = words + places * np.uint32(stride), stride * 0x85EBCA6B % 2**32
    for multiplier in (0x7FEB352D, 0x846CA68B):
        words = (words ^ words >> 16) * np.uint32(multiplier)
    return (words ^ words >> 16).sum(dtype=np.uint32)
