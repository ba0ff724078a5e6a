"""Takes flags, and logs to W&B at its own steps: a perceptron on mini-batches."""

import argparse

import numpy as np
import wandb

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=100)
parser.add_argument("--margin", type=float, default=0.0)
args = parser.parse_args()

rng = np.random.default_rng(1)
points = rng.normal(size=(600, 20))
labels = np.sign(points.sum(axis=1) + rng.normal(size=600))
normal, step, curve = np.zeros(20), 0, []
wandb.login()
with wandb.init(config=args) as run:
    for _ in range(4):
        for batch in np.arange(400).reshape(-1, args.batch_size):
            wrong = batch[labels[batch] * (points[batch] @ normal) <= args.margin]
            normal += labels[wrong] @ points[wrong] / args.batch_size
            step += 1
            run.log({"mistakes": len(wrong)}, step=step)
        curve.append(float(np.mean(np.sign(points[400:] @ normal) == labels[400:])))
        run.log({"accuracy": curve[-1]}, step=step)
print("curve", curve)
