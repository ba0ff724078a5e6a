"""The time from one trial's last step to the next one's first, for a plain torch script.

The same script runs in a shell loop, in a sweep with TUNEQUEUE_WARM_START=0, and in a sweep as it comes. There is one
slot, and a trial is far shorter than its imports. The memory is the proportional set size of all of a sweep's
processes, taken at the end of the last trial.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from targets import Target, number, table, verdicts

PROGRAM = """
import argparse, json, os, time
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--steps", type=int)
args = parser.parse_args()

torch.manual_seed(args.seed)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())
features = torch.randn(256, 16)
times = []
for step in range(args.steps):
    loss = (model(features) - features.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    times.append(time.time())
print(f"loss={loss.item()!r}")
with open("trials.jsonl", "a") as file:
    print(json.dumps({"seed": args.seed, "loss": loss.item(), "first": times[0], "last": times[-1]}), file=file)
while os.path.exists("hold") and len(open("trials.jsonl").readlines()) == int(open("hold").read()):
    time.sleep(0.05)
"""


def trials_in(folder):
    path = folder / "trials.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def memory_mib(folder):
    """Of the processes whose current folder this is, and all below them. The local pool is detached from the sweep."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder):
                found |= {process, *process.children(recursive=True)}
    total = 0
    for process in found:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def measure(way, trials, steps):
    """Each trial's record in the order in which they ran, and the memory in MiB while the last one runs."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TUNEQUEUE_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env |= {"OMP_NUM_THREADS": "1", **({"TUNEQUEUE_WARM_START": "0"} if way == "cold sweep" else {})}
    sweep = {"name": "gap", "command": "python train.py {args}", "metric": "loss", "sampler": "grid", "gpus": 0}
    sweep |= {"n_jobs": 1, "env": {"OMP_NUM_THREADS": "1"}}
    sweep |= {"parameters": {"seed": list(range(trials)), "steps": steps}}
    loop = f'for seed in $(seq 0 {trials - 1}); do "$0" train.py --seed=$seed --steps={steps}; done'
    command = ["sh", "-c", loop, sys.executable]
    if way != "shell loop":
        command = [sys.executable, "-m", "tunequeue", "run", "sweep.json"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        for file, text in {"train.py": PROGRAM, "sweep.json": json.dumps(sweep), "hold": str(trials)}.items():
            (folder / file).write_text(text)
        with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as process:
            while len(trials_in(folder)) < trials and process.poll() is None:
                time.sleep(0.2)
            memory = memory_mib(folder)
            (folder / "hold").unlink()
        if process.returncode:
            sys.exit(f"The {way} has failed.")
        return trials_in(folder), memory


def gaps(trials):
    return [later["first"] - earlier["last"] for earlier, later in itertools.pairwise(trials)]


def main():
    ways = ["shell loop", "cold sweep", "warm sweep"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    args = parser.parse_args()
    rows, medians, means, losses = [], {}, {}, set()
    for way in args.ways:
        trials, memory = measure(way, args.trials, args.steps)
        medians[way], means[way] = statistics.median(gaps(trials)), statistics.mean(gaps(trials))
        losses.add(frozenset((trial["seed"], trial["loss"]) for trial in trials))
        rows.append([way, *map(number, (medians[way], means[way], gaps(trials)[0], memory))])
    print(table(["Way", "Median gap, s", "Mean gap, s", "First gap, s", "Memory, MiB"], rows))
    targets = [Target("Ways that computed other losses", len(losses) - 1, "at most", 0)]
    for kind, seconds in {"median": medians, "mean": means}.items():
        ratio = seconds["warm sweep"] / seconds["shell loop"] if {"warm sweep", "shell loop"} <= set(seconds) else None
        targets.append(Target(f"A warm sweep's {kind} gap over a shell loop's", ratio, "at most", 0.1))
    print(verdicts(targets))
    sys.exit(any(target.verdict == "MISSED" for target in targets))


if __name__ == "__main__":
    main()
