import threading

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForTextEncoding

from data_prep import cpu
from data_prep.mapped import MappedFiles

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
FEED_FORWARD = {"intermediate_size": 8, "hidden_dim": 8, "d_ff": 8}
TOKENS = torch.tensor([[2, 3, 4, 5, 6], [7, 8, 9, 1, 1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [*sorted(cpu.PLAIN_ATTENTION), "causal bert"])
@torch.no_grad()
def test_a_quick_network_gives_the_librarys_states(kind, dtype):
    if not cpu.has_onednn(dtype):
        pytest.skip(f"oneDNN has no {dtype} on this processor")
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind.split()[-1], **SIZES, **FEED_FORWARD, is_decoder="causal" in kind)
    network, real = AutoModelForTextEncoding.from_config(config).eval(), TOKENS != 1
    for weight in network.parameters():  # as made, the biases are zero and attention is even
        weight.normal_(std=0.3)
    expected = network(TOKENS, real)[0]
    cpu.speed_up(network, dtype)
    for weight in network.parameters():
        weight.data = weight.data.to(dtype)
    assert torch.nn.Linear not in map(type, network.modules())
    assert (network.config._attn_implementation == cpu.ATTENTION) == ("causal" not in kind)
    close = {"atol": 1e-5 if dtype == torch.float32 else 0.04, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(network(TOKENS, real)[0][real], expected[real], **close)
    torch.testing.assert_close(network(TOKENS[:1])[0], expected[:1], **close)


def test_attention_in_bfloat16_keeps_the_differences_between_large_scores():
    query, key, value = torch.randn(3, 1, 2, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    key += 30
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=0.5)
    found, _ = cpu._attention(None, query, key, value, None, scaling=0.5)
    torch.testing.assert_close(found.float(), expected.transpose(1, 2), atol=0.02, rtol=0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_each_core_takes_whole_items_and_the_callers_threads_are_kept(two_threads):
    both = threading.Barrier(2, timeout=60)

    def work(item):
        both.wait()
        return item, torch.get_num_threads()

    assert cpu.map_over_cores(work, range(4)) == [(item, 1) for item in range(4)]
    with pytest.raises(ZeroDivisionError):
        cpu.map_over_cores(lambda item: 1 / item, range(4))
    assert cpu.map_over_cores(lambda _: torch.get_num_threads(), [0]) == [2]


def test_only_a_mapped_files_whole_pages_are_released(tmp_path):
    np.ones(1 << 18, np.uint8).tofile(tmp_path / "ones")
    mapped, own = np.memmap(tmp_path / "ones", np.uint8, "c"), np.empty(1 << 18, np.uint8)
    mapped[:] = own[:] = 7  # a released page shows the file again
    files = MappedFiles()
    for array in (mapped, own):
        files.release(array.ctypes.data + 1, array.nbytes - 2)
    assert mapped[[0, 1, 1 << 17, -2, -1]].tolist() == [7, 7, 1, 7, 7]
    assert (own == 7).all()
