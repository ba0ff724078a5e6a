"""Scores one fold of a cross-validation: a kernel smoother."""

import argparse
import math
import random

parser = argparse.ArgumentParser()
parser.add_argument("--bandwidth", type=float, default=10.0)
parser.add_argument("--fold", type=int, required=True)
args = parser.parse_args()

noise = random.Random(4)
pairs = [(n / 10, math.cos(n / 10) + noise.gauss(0, 0.2)) for n in range(60)]
known = [pair for n, pair in enumerate(pairs) if n % 3 != args.fold]


def smoothed(at):
    weights = [math.exp(-(((x - at) / args.bandwidth) ** 2)) for x, _ in known]
    return sum(weight * y for weight, (_, y) in zip(weights, known, strict=True)) / sum(weights)


rmse = math.sqrt(sum((smoothed(x) - y) ** 2 for x, y in pairs[args.fold :: 3]) / 20)
print({"fold": args.fold, "rmse": rmse})
print("curve", [rmse])
