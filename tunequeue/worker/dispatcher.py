"""One round of dispatching, done by whichever worker holds the lease."""

import os

from tunequeue.model import Attempt
from tunequeue.policy import gangs
from tunequeue.policy.placement import Start, plan
from tunequeue.store import ops, queues, reconcile
from tunequeue.store.client import Link


def dispatch(link: Link, worker_id: str) -> bool | None:
    """Returns whether any run is live, or None if another worker is the dispatcher."""
    round_id = os.urandom(8).hex()
    if (pool := ops.lead(link, worker_id, round_id)) is None:
        return None
    pool = reconcile.tidy_pool(link, pool)
    decided, sizes = plan(pool, explain=False), {run.id: run.processes for run in pool.runs}
    starts = [
        (attempt, start.gpus)
        for place, start in enumerate(decided.starts)
        if start.rank == 0
        for attempt in _attempts(decided.starts[place : place + sizes[start.run]])
    ]
    vacate = {a.id: not a.vacate for a in pool.attempts if a.vacate != (a.id in decided.vacate)}
    if decided.partial:  # it has not got as far as those who are to give way
        vacate = {id: leaves for id, leaves in vacate.items() if leaves}
    if (starts or vacate) and (made := ops.dispatch(link, round_id, starts, vacate)):
        queues.enqueue(link, made, pool.workers)
        if decided.partial:
            link.guard(lambda: link.wake("dispatcher"))
    return bool(pool.runs)


def _attempts(ranks: list[Start]) -> list[Attempt]:
    id = os.urandom(8).hex()
    fields = ("run", "worker", "cards", "share", "threads", "need", "number")
    return gangs.form([Attempt(id=id, **{name: getattr(start, name) for name in fields}) for start in ranks])
