"""What distance from Redis costs, counted in round trips, and how many bytes a trial's log makes Redis store."""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time

import distance
import optuna
import redis
import servers
from targets import Target, number, table, verdicts

import tunequeue


def short_trial(trial):
    began = time.monotonic()
    trial.report(trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1), 0)
    trial.should_prune()
    return began


def cycle_seconds(url, worker_url, trials):
    """From one trial's start to the next one's, on one slot, once TPE has its first results."""
    with servers.worker(worker_url, 1):
        study = tunequeue.create_study(storage=url)
        study.submit(short_trial, n_trials=10 + trials, gpus=0).wait()
    return statistics.mean(b.value - a.value for a, b in itertools.pairwise(study.trials[10:]))


def drawing_trial(trial, place):
    began = time.monotonic()
    for index in range(30):
        trial.suggest_float(f"x{index}", 0, 1)
    drawn = time.monotonic()
    time.sleep(0.2)  # as if it trained
    trial.set_user_attr(place, [began, drawn])
    return 0


def drawing_seconds(url, far_url, sampler):
    """From the first far trial's first draw to the sixteenth's last, and the longest of a near trial's meanwhile."""
    with servers.worker(far_url, 16, "--label", "at=far"), servers.worker(url, 1, "--label", "at=near"):
        study = tunequeue.create_study(storage=url, sampler=sampler)
        near = study.submit(functools.partial(drawing_trial, place="near"), gpus=0, where={"at": "near"})
        far = study.submit(functools.partial(drawing_trial, place="far"), n_trials=16, gpus=0, where={"at": "far"})
        far.wait()
        near.stop()
        near.wait()
    spans = {at: [t.user_attrs[at] for t in study.trials if at in t.user_attrs] for at in ("near", "far")}
    first, last = min(began for began, _ in spans["far"]), max(drawn for _, drawn in spans["far"])
    beside = [drawn - began for began, drawn in spans["near"] if drawn > first and began < last]
    return last - first, max(beside)


def log_bytes(url, lines):
    """What Redis writes to its disk and its replicas for each line of 80 bytes, once the log is long."""

    def printing(trial):
        print("x" * 200_000)
        time.sleep(6)
        for _ in range(lines + 2):
            print("y" * 79)
            time.sleep(1)
        return 0

    with servers.worker(url, 1):
        run = tunequeue.create_study(storage=url).submit(printing, n_trials=1, gpus=0)
        with redis.from_url(url).monitor() as monitor:
            commands = (entry["command"] for entry in monitor.listen())
            stored = (c for c in commands if c.startswith(("APPEND", "HSET")) and ":log" in c.split()[1])
            sizes, seen = [], 0
            for command in stored:
                seen += "yyy" in command
                if seen > lines:
                    break
                sizes += [len(command)] if seen else []
        run.wait()
    return sum(sizes) / lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--milliseconds", type=float, default=50, help="of a round trip")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--lines", type=int, default=5)
    options = parser.parse_args()
    trip = options.milliseconds / 1000
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        servers.private_redis(tcp=True) as url,
        distance.far(url, trip) as far_url,
    ):
        near, far = (cycle_seconds(url, worker_url, options.trials) for worker_url in (url, far_url))
        samplers = {"Random": optuna.samplers.RandomSampler(), "TPE": optuna.samplers.TPESampler()}
        draws = {name: drawing_seconds(url, far_url, sampler) for name, sampler in samplers.items()}
        per_line = log_bytes(url, options.lines)
    rows = [["From a trial's start to the next, near", number(near)], ["The same, far", number(far)]]
    rows += [[f"{name}: 16 far trials draw", number(seconds[0])] for name, seconds in draws.items()]
    rows += [[f"{name}: a near trial draws beside them", number(seconds[1])] for name, seconds in draws.items()]
    print(table(["", "Seconds"], rows))
    targets = [Target("Round trips for a trial", (far - near) / trip, "at most", 10)]
    for name, (all_far, one_near) in draws.items():
        targets.append(Target(f"{name}: 16 far trials draw, in round trips", all_far / trip, "at most", 100))
        targets.append(Target(f"{name}: a near trial draws, in round trips", one_near / trip, "at most", 10))
    print(verdicts([*targets, Target("Bytes stored for a line of 80", per_line, "at most", 3 * 80 + 200)]))


if __name__ == "__main__":
    main()
