"""One round of dispatching, done by whichever worker holds the lease."""

import os

from tunequeue.policy.placement import plan
from tunequeue.policy.records import Attempt
from tunequeue.store import ledger, queues, upkeep
from tunequeue.store.link import Link


def dispatch(link: Link, worker_id: str) -> bool | None:
    """Returns whether any run is live, or None if another worker is the dispatcher."""
    round_id = os.urandom(8).hex()
    if (pool := ledger.lead(link, worker_id, round_id)) is None:
        return None
    pool = upkeep.tidy_pool(link, pool)
    decided = plan(pool)
    starts = [
        (
            Attempt(
                id=os.urandom(8).hex(),
                run=start.run,
                worker=start.worker,
                cards=start.cards,
                share=start.share,
                threads=start.threads,
                need=start.need,
                number=start.number,
            ),
            start.gpus,
        )
        for start in decided.starts
    ]
    vacate = {a.id: not a.vacate for a in pool.attempts if a.vacate != (a.id in decided.vacate)}
    if (starts or vacate) and (made := ledger.dispatch(link, round_id, starts, vacate)):
        queues.enqueue(link, made, pool.workers)
    return bool(pool.runs)
