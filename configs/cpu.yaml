# vmmoe train cpu --data DATA --out RUN
# A few minutes on two cores, for some hundreds of thousands of concepts. Its scores: docs/results.md.
model: {width: 256, layers: 2, heads: 4, experts: 8, expert_width: 128}
loss: {negatives: 512, pool_offset: 3.5, rerank_stride: 4}
train:
  steps: 800
  rows: 8
  row_length: 128
  learning_rate: 3.5e-3
  beta1: 0.8
  weight_decay: 1
  dropout: 0.15
  domain_balance: 0.6
  log_every: 50
  validate_every: 100
  checkpoint_every: 200
