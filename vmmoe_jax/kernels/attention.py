"""Attention through cuDNN, which keeps its logits out of a GPU's memory. `model/layers.py` has the plain one."""

import jax
from jaxtyping import Array, Bool, Float, Int

from vmmoe_jax.kernels import Placement

ByPosition = Float[Array, "rows length heads head_width"]
Windows = Int[Array, "rows length"]


def fused_attention(
    query: ByPosition, key: ByPosition, value: ByPosition, sequence_id: Windows, placement: Placement
) -> ByPosition:
    """Causal, and inside each window."""
    return placement.by_rows(_cudnn, query, key, value, sequence_id)


def same_window(sequence_id: Windows) -> Bool[Array, "rows 1 length length"]:
    return sequence_id[:, None, :, None] == sequence_id[:, None, None]


def _cudnn(query: ByPosition, key: ByPosition, value: ByPosition, sequence_id: Windows) -> ByPosition:
    mask = same_window(sequence_id)
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, implementation="cudnn")
