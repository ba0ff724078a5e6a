defaults:
  - _self_
  - model: parabola
  - hparams_search: null

seed: 0
trainer:
  _target_: lightning.Trainer
  max_epochs: 4
  default_root_dir: ${hydra:runtime.output_dir}
