"""What a heartbeat and a round of dispatching cost beside thousands of paused trials, and beside none.

Two pools are measured in alternation, so that a change in the machine's load meets both.
"""

import argparse
import contextlib
import statistics
import tempfile
import time

from servers import private_redis

import tunequeue
from tunequeue.model import Worker
from tunequeue.schedulers.interface import Create, Decisions, Pause
from tunequeue.store import ops
from tunequeue.store.client import Store
from tunequeue.util import processes
from tunequeue.version import PYTHON
from tunequeue.worker.dispatcher import Dispatcher


def decide(store, run, actions):
    seen = ops.read_changes(store, run, None)
    revisions = {trial.number: trial.revision for trial in seen.trials if trial.state == "ready"}
    if not ops.apply_decisions(store, seen, str(time.time()), revisions, Decisions(actions, idle_reason="measuring")):
        raise RuntimeError("The decisions were refused.")


def prepare(url, paused):
    """A pool whose one worker is busy with a population of two, beside `paused` further trials."""
    store, study = Store(url), tunequeue.create_study(storage=url)
    study.submit(len, scheduler=tunequeue.PBT(2, 1, 2))
    (run,) = ops.snapshot(store).runs
    decide(store, run, [Create()] * paused)
    decide(store, run, [Pause(number) for number in range(2, paused + 2)])
    worker = Worker(id="w", name="w", host="w", process=processes.this_process(), python=PYTHON, cores=2, cpu_slots=2)
    dispatcher = Dispatcher(worker.id)
    ops.heartbeat(store, worker)
    decide(store, run, [])
    dispatcher.dispatch(store)
    decide(store, run, [])  # in place of PBT, which would resume them all
    (run,) = ops.snapshot(store).runs
    if (run.attempts, run.paused_trials) != (2, paused):
        raise RuntimeError(f"The run has {run.attempts} attempts and {run.paused_trials} paused trials.")
    return {"heartbeat": lambda: ops.heartbeat(store, worker), "dispatch round": lambda: dispatcher.dispatch(store)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paused", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=1000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        private_redis() as first,
        private_redis() as second,
    ):
        pools = prepare(first, 0), prepare(second, options.paused)
        for name in pools[0]:
            seconds = [], []
            for _ in range(options.repeats):
                for pool, taken in zip(pools, seconds, strict=True):
                    began = time.perf_counter()
                    pool[name]()
                    taken.append(time.perf_counter() - began)
            none, many = (1000 * statistics.median(taken) for taken in seconds)
            print(f"{name}: {none:.3f} ms with none, {many:.3f} ms with {options.paused:,} paused ({many / none:.2f}x)")


if __name__ == "__main__":
    main()
