command: python -m annealing temperature={temperature} seed={seed}
metric: {name: state.height, step: step}
trials: 10
parameters:
  temperature: {low: 1.0, high: 100.0, log: true}
