"""XLA's GPU compiler, which runs with no GPU."""

import pytest

from vmmoe_jax.training.hlo import work

TILED = "model.width=128", "model.expert_width=128", "train.row_length=128", "loss.negatives=128"
SMALL = ["tiny", "--width", 128, "train.precision=bfloat16", *TILED]


@pytest.mark.gpu_compiler
def test_every_head_mixer_and_kernel_compiles_for_one_h100(vmmoe, tmp_path):
    parts = "model.layers=2", "model.mixers=[attention,mamba]", "loss.rerank_stride=2", "loss.sample_stride=2"
    result = vmmoe("plan", *SMALL, *parts, "--domains", 2, "--target", "h100-1", "--compile", "--hlo", tmp_path / "hlo")
    hlo, compiled = (tmp_path / "hlo").read_text(), result["compiled"]
    # Six in each layer's experts, and five for the negatives.
    assert hlo.count('custom_call_target="mosaic_gpu_v2"') == 2 * 6 + 5
    assert compiled["traffic_bytes"] > compiled["memory_bytes"] > result["checkpoint_bytes"]
    assert compiled["kernels"] > 100 and not compiled["sent_bytes"]
    assert result["limited_by"] == "memory" and result["fits"]


@pytest.mark.gpu_compiler
def test_sharded_experts_compile_for_eight_and_send_about_what_was_estimated(vmmoe, tmp_path):
    lean = "model.rank_head=false", "model.sample_head=false", "model.copy_path=false", "train.rows=64"
    mesh = "mesh.expert=4", "mesh.fsdp=2", "--target", "h100-8"
    result = vmmoe("plan", *SMALL, *lean, *mesh, "--compile", "--hlo", tmp_path / "hlo")
    assert "ragged-all-to-all" in (tmp_path / "hlo").read_text()
    assert 0.9 < result["compiled"]["sent_bytes"] / sum(result["collective_bytes_per_device"].values()) < 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--target v6e-4 --compile", "h100"),
        ("--target h100-1 --hlo x", "--compile"),
        ("--target h100-1 --compile --hlo no/x", "a folder that exists"),
    ],
)
def test_what_cannot_be_compiled_or_saved_is_refused_at_once(vmmoe, words, cause):
    assert cause in vmmoe("plan", "tiny", *words.split(), fails=True)


def test_work_is_counted_through_loops_slices_branches_and_collectives():
    hlo = """
%layer (stack: f32[3,100], i: s32[]) -> f32[1,100] {
  %stack = f32[3,100]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %one = f32[1,100]{1,0} dynamic-slice(%stack, %i, %i), dynamic_slice_sizes={1,100}
}
%turn (state: (s32[], f32[3,100])) -> (s32[], f32[3,100]) {
  %state = (s32[], f32[3,100]{1,0}) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  %stack = f32[3,100]{1,0} get-tuple-element(%state), index=1
  ROOT %kernel = f32[1,100]{1,0} fusion(%stack, %i), kind=kLoop, calls=%layer
}
%light (x: bf16[10]) -> pred[10] {
  %x = bf16[10]{0} parameter(0)
  ROOT %y = pred[10]{0} custom-call(%x)
}
ENTRY %main (state: (s32[], f32[3,100]), x: bf16[10]) -> bf16[40] {
  %state = (s32[], f32[3,100]{1,0}) parameter(0)
  %x = bf16[10]{0} parameter(1)
  %loop = (s32[], f32[3,100]{1,0}) while(%state), body=%turn, backend_config={"known_trip_count":{"n":"3"}}
  %either = pred[10]{0} conditional(%x, %x, %x), branch_computations={%turn, %light}
  %start = (bf16[10]{0}, bf16[40]{0}) all-gather-start(%x), replica_groups={{0,1,2,3},{4,5,6,7}}
  ROOT %done = bf16[40]{0} all-gather-done(%start)
}
"""
    assert work(hlo) == {"kernels": 3 + 1 + 1, "traffic_bytes": 3 * (400 + 4 + 400) + 30 + 100, "sent_bytes": 60}
