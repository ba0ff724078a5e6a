command: python train.py {args}
metric: {name: val_loss, step: epoch, summary: best}
trials: 8
env: {KERAS_BACKEND: torch}
parameters:
  units: [[16], [8, 8]]
  lr: {low: 0.003, high: 0.1, log: true}
