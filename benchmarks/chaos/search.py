"""The user's script. It is copied beside record.py, and run again whenever it has been killed."""

import functools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import optuna
import record

import tunequeue

FOLDER, TOTAL, HELD = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
STEPS = 3


def objective(trial):
    attempt, chance = tunequeue.current().attempt, random.SystemRandom()
    who = {"trial": trial.number, "attempt": attempt, "pid": os.getpid()}
    note = functools.partial(record.note, FOLDER / "record", **who)
    note("began")
    params = {"x": trial.suggest_float("x", 0, 1), "kind": trial.suggest_categorical("kind", ["a", "b", "c"])}
    state = tunequeue.load_checkpoint()
    note("loaded", params=params, state=state)
    if params["kind"] == "a":
        subprocess.run(["sh", "-c", "sleep 3600 &"], start_new_session=True, check=True)

    curve = state["curve"] if state else []
    pruned = params["x"] < 0.2
    for step in range(len(curve), STEPS - pruned):
        # The last trials wait, so that the search cannot end before the faults have.
        while step and trial.number >= TOTAL - HELD and not is_released(attempt):
            time.sleep(0.05)
        time.sleep(chance.uniform(0, 0.1))
        curve.append(attempt + chance.random() / 2)  # shows who reported it, and no other attempt can repeat it
        trial.report(curve[-1], step)
        state = {"attempt": attempt, "params": params, "curve": curve}
        note("saving", state=state)
        tunequeue.save_checkpoint(state)
        note("saved", state=state)

    value = curve[-1] if pruned else chance.random()
    note("produced", result=["PRUNED" if pruned else "COMPLETE", value], params=params, curve=curve)
    if pruned:
        raise optuna.TrialPruned
    return value


def is_released(attempt):
    return (FOLDER / "release-all").exists() or (FOLDER / f"release-{attempt}").exists()


if __name__ == "__main__":
    study = tunequeue.create_study(study_name="chaos", sampler=optuna.samplers.RandomSampler(0), load_if_exists=True)
    study.optimize(objective, total_trials=TOTAL, gpus=0)
