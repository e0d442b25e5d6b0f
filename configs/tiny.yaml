# vmmoe train tiny --data DATA --out RUN
# Seconds on one core. For tests and for trying a command, not for results.
model: {width: 32, layers: 1, heads: 2, experts: 4, expert_width: 32, sample_width: 32}
loss: {negatives: 64}
train:
  steps: 40
  rows: 8
  row_length: 32
  learning_rate: 3e-3
  log_every: 10
  validate_every: 20
  validation_batches: 2
  checkpoint_every: 20
