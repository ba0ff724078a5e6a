"""A thousand simulated GPUs on one real Redis: how busy they stay, and what that costs Redis and the dispatcher.

Each host is a process that runs the real worker. The first is the dispatcher. Its trials are threads, so the time to
fork and to exit, which `benchmarks/compare` measures, is left out. All of it shares this machine's cores with Redis.
"""

import argparse
import collections
import contextlib
import gc
import multiprocessing
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a folder, this is not yet a package

import optuna
import psutil
import redis
import servers
from targets import Target, number, table, verdicts

import tunequeue
from fleet import figures, host
from fleet.timeline import Timeline, sleep_until

_FILLING_SECONDS = 80
_LAST_REFILL_SECONDS = 2
_CROWDED = 0.8


def parse():
    parser = argparse.ArgumentParser(prog="python benchmarks/fleet", description=__doc__)
    parser.add_argument("--workers", type=int, default=125)
    parser.add_argument("--gpus", type=int, default=8, help="on each worker")
    parser.add_argument("--trial-seconds", type=float, default=60)
    parser.add_argument("--reports", type=int, default=10, help="in each trial, each with a save")
    parser.add_argument("--settle", type=float, default=20, help="seconds from a full pool to the measurement")
    parser.add_argument("--seconds", type=float, default=90, help="the length of the measurement")
    return parser.parse_args()


class Hosts:
    def __init__(self, url, study_id, timeline, options):
        self.processes = []
        self._arguments, self._timeline = (url, study_id, timeline, options), timeline

    def add(self, count):
        for index in range(len(self.processes), len(self.processes) + count):
            arguments = index, *self._arguments
            self.processes.append(multiprocessing.get_context("fork").Process(target=host.serve, args=arguments))
            self.processes[-1].start()
        if not self.await_events("joined", len(self.processes)):
            sys.exit("Not all of the simulated workers have joined.")

    def await_events(self, kind, count, seconds=60):
        deadline = time.monotonic() + seconds
        while len(self._timeline.read()[kind]) < count and time.monotonic() < deadline:
            if not all(process.is_alive() for process in self.processes):
                sys.exit("A simulated worker has failed.")
            time.sleep(0.25)
        return len(self._timeline.read()[kind]) >= count

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def meters(client, hosts):
    """Running totals, by what their rates are called."""
    info = client.info()
    dispatcher, *others = (sum(psutil.Process(process.pid).cpu_times()[:2]) for process in hosts.processes)
    return {
        "Redis: cores": info["used_cpu_sys"] + info["used_cpu_user"],
        "Redis: MB sent a second": info["total_net_output_bytes"] / 1e6,
        "The dispatcher's host: cores": dispatcher,
        "The other simulated hosts: cores": sum(others),
    }


def simulate(url, timeline, options):
    """Returns the seconds that the pool took to fill, if it did, and the meters' rates in the window."""
    study = tunequeue.create_study(storage=url, sampler=optuna.samplers.RandomSampler())
    client = redis.Redis.from_url(url)
    gc.freeze()  # so that the hosts go on sharing this process's memory
    with contextlib.closing(Hosts(url, study._id, timeline, options)) as hosts:
        hosts.add(1)
        hosts.add(options.workers - 1)
        study.submit(lambda trial: 0, gpus=1)
        submitted = time.monotonic()
        filled = hosts.await_events("began", options.workers * options.gpus, _FILLING_SECONDS)
        filling = time.monotonic() - submitted if filled else None
        timeline.declare_full()
        sleep_until(timeline.window[0])
        before, began = meters(client, hosts), time.monotonic()
        sleep_until(timeline.window[1])
        after, seconds = meters(client, hosts), time.monotonic() - began
        time.sleep(_LAST_REFILL_SECONDS)
        if not hosts.await_events("calls", options.workers):
            sys.exit("Not all of the simulated workers have given their counts.")
        timeline.note("over", None)
    return filling, {name: (after[name] - before[name]) / seconds for name in after}


def report(events, window, filling, rates, options):
    end, gpus = events["over"][0][0], options.workers * options.gpus
    busy = figures.busy_share(figures.spans(events["began"], events["ended"], end), gpus, window)
    whole = figures.milliseconds(figures.spans(events["ended"], events["began"], end), window)
    placing = figures.milliseconds(figures.spans(events["freed"], events["placed"], end), window)
    filled = f"not within {_FILLING_SECONDS}" if filling is None else number(filling)
    rows = [["Seconds to fill the pool", filled], ["Trials that ended", len(whole)]]
    rows += [[name, number(rate)] for name, rate in rates.items()]
    cores = len(psutil.Process().cpu_affinity())
    print(table([f"{gpus:,} GPUs, on {cores} cores", ""], rows))
    if sum(rate for name, rate in rates.items() if name.endswith("cores")) > _CROWDED * cores:
        print("This machine was full, so the refill times include the simulated hosts' waits for a core.\n")

    gaps = {"From training to training": whole, "Of that, from a free slot to the next job": placing}
    rows = [[name, *(number(figures.percentile(ms, share)) for share in (0.5, 0.99, 1))] for name, ms in gaps.items()]
    print(table(["Refill (ms)", "Median", "99th percentile", "Longest"], rows))

    calls, received = collections.Counter(), collections.Counter()
    for _, (own_calls, own_received) in events["calls"]:
        calls.update(own_calls)
        received.update(own_received)
    rows = [[op, number(calls[op] / options.seconds), number(n / options.seconds / 1e3)] for op, n in received.items()]
    print(table(["Operation", "Calls a second", "kB of replies a second"], sorted(rows)))
    print("`journal` is the traffic of every trial reading what all the others write.\n")

    targets = [
        Target("GPUs busy (%)", 100 * busy, "at least", 98),
        Target("Refill at the 99th percentile (ms)", figures.percentile(whole, 0.99), "at most", 250),
        Target("Redis: cores", rates["Redis: cores"], "under", 0.5),
    ]
    print(verdicts(targets))


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what it has started is ended too
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), servers.private_redis(tcp=True) as url:
        tempfile.tempdir = folder  # for the scratch folders of the workers, which are killed
        timeline = Timeline(Path(folder, "events"), options.settle, options.seconds)
        filling, rates = simulate(url, timeline, options)
        report(timeline.read(), timeline.window, filling, rates, options)


main()
