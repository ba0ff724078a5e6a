"""How long `tunequeue report` takes on a large study, whose trials are made up."""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
import redis
import servers
from targets import Target, verdicts

import tunequeue
from tunequeue.optuna_ext import entries

SPACE = {f"x{index}": optuna.distributions.FloatDistribution(-1, 1) for index in range(8)}


def fill(url, trials, reports):
    """Each report is an entry of its own in the journal, as a running trial writes it."""
    study, chance = tunequeue.create_study(storage=url, study_name="large"), random.Random(0)
    client = redis.Redis.from_url(url)
    for number in range(trials):
        params = {name: chance.uniform(-1, 1) for name in SPACE}
        value = sum(x**2 for x in params.values())
        study.add_trial(optuna.create_trial(value=value, params=params, distributions=SPACE))
        for_steps = [
            entries.encode(entries.Op.REPORT, trial_id=number, step=step, intermediate_value=value + 1 / (step + 1))
            for step in range(reports)
        ]
        client.rpush(f"tunequeue:study:{study._id}:journal", *for_steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--reports", type=int, default=30, help="of each trial")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with servers.private_redis() as url, tempfile.TemporaryDirectory() as folder:
        fill(url, options.trials, options.reports)
        output, began = Path(folder, "report.html"), time.perf_counter()
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-m", "tunequeue", "report", "large", "--url", url, "--output", output]
        subprocess.run(command, env=servers.environment(), check=True, stdout=subprocess.DEVNULL)
        seconds, cpu = time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"The file has {output.stat().st_size / 1e6:.1f} MB.\n")
    print(verdicts([Target("Seconds", seconds, "under", 10), Target("Seconds of CPU time", cpu, "under", 10)]))


if __name__ == "__main__":
    main()
