"""Takes all of its settings from wandb.config, some of them nested: ridge regression."""

import numpy as np
import wandb

defaults = {"epochs": 5, "optimizer": {"lr": 0.001, "decay": 0.5}, "model.l2": 0.0}
wandb.init(project="gallery", config=defaults)
config = wandb.config

rng = np.random.default_rng(0)
x = rng.normal(size=(120, 8))
y = x @ rng.normal(size=8) + rng.normal(size=120)
weights, curve = np.zeros(8), []
for epoch in range(config.epochs):
    errors = x[:80] @ weights - y[:80]
    lr = config.optimizer["lr"] / (1 + config.optimizer["decay"] * epoch)
    weights -= lr * (x[:80].T @ errors / 80 + config["model.l2"] * weights)
    curve.append(float(np.mean((x[80:] @ weights - y[80:]) ** 2)))
    wandb.log({"train": {"mse": np.mean(errors**2)}, "val": {"mse": curve[-1]}})
print("curve", curve)
