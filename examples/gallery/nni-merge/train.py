"""NNI's usual shape: flags give the defaults, and the tuner's values are merged in. Exponential smoothing."""

import argparse
import random

import nni
from nni.utils import merge_parameter

parser = argparse.ArgumentParser()
parser.add_argument("--alpha", type=float, default=0.99)
parser.add_argument("--trend", type=float, default=0.0)
args = merge_parameter(parser.parse_args(), nni.get_next_parameter())

rng, level, slope, curve = random.Random(0), 0.0, 0.0, []
for year in range(5):
    total = 0.0
    for month in range(12):
        error = 0.5 * (12 * year + month) + rng.gauss(0, 2) - level - slope
        level, slope = level + slope + args.alpha * error, slope + args.trend * args.alpha * error
        total += abs(error)
    curve.append(total / 12)
    nni.report_intermediate_result(curve[-1])
nni.report_final_result(curve[-1])
print("curve", curve)
