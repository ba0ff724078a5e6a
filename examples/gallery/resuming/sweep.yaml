command: python train.py --out_dir={trial_dir} {args}
metric: {name: val loss, step: step}
resume: [--init_from=resume]
trials: 8
parameters:
  prior: {low: 0.1, high: 10.0, log: true}
