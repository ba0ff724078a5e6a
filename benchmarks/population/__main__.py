"""Whether population-based training beats the best fixed learning rate, where the best rate changes.

The training is real, and so are PBT's choices and mutations. Only time is simulated.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a folder, this is not yet a package
os.environ["OMP_NUM_THREADS"] = "1"

import numpy
import optuna
from targets import Target, table, verdicts

from population import changing


def _spread(values):
    low, median, high = numpy.percentile(values, [25, 50, 75])
    return f"{median:.3f} ({low:.3f} to {high:.3f})"


def main():
    parser = argparse.ArgumentParser(prog="python benchmarks/population", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--population", type=int, default=16)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    duels = [changing.duel(seed, options.population) for seed in range(options.seeds)]
    sides = {"PBT": [duel.pbt for duel in duels], "Best fixed rate": [duel.fixed for duel in duels]}
    rows = [[name, *map(_spread, zip(*side, strict=True))] for name, side in sides.items()]
    pbt, fixed = (numpy.median([outcome.validation for outcome in side]) for side in sides.values())
    wins = sum(duel.pbt.validation < duel.fixed.validation for duel in duels)
    early = numpy.median([duel.best_early_rate for duel in duels])
    print(table(["Median and quartiles", "Validation loss", "Test loss", "Last rate"], rows))
    print(f"At step {changing.EARLY_STEP} the best fixed rate was {early:.3f}. PBT won with {wins} of {len(duels)}.\n")
    print(verdicts([Target("PBT's validation loss over the best fixed rate's", pbt / fixed, "under", 1)]))


main()
