# vmmoe train cpu --data DATA --out RUN
# 12 minutes of CPU time. On four domains, 1.06 to 1.15 times the best baseline's MRR: docs/results.md.
model: {width: 256, layers: 2, heads: 4, experts: 8, expert_width: 128}
loss: {rerank_stride: 4, pool_offset: 3}
train:
  steps: 600
  rows: 8
  row_length: 128
  learning_rate: 3e-3
  beta1: 0.8
  weight_decay: 1
  dropout: 0.2
  domain_balance: 0.6
  log_every: 50
  validate_every: 100
  checkpoint_every: 100
