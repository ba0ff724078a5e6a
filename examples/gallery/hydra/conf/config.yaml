defaults:
  - _self_
  - optimizer: plain

seed: 0
lr: 0.001
epochs: 4
steps_per_epoch: 5
steps: ${times:${epochs},${steps_per_epoch}}
