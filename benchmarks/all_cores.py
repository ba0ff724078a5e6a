"""A script whose objective gives joblib all cores, with tunequeue's local pool and with plain Optuna.

Each is a new process in a new folder, and they alternate, so that a change in the machine's load meets all of them.
The search runs from `create_study` to the return of `optimize`. The whole script adds its imports and its exit.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servers import environment
from targets import Target, number, table, verdicts

SCRIPT = """
import json, sys, time
from sklearn import datasets, linear_model, model_selection
import {library} as library

def objective(trial):
    trial.set_user_attr("began", time.time())
    model = linear_model.RidgeClassifier(alpha=trial.suggest_float("alpha", 0.01, 100, log=True))
    return model_selection.cross_val_score(model, *datasets.load_wine(return_X_y=True), n_jobs=-1).mean()

began = time.time()
study = library.create_study(direction="maximize")
study.optimize(objective, n_trials={trials}, **{options})
print(json.dumps([began, min(trial.user_attrs["began"] for trial in study.trials), time.time()]))
"""
WAYS = {
    "plain Optuna": ("optuna", {}),
    "tunequeue": ("tunequeue", {}),
    "tunequeue, n_jobs=1, reuse_process": ("tunequeue", {"n_jobs": 1, "reuse_process": True}),
}
ONE_AT_A_TIME = {"tunequeue, n_jobs=1": ("tunequeue", {"n_jobs": 1})}  # each trial starts joblib's processes anew


def run(library, options, trials):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tune.py").write_text(SCRIPT.format(library=library, options=options, trials=trials))
        started = time.time()
        done = subprocess.run([sys.executable, "tune.py"], cwd=folder, env=environment(), capture_output=True)
        exited = time.time()
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    began, first, ended = json.loads(done.stdout.splitlines()[-1])
    return ended - began, first - began, exited - ended, exited - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--fresh-pools", action="store_true", help="also n_jobs=1 alone, which takes a minute a time")
    options = parser.parse_args()
    ways = WAYS | (ONE_AT_A_TIME if options.fresh_pools else {})
    run("tunequeue", {}, 1)  # so that no import is compiled in what is measured
    rounds = [{name: run(*way, options.trials) for name, way in ways.items()} for _ in range(options.repeats)]
    medians = {name: list(map(statistics.median, zip(*(one[name] for one in rounds), strict=True))) for name in ways}
    header = ["Median seconds", "The search", "Of that, to the first trial", "The exit", "The whole script"]
    print(table(header, [[name, *map(number, seconds)] for name, seconds in medians.items()]))
    targets = []
    for what, column in (("The search", 0), ("The whole script", 3)):
        ratio = statistics.median(one["tunequeue"][column] / one["plain Optuna"][column] for one in rounds)
        targets.append(Target(f"{what}, over plain Optuna's", ratio, "at most", 1.25))
    print(verdicts(targets))


if __name__ == "__main__":
    main()
