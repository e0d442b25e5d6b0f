# vmmoe plan tpu-v6e-64 --target v6e-64
# For about 5 billion concepts. It lowers for this pod and has not run on one, so its settings are untuned.
model: {width: 1536, layers: 16, heads: 12, experts: 16, expert_width: 6144, clusters: 4}
loss: {negatives: 4096, rerank_stride: 8, sample_stride: 8}
train:
  steps: 10000
  rows: 2048
  row_length: 256
  precision: bfloat16
  scan_layers: true
  remat: true
  learning_rate: 2e-4
  dropout: 0
  log_every: 50
  validate_every: 1000
  checkpoint_every: 1000
mesh: {platform: tpu, fsdp: 8, expert: 8}
