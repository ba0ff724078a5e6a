program: train.py
method: grid
metric: {name: test error}
parameters:
  k: {values: [3, 5, 9]}
  power: {values: [1.0, 3.0]}
