"""What tunequeue spends on itself: the time to the first trial, and trials a second.

Each figure is the median over fresh scripts, each in a new folder with its own local pool.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import json, sys, time
import optuna, tunequeue
{imports}

def objective(trial):
    trial.set_user_attr("began", time.time())
    {work}
    return trial.suggest_float("x", 0, 1)

optuna.logging.set_verbosity(optuna.logging.WARNING)
study = tunequeue.create_study(sampler=optuna.samplers.RandomSampler())
study.optimize(objective, n_trials={trials}, n_jobs=2, gpus=0, reuse_process={reuse})
print(json.dumps(sorted(trial.user_attrs["began"] for trial in study.trials)))
"""
TORCH = {"imports": "import torch", "work": "torch.optim.SGD([torch.zeros(1)])"}
CASES = {
    "empty trials": {"imports": "", "work": "", "reuse": False},
    "empty trials, reuse_process": {"imports": "", "work": "", "reuse": True},
    "trials that make a torch optimizer": {**TORCH, "reuse": False},
}


def measure(case, trials):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TUNEQUEUE_")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tune.py").write_text(SCRIPT.format(**case, trials=trials))
        launched = time.time()
        starts = json.loads(subprocess.check_output([sys.executable, "tune.py"], cwd=folder, env=environment))
    return starts[0] - launched, (len(starts) - 1) / (starts[-1] - starts[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{'':36}{'first trial':>12}{'trials a second':>17}")
    for name, case in CASES.items():
        firsts, rates = zip(*(measure(case, arguments.trials) for _ in range(arguments.repeats)), strict=True)
        print(f"{name:36}{statistics.median(firsts):>10.2f} s{statistics.median(rates):>17.1f}", flush=True)


if __name__ == "__main__":
    main()
