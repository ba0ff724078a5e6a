command: sh run.sh {trial_dir} {args}
metric: misses
trials: 6
parameters:
  rate: {low: 0.1, high: 0.4}
