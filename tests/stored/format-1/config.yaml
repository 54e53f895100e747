seed: 0
epochs: null
steps: 12
time_limit: null
time_budget: null
batch_size: 5
micro_batch_size: null
lr: 0.05
weight_decay: 0.0
max_grad_norm: 1.0
schedule: linear
warmup: 0.0
ema_decay: 0.5
log_every: 1
eval_every: 2
save_every: 10m
keep_checkpoints: 2
best_metric: min:eval/loss
patience: null
precision: null
loader_workers: 0
log_with: null
hang_timeout: 10m
hogwild:
  workers: 0
  lock: false
recipe:
  class: tests.test_release:Stored
