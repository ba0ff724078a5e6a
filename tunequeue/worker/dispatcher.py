"""Dispatching, which whichever worker holds the lease does for the whole pool."""

import contextlib
import os
import traceback

from tunequeue.errors import PoolError, Unavailable
from tunequeue.model import Attempt, PoolSnapshot, RunRecord
from tunequeue.policy import demand, gangs
from tunequeue.policy.outcomes import Ending
from tunequeue.policy.placement import Start, plan
from tunequeue.schedulers.driver import Driver
from tunequeue.store import ops, queues
from tunequeue.store.client import Store
from tunequeue.store.reconcile import reconcile

Gang = list[Start]  # most have one rank


class Dispatcher:
    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._drivers: dict[str, Driver] = {}  # by run

    def dispatch(self, store: Store) -> bool | None:
        """Do one round: reconcile, plan, ask the schedulers, and commit the attempts with a job for each.

        Returns whether any run is live, or None if another worker is the dispatcher.
        """
        round_id = os.urandom(8).hex()
        if (pool := ops.acquire_dispatcher_lease(store, self._worker_id, round_id)) is None:
            self._drivers = {}
            return None
        pool = reconcile(store, pool)
        planned, runs = plan(pool, explain=False), {run.id: run for run in pool.runs}
        for run_id, number in planned.failures:
            ops.confirm_failure(store, run_id, number)
        if planned.failures:  # they may halt their run, so the next round plans anew
            return True
        self._drivers = {id: driver for id, driver in self._drivers.items() if id in runs}
        firsts = [(place, start) for place, start in enumerate(planned.starts) if start.rank == 0]
        chosen = [planned.starts[place : place + runs[start.run].processes] for place, start in firsts]
        for run in pool.runs:
            if run.scheduler:
                idle = [gang for gang in chosen if gang[0].run == run.id and gang[0].number is None]
                granted = self._schedule(store, pool, run, len(idle))
                unused = {id(gang) for gang in idle[granted:]}
                chosen = [gang for gang in chosen if id(gang) not in unused]
        starts = [(attempt, gang[0].gpus) for gang in chosen for attempt in _attempts(gang)]
        marked = {attempt.id for attempt in pool.attempts if attempt.preempt}
        preempt = dict.fromkeys(planned.preempt - marked, True)
        if not planned.partial:  # else it has not got as far as all who are to give way
            preempt |= dict.fromkeys(marked - planned.preempt, False)
        if starts or preempt:
            attempts = [attempt for attempt, _ in starts]
            jobs = queues.jobs_rider(store, attempts, pool.workers)
            made = ops.dispatch(store.carrying(jobs), round_id, starts, preempt)
            if len(made) < len(attempts):
                queues.withdraw(store, [attempt for attempt in attempts if attempt not in made], pool.workers)
            if made and planned.partial:
                store.with_retry(lambda: store.wake(f"dispatcher:{self._worker_id}"))
        return bool(pool.runs)

    def _schedule(self, store: Store, pool: PoolSnapshot, run: RunRecord, idle_slots: int) -> int:
        """Run the scheduler, if anything has happened. Returns how many of the idle slots get a fresh trial."""
        if not (run.events or idle_slots):
            return 0
        try:
            if run.id not in self._drivers:
                self._drivers[run.id] = Driver(run)
            left = demand.fresh_left(run, pool, demand.promised(pool)[run.study]).slots
            return self._drivers[run.id].advance(store, idle_slots, left)
        except PoolError:  # a full Redis holds this run, and must not stop the round
            return 0
        except Exception as error:  # a scheduler's fault is its run's alone
            with contextlib.suppress(Unavailable):
                ops.fail_run(store, run.id, Ending("error", f"its scheduler raised {error!r}", traceback.format_exc()))
            return 0


def _attempts(gang: Gang) -> list[Attempt]:
    id = os.urandom(8).hex()
    fields = ("run", "worker", "cards", "share", "threads", "need", "number")
    return gangs.form([Attempt(id=id, **{name: getattr(start, name) for name in fields}) for start in gang])
