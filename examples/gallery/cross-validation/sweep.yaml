command: python score.py {args}
metric: rmse
repeat: {fold: [0, 1, 2]}
trials: 10
parameters:
  bandwidth: {low: 0.1, high: 2.0, log: true}
