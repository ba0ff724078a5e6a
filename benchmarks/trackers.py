"""What answering a tracker adds to a program that logs the sweep's metric 100 times a second.

The program runs alone and in a sweep, in turns. It times its own calls to the tracker in CPU time, which a busy
machine disturbs least. Each call has 10 ms of the program's time, so 0.1 ms more is 1%.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import Target, number, table, verdicts

PERIOD_MS = 10
PROGRAM = """
import json, os, sys, time, psutil
tracker, calls = sys.argv[1], int(sys.argv[2])
row = {f"other{n}": 0.5 for n in range(9)}
if tracker == "wandb":
    import wandb
    wandb.init()
    log = lambda step: wandb.log({"loss": 1 / (step + 1), **row})
elif tracker == "tensorboard":
    from tensorboardX import SummaryWriter
    writer = SummaryWriter("runs")
    log = lambda step: writer.add_scalar("loss", 1 / (step + 1), step)
else:
    try:
        from nni import report_intermediate_result
    except ImportError:  # alone, with no NNI: all of the call is then ours
        report_intermediate_result = lambda metric: None
    log = lambda step: report_intermediate_result({"default": 1 / (step + 1), **row})
parent = psutil.Process(os.getppid())
parents_before, began, spent = sum(parent.cpu_times()[:2]), time.monotonic(), 0
for step in range(calls):
    time.sleep(max(began + step / 100 - time.monotonic(), 0))
    before = time.thread_time()
    log(step)
    spent += time.thread_time() - before
figures = {"call": spent, "trial": sum(parent.cpu_times()[:2]) - parents_before}
json.dump({name: 1000 * seconds / calls for name, seconds in figures.items()}, open("figures.json", "w"))
"""


def measure(folder, tracker, calls, turn):
    """The milliseconds for each call: in the program alone, in the program in a sweep, and in its trial's process."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TUNEQUEUE_")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    sweep = {"name": f"{tracker}-{turn}", "command": "python logs.py {tracker} {calls}", "metric": "loss"}
    sweep |= {"trials": 1, "pruner": "median", "gpus": 0, "parameters": {"tracker": tracker, "calls": calls}}
    (folder / "sweep.json").write_text(json.dumps(sweep))

    def figures(*words):
        subprocess.run([sys.executable, *words], cwd=folder, env=env, check=True, capture_output=True)
        return json.loads((folder / "figures.json").read_text())

    alone, swept = figures("logs.py", tracker, str(calls)), figures("-m", "tunequeue", "run", "sweep.json")
    return alone["call"], swept["call"], swept["trial"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trackers", nargs="+", default=["wandb", "tensorboard", "nni"])
    args = parser.parse_args()
    rows, targets = [], []
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "logs.py").write_text(PROGRAM)
        for tracker in args.trackers:
            turns = [measure(Path(name), tracker, args.calls, turn) for turn in range(args.repeats)]
            alone, swept, trial = map(statistics.median, zip(*turns, strict=True))
            rows.append([tracker, *map(number, (alone, swept, trial))])
            targets.append(Target(f"{tracker}: % added to the program", 100 * (swept - alone) / PERIOD_MS, "under", 2))
    print(table(["Tracker", "A call alone, ms", "In a sweep, ms", "The trial's process, ms"], rows))
    print(verdicts(targets))
    sys.exit(any(target.verdict != "met" for target in targets))


if __name__ == "__main__":
    main()
