"""Takes flags, and prints its metric: logistic regression by gradient descent."""

import argparse
import math
import random

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--optimizer", choices=["plain", "momentum"], default="plain")
parser.add_argument("--momentum", type=float, default=0.0)
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

rng = random.Random(0)
rows = [(x, float(x + rng.gauss(0, 1) > 0)) for x in (rng.gauss(0, 2) for _ in range(200))]
train, held_out = rows[:150], rows[150:]
weight = velocity = 0.0
curve = []
for epoch in range(args.epochs):
    gradient = sum((1 / (1 + math.exp(-weight * x)) - y) * x for x, y in train) / len(train)
    velocity = args.momentum * velocity + gradient
    weight -= args.lr * velocity
    curve.append(sum(math.log1p(math.exp(weight * x * (1 - 2 * y))) for x, y in held_out) / len(held_out))
    print(f"Epoch {epoch + 1}/{args.epochs} - val_loss: {curve[-1]:.6f}")
print("curve", curve)
