"""Makes a transformers model quick on a CPU, for inference on short texts. The model's own code still runs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from data_prep.errors import needs_extra
from data_prep.mapped import MappedFiles

with needs_extra("prep"):
    import torch
    import transformers
    from transformers.masking_utils import eager_mask

BATCH_TOKENS = 512  # padding included. A layer's activations then stay in a core's own cache
MOST_STREAMS = 8  # they share the GIL, so further cores go to each stream's kernels

ATTENTION = "vmmoe_short_texts"
PLAIN_ATTENTION = {"bert", "distilbert", "roberta", "xlm-roberta", "t5"}  # no window, cap, sink or shared keys
MOST_POSITIONS = 514  # a model for longer texts keeps flash attention, which never holds all the scores


# oneDNN and PyTorch each keep the kernels of 1,024 shapes, at 0.6 MB each. Sorted batches need only the latest few.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
os.environ.setdefault("LRU_CACHE_CAPACITY", "8")


def has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def speed_up(network: transformers.PreTrainedModel, dtype: torch.dtype) -> None:
    """Packs the linear layers in `dtype`, in place. Afterwards they cannot be trained, moved, cast or saved."""
    if not has_onednn(dtype):
        return
    files = MappedFiles()
    for linear in network.modules():
        if type(linear) is torch.nn.Linear:
            weight = linear.weight.detach()
            del linear.weight
            linear.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), BATCH_TOKENS)
            linear.__class__ = PackedLinear
            files.release(weight.data_ptr(), weight.nbytes)
    config = network.config
    is_short = getattr(config, "max_position_embeddings", 0) <= MOST_POSITIONS
    if config.model_type in PLAIN_ATTENTION and is_short and not getattr(config, "is_decoder", False):
        network.set_attn_implementation(ATTENTION)


def unpack(network: torch.nn.Module) -> None:
    """For a model that computes with a linear layer's weight itself, which only oneDNN can read once it is packed."""
    for linear in network.modules():
        if type(linear) is PackedLinear:
            linear.weight = torch.nn.Parameter(linear.weight.to_dense())
            linear.__class__ = torch.nn.Linear


class PackedLinear(torch.nn.Linear):
    """A linear layer whose weight is put in oneDNN's blocked layout once, instead of at every call.

    In float32 it also replaces MKL, which runs at half the speed on AMD's processors.
    """

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def _attention(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scaling: float,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """PyTorch's softmax is only vectorised along long rows, so it gets the keys as its first axis."""
    query, key = query.contiguous().float(), key.contiguous().float()  # scores can be large, yet close together
    scores = (key @ query.mT).mul_(scaling)  # [batch, heads, keys, queries]
    for bias in (position_bias, mask):
        if bias is not None:
            scores += bias.mT.contiguous().float()
    weights = scores.movedim(2, 0).softmax(0).to(value.dtype).movedim(0, 3)  # [batch, heads, queries, keys]
    return (weights @ value).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(ATTENTION, _attention)
transformers.AttentionMaskInterface.register(ATTENTION, eager_mask)


def map_over_cores[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Gives each core whole items, which is quicker than dividing every small kernel among all of them."""
    threads = torch.get_num_threads()
    if (streams := min(threads, len(items), MOST_STREAMS)) < 2:
        return list(map(function, items))
    try:
        with ThreadPoolExecutor(streams, initializer=torch.set_num_threads, initargs=(threads // streams,)) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(threads)  # a thread's call also sets the number for threads that start later
