"""Logs nothing as it goes, and puts one score in W&B's summary: nearest neighbours."""

import numpy as np
import wandb

run = wandb.init()
settings = {"k": 1, "power": 2.0}
if run.sweep_id or len(run.config.keys()):
    settings.update(run.config)

rng = np.random.default_rng(2)
known, asked = rng.uniform(-3, 3, size=(2, 100, 2))
noisy = np.sin(known).sum(axis=1) + rng.normal(0, 0.3, size=100)
distances = (np.abs(asked[:, None] - known) ** settings["power"]).sum(axis=2)
guesses = noisy[distances.argsort(axis=1)[:, : settings["k"]]].mean(axis=1)
error = float(np.abs(guesses - np.sin(asked).sum(axis=1)).mean())
run.summary["test error"] = error
run.finish()
print("curve", [error])
