# vmmoe demo
# About a minute on two cores, for the demo's 15,000 concepts. That is too little text to do much better than a
# moving average.
model: {width: 128, layers: 2, heads: 4, experts: 4, expert_width: 128, sample_width: 128}
loss: {negatives: 512}
train:
  steps: 120
  rows: 8
  row_length: 64
  learning_rate: 7e-4
  weight_decay: 0.7
  dropout: 0.5
  log_every: 10
  validate_every: 20
  checkpoint_every: 60
