program: run.py
method: bayes
metric: {name: eval/loss, goal: minimize}
run_cap: 8
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --output_dir=out
  - --report_to=wandb
  - --num_train_epochs=3
  - --eval_strategy=epoch
  - --save_strategy=no
  - ${args}
parameters:
  learning_rate: {distribution: log_uniform_values, min: 1e-3, max: 1e-1}
  weight_decay: {values: [0.0, 0.1]}
