program: train.py
method: random
metric: {name: val/error, goal: minimize}
run_cap: 8
parameters:
  lr: {min: 0.01, max: 0.1}
  code: {min: 2, max: 5}
