name: chaos
command: python train.py {trial} {attempt} {trial_dir} {x}
metric: {name: loss, step: step}
resume: []
sampler: {name: random, seed: 0}
pruner: {name: threshold, lower: 0}
gpus: 0
parameters:
  x: {low: 0.0, high: 1.0}
