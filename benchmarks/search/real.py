"""Whether the simulation tells the truth: the same real training under Auto, on a real pool and in simulated time."""

import argparse
import math
import os
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["OMP_NUM_THREADS"] = "1"

import optuna
import servers
from optuna.distributions import FloatDistribution
from population.model import Network, Schedule
from targets import table

import tunequeue
from search.pool import Pool
from search.tasks import Scale, Task
from search.training import Training

SCHEDULE = Schedule(steps=27, batches=5, batch_size=64)
SPACE = {
    "lr": FloatDistribution(1e-4, 1, log=True),
    "friction": FloatDistribution(0.01, 1, log=True),
    "weight_decay": FloatDistribution(1e-6, 0.1, log=True),
    "dropout": FloatDistribution(0, 0.7),
    "noise": FloatDistribution(0, 1),
}


def curve(params):
    network = Network(SCHEDULE, 0)
    return [network.step(**params) for _ in range(SCHEDULE.steps)]


TASK = Task("", "digits", SPACE, curve, SCHEDULE.steps, SCHEDULE.steps, Scale(0, 1))  # so regret is the loss itself


def objective(trial):
    params = {name: trial.suggest_float(name, span.low, span.high, log=span.log) for name, span in SPACE.items()}
    network, done, loss = tunequeue.load_checkpoint() or (Network(SCHEDULE, 0), 0, math.nan)
    for step in range(done, SCHEDULE.steps):
        trial.report(loss := network.step(**params), step)
        tunequeue.save_checkpoint((network, step + 1, loss))
    return loss


def figures(study):
    trials = study.trials
    completed = sum(trial.state.name == "COMPLETE" for trial in trials)
    return study.best_value, len(trials), completed, sum(len(trial.intermediate_values) for trial in trials)


def main():
    from search.baselines import BASELINES  # here, or the worker would import the libraries that it names

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--budget", type=int, default=10, help="in full trials")
    parser.add_argument("--slots", type=int, default=4)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    auto = tunequeue.Auto(SCHEDULE.steps, options.budget * SCHEDULE.steps)

    real, simulated, asha = [], [], []
    with servers.pool(options.slots) as url:
        for seed in range(options.seeds):
            study = tunequeue.create_study(storage=url)
            study.optimize(objective, scheduler=auto, seed=seed, setup=lambda: curve(dict.fromkeys(SPACE, 0.1)))
            # Pausing must not have changed what the winner computes.
            assert math.isclose(study.best_value, curve(study.best_params)[-1], rel_tol=1e-3)
            real.append(figures(study))
    for seed in range(options.seeds):
        pool = Pool(Training(TASK, [2 * options.budget]), options.slots, auto, tunequeue.CurveSampler(seed))
        pool.search()
        simulated.append(figures(pool.study))
        BASELINES["ASHA from step 1"](training := Training(TASK, [options.budget]), options.slots, seed)
        asha.append(training.regret[options.budget])

    def cell(values):
        return f"{statistics.fmean(values):.3g} ± {statistics.stdev(values) / math.sqrt(len(values)):.2g}"

    sides = {"Auto, on a real pool": real, "Auto, simulated": simulated}
    rows = [[name, *map(cell, zip(*runs, strict=True))] for name, runs in sides.items()]
    print(table(["Mean and standard error", "Best validation loss", "Trials", "Completed", "Steps"], rows))
    print(f"Random search with ASHA from step 1, simulated, reaches {cell(asha)}.")


if __name__ == "__main__":
    main()
