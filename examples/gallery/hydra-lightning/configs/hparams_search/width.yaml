# @package _global_
defaults:
  - override /hydra/sweeper: tunequeue

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    metric: val/loss
    pruner: {name: asha, min_resource: 2}
    params:
      model.optimizer.lr: tag(log, interval(1e-3, 1e-1))
      model.width: int(interval(4, 32))
