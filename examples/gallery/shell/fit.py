"""Prints through `logging`, and its metric is a whole number: how many values a running guess misses."""

import argparse
import logging
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("--rate", type=float, default=0.001)
args = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

numbers, factor, curve = [int(word) for word in args.data.read_text().split()], 0.0, []
for turn in range(5):
    factor += args.rate * (1 - factor)
    curve.append(sum(abs(factor * number - number) > 5 for number in numbers))
    logging.info("round %d, misses %d", turn, curve[-1])
print("curve", curve)
