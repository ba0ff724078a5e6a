command: python bandit.py --logdir={trial_dir} {args}
metric: {name: charts/episodic_return, direction: maximize, summary: {mean_of_last: 3}}
trials: 10
parameters:
  epsilon: {low: 0.01, high: 0.5, log: true}
