program: train.py
method: random
metric: {name: accuracy, goal: maximize}
run_cap: 12
early_terminate: {type: hyperband, min_iter: 2}
parameters:
  batch_size: {values: [10, 20, 40]}
  margin: {min: 0.1, max: 2.0}
