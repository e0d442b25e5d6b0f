# vmmoe plan tpu-v5e-16 --target v5e-16
# For about 1 billion concepts. It lowers for this pod and has not run on one, so its settings are untuned.
model: {width: 1024, layers: 12, heads: 8, experts: 16, expert_width: 2048, clusters: 4}
loss: {negatives: 4096, rerank_stride: 8, sample_stride: 8}
train:
  steps: 20000
  rows: 256
  row_length: 256
  precision: bfloat16
  scan_layers: true
  remat: true
  learning_rate: 3e-4
  dropout: 0
  log_every: 50
  validate_every: 1000
  checkpoint_every: 1000
mesh: {platform: tpu, fsdp: 4, expert: 4}
