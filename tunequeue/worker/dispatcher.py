"""One round of dispatching, done by whichever worker holds the lease."""

import os

from tunequeue.model import Attempt
from tunequeue.policy import gangs
from tunequeue.policy.placement import Start, plan
from tunequeue.store import ops, queues
from tunequeue.store.client import Store
from tunequeue.store.reconcile import reconcile


def dispatch(store: Store, worker_id: str) -> bool | None:
    """Returns whether any run is live, or None if another worker is the dispatcher."""
    round_id = os.urandom(8).hex()
    if (pool := ops.acquire_dispatcher_lease(store, worker_id, round_id)) is None:
        return None
    pool = reconcile(store, pool)
    decided, sizes = plan(pool, explain=False), {run.id: run.processes for run in pool.runs}
    starts = [
        (attempt, start.gpus)
        for place, start in enumerate(decided.starts)
        if start.rank == 0
        for attempt in _attempts(decided.starts[place : place + sizes[start.run]])
    ]
    preempt = {a.id: not a.preempt for a in pool.attempts if a.preempt != (a.id in decided.preempt)}
    if decided.partial:  # it has not got as far as those who are to give way
        preempt = {id: leaves for id, leaves in preempt.items() if leaves}
    if (starts or preempt) and (made := ops.dispatch(store, round_id, starts, preempt)):
        queues.enqueue(store, made, pool.workers)
        if decided.partial:
            store.with_retry(lambda: store.wake("dispatcher"))
    return bool(pool.runs)


def _attempts(ranks: list[Start]) -> list[Attempt]:
    id = os.urandom(8).hex()
    fields = ("run", "worker", "cards", "share", "threads", "need", "number")
    return gangs.form([Attempt(id=id, **{name: getattr(start, name) for name in fields}) for start in ranks])
