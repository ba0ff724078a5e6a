"""How many trials a run could start now, if there were room."""

import math
import sys
from collections import Counter
from typing import NamedTuple

from tunequeue.model import PoolSnapshot, RunRecord, Worker
from tunequeue.policy.fit import Device, has_labels
from tunequeue.schedulers.pbt.decisions import may_train
from tunequeue.util.text import count

CLOSED = {
    "timeout": "its time is up",
    "asked": "study.stop() was called",
    "target": "its target is reached",
    "patience": "it has gone too long without a new best",
    "exhausted": "the sampler has no further point",
    "failed": "too many trials failed in a row",
    "stopped": "it was stopped",
    "interrupted": "its script was interrupted",
}


class Demand(NamedTuple):
    resumed: list[int]  # the numbers of interrupted trials, which go first
    fresh: int
    reason: str  # why there are no more than these
    notable: bool = False  # whether that is worth a line to someone who is watching


def promised(pool: PoolSnapshot) -> Counter[int]:
    """For each study, the trials that its runs have under way."""
    totals: Counter[int] = Counter()
    for run in pool.runs:
        totals[run.study] += run.attempts + len(run.waiting)
    return totals


def timed_out(run: RunRecord, pool: PoolSnapshot) -> bool:
    return run.deadline is not None and pool.real_time >= run.deadline


def serves(worker: Worker, run: RunRecord) -> bool:
    return worker.owner == run.owner


def left_of_total(run: RunRecord, under_way: int) -> int:
    return sys.maxsize if run.total_trials is None else run.total_trials - run.study_finished - under_way


def demand(run: RunRecord, pool: PoolSnapshot, under_way: int) -> Demand:
    """`under_way` is the study's entry in `promised`."""
    if run.paused:
        cause = "after too many failures in a row" if run.paused == "failures" else "by request"
        return Demand([], 0, f"paused {cause}; `tunequeue resume` goes on", notable=True)
    if run.closed in ("stopped", "interrupted", "failed"):
        return Demand([], 0, f"ending, as {CLOSED[run.closed]}", notable=True)
    if hold := _hold(run, pool):
        return Demand([], 0, hold, notable=True)

    room = sys.maxsize if run.n_jobs is None else max(run.n_jobs - run.attempts, 0)
    if run.scheduler:
        ready = sorted(may_train(run.members) & run.waiting.keys())
        reason = f"n_jobs={run.n_jobs} is reached" if len(ready) > room else "its members wait for each other"
        if run.closed:
            return Demand(ready[:room], 0, f"finishing at its members' next meeting, as {CLOSED[run.closed]}")
        return Demand(ready[:room], 0, reason if run.waiting else "all its members are running")
    resumed = sorted(run.waiting)[:room]
    own = run.attempts + len(run.waiting)
    limits = []
    if run.closed or timed_out(run, pool):
        limits.append((0, f"finishing, as {CLOSED[run.closed or 'timeout']}", False))
    if run.n_trials is not None:
        limits.append((run.n_trials - run.finished - own, "all its trials have started", False))
    if run.total_trials is not None:
        others = under_way - own
        elsewhere = f"another run of this study holds its last {count(others, 'trial')}"
        reason = elsewhere if others else "all its trials have started"
        limits.append((left_of_total(run, under_way), reason, others > 0))
    limits.append((room - len(resumed), f"n_jobs={run.n_jobs} is reached", False))
    if run.gated and run.acknowledged < run.finished:
        limits.append((0, "waiting for the script's callbacks", False))
    if pool.now < run.hold_until:
        limits.append((0, "the sampler's remaining points depend on trials that are running", False))
    fresh, reason, notable = min(limits, key=lambda limit: max(limit[0], 0))
    return Demand(resumed, max(fresh, 0), reason, notable)


def gpus_wanted(worker: Worker, pool: PoolSnapshot) -> tuple[bool, int]:
    """Whether any run could use the worker's GPUs, and the most that one trial now waits for (0: none waits)."""
    under_way, active, width = promised(pool), False, 0
    for run in pool.runs:
        cards = math.ceil(run.gpus) if isinstance(run.gpus, int | float) else run.processes
        suitable = sum(
            card.memory_mib >= run.gpu_memory_mib and has_labels(Device(worker, card), run.where)
            for card in worker.cards
        )
        if serves(worker, run) and 0 < math.ceil(cards / run.processes) <= suitable and run.id not in worker.declined:
            active = True
            wanted = demand(run, pool, under_way[run.study])
            arriving = any(
                a.run == run.id and a.worker == worker.id and a.id not in worker.usage for a in pool.attempts
            )
            if wanted.resumed or wanted.fresh or arriving:
                width = max(width, min(cards, suitable))
    return active, width


def _hold(run: RunRecord, pool: PoolSnapshot) -> str:
    """A trial that cannot save holds back the others, which would only meet the same full disk."""
    own = {attempt.id for attempt in pool.attempts if attempt.run == run.id}
    for worker in pool.workers:
        for attempt, usage in worker.usage.items():
            if usage.holds_run and attempt in own:
                return f"held on {worker.name}: {usage.doing}"
    return ""
