# vmmoe train gpu --data DATA --out RUN
# For one large GPU and a million concepts or more. It has not run on a GPU, so its settings are untuned.
model: {width: 512, layers: 6, heads: 8, experts: 16, expert_width: 1024, clusters: 4}
loss: {negatives: 4096, rerank_stride: 8, sample_stride: 8}
train:
  steps: 5000
  rows: 64
  row_length: 256
  precision: bfloat16
  learning_rate: 5e-4
  log_every: 50
  validate_every: 250
  checkpoint_every: 500
mesh: {platform: gpu}
