command: python main.py fit --trainer.max_epochs=4 --trainer.default_root_dir={trial_dir} {args}
metric: val_loss
log: [train_loss]
trials: 8
pruner: asha
parameters:
  model.lr: {low: 0.01, high: 0.3, log: true}
  model.width: [8, 32]
