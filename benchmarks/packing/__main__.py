"""Trials an hour for a small network on one GPU: at gpus=1, at fixed shares, and at "auto"."""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
from typing import NamedTuple

import network
import optuna

import tunequeue

LEAST_GAIN, LEAST_OF_BEST = 3, 0.85


class Result(NamedTuple):
    per_hour: float
    lost: int
    retried: int
    hardware: set[str]


def measure(gpus: float | str, trials: int, steps: int) -> Result:
    """From the first trial's start to the last one's end, so "auto" pays for the time it takes to learn."""
    study = tunequeue.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    objective = functools.partial(network.train, steps=steps)
    study.optimize(objective, trials, gpus=gpus, max_failures=trials, seed=0, show_progress_bar=False)
    done = [trial for trial in study.trials if trial.state == optuna.trial.TrialState.COMPLETE]
    took = max(trial.datetime_complete for trial in study.trials) - min(trial.datetime_start for trial in study.trials)
    retried = sum(trial.user_attrs["tunequeue:attempts"] > 1 for trial in study.trials)
    hardware = {trial.user_attrs["hardware"] for trial in done}
    return Result(3600 * len(done) / took.total_seconds(), trials - len(done), retried, hardware)


def report(results: dict[float | str, Result]) -> bool:
    """Returns whether every trial completed."""
    auto, lost = results["auto"].per_hour, sum(result.lost for result in results.values())
    gain = auto / results[1].per_hour
    of_best = auto / max(result.per_hour for gpus, result in results.items() if gpus != "auto")
    hardware = set().union(*(result.hardware for result in results.values()))
    print(f"\nOn {', '.join(sorted(hardware))}, with {len(os.sched_getaffinity(0))} cores:")
    print(f'"auto" gives {gain:.2f} times gpus=1 and {of_best:.0%} of the best fixed share. Trials lost: {lost}.')
    met = gain >= LEAST_GAIN and of_best >= LEAST_OF_BEST and not lost
    verdict = "not judged, as no GPU did the training" if network.NO_GPU in hardware else "met" if met else "NOT met"
    print(f"Target on a data-centre card ({LEAST_GAIN} times, {LEAST_OF_BEST:.0%}, none lost): {verdict}.")
    return not lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="0", help="the GPU, by its index in nvidia-smi or its UUID")
    parser.add_argument("--trials", type=int, default=96, help="for each setting")
    parser.add_argument("--steps", type=int, default=1000, help="for each trial")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.5, 0.25, 0.125, 0.0625])
    arguments = parser.parse_args()
    os.environ.pop("TUNEQUEUE_URL", None)
    os.environ["TUNEQUEUE_DEVICES"] = arguments.device
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    results = {}
    print(f"{'gpus':>8}{'trials an hour':>16}{'lost':>6}{'retried':>9}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        for gpus in (1, *arguments.shares, "auto"):
            try:
                result = results[gpus] = measure(gpus, arguments.trials, arguments.steps)
            except tunequeue.TunequeueError as error:
                sys.exit(str(error))
            print(f"{gpus:>8}{result.per_hour:>16,.0f}{result.lost:>6}{result.retried:>9}", flush=True)
    sys.exit(0 if report(results) else 1)


if __name__ == "__main__":
    main()
