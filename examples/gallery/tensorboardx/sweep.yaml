command: python train.py {trial_dir} {clusters}
metric: val/distance
sampler: grid
parameters:
  clusters: {low: 2, high: 8}
