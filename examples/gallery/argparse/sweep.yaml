command: python train.py {args}
metric: {name: val_loss, step: epoch}
trials: 12
pruner: asha
start: [{lr: 0.3, optimizer: momentum, momentum: 0.8}]
parameters:
  lr: {low: 0.05, high: 2.0, log: true}
  optimizer: [plain, momentum]
  momentum: {low: 0.5, high: 0.95, when: {optimizer: momentum}}
