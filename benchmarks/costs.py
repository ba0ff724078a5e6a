"""Where an empty trial's time goes: the CPU time of each kind of process, for each trial, on two slots."""

import argparse
import contextlib
import time
from pathlib import Path

import optuna
import psutil
import redis
import servers
from targets import number, table

import tunequeue


def totals(worker, client):
    """In milliseconds, but for the page faults. A trial that has ended counts with its fork server's children."""
    (server,) = worker.children()
    own, info = server.cpu_times(), client.info("cpu")
    user, system = own.children_user, own.children_system
    faults = int(Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[8])
    for trial in server.children():
        with contextlib.suppress(psutil.Error):
            times = trial.cpu_times()
            user, system = user + times.user, system + times.system
    seconds = {
        "Trial: Python": user,
        "Trial: kernel": system,
        "Fork server": own.user + own.system,
        "Worker": sum(worker.cpu_times()[:2]),
        "Redis": info["used_cpu_user"] + info["used_cpu_sys"],
    }
    return {name: 1000 * value for name, value in seconds.items()} | {"Page faults of a fork": faults}


def measure(url, worker, seconds, reuse):
    study, client = tunequeue.create_study(storage=url, sampler=optuna.samplers.RandomSampler()), redis.from_url(url)
    run = study.submit(lambda trial: trial.suggest_float("x", 0, 1), gpus=0, reuse_process=reuse)
    servers.wait_for(lambda: run.status().finished > 20 and len(worker.children()) == 1, "the first trials")
    first, before = run.status().finished, totals(worker, client)
    time.sleep(seconds)
    servers.wait_for(lambda: run.status().finished > first + 40, "enough trials for the kernel's coarse clocks")
    after, trials = totals(worker, client), run.status().finished - first
    run.stop()
    run.wait()
    return {name: (after[name] - before[name]) / trials for name in after}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with servers.pool(2) as url:
        (worker,) = (child for child in psutil.Process().children() if "worker" in child.cmdline())
        kinds = {"Fresh": False, "`reuse_process`": True}
        costs = {name: measure(url, worker, seconds, reuse) for name, reuse in kinds.items()}
    rows = [[name, *map(number, each.values())] for name, each in costs.items()]
    print(table(["CPU ms for each trial", *costs["Fresh"]], rows))


if __name__ == "__main__":
    main()
