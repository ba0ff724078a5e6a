program: train.py
method: bayes
metric: {name: val.mse, goal: minimize}
run_cap: 12
command: ["${env}", python3, "${program}"]
parameters:
  optimizer:
    parameters:
      lr: {min: 0.05, max: 0.9}
  model.l2: {distribution: log_uniform_values, min: 1e-6, max: 1e-4}
