"""A paused trial's wait for its scheduler, in its own process for as long as no other trial needs the slot."""

import json
import math
import time

from tunequeue.errors import Preempted
from tunequeue.forkserver.protocol import Channel, Waiting
from tunequeue.model import Attempt, TrialRecord
from tunequeue.store import ops
from tunequeue.store.client import Store
from tunequeue.util.outage import outage_seconds

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 5  # a new trial has no slot for a moment, until the one that it replaces has gone


def pause(
    store: Store, channel: Channel, attempt: Attempt, steps: int, value: float, progress: str, can_resume: bool
) -> TrialRecord:
    """Pause the trial. Returns its record once it is resumed or stopped, or raises `Preempted` to free the slot."""
    began, keep_until, shown = time.monotonic(), 0.0, False
    leave_by = began + outage_seconds() if attempt.rank else math.inf  # the other ranks' wait has a time limit
    with store.listening(f"run:{attempt.run}") as woken:
        try:
            while True:
                status, now = ops.pause_trial(store, attempt, steps, json.dumps(value), progress), time.monotonic()
                if status.trial.state != "paused" or status.trial.result:
                    return status.trial
                if not status.slot_wanted:
                    keep_until = now + _PATIENCE_SECONDS
                is_answered = status.seen or now > began + _PATIENCE_SECONDS
                if status.preempt or now > leave_by or (can_resume and is_answered and now > keep_until):
                    raise Preempted("it is paused, and makes way for another trial")
                if status.seen and not shown:
                    shown = True
                    channel.send(Waiting(f"paused after {steps} steps, and waiting for the other trials"))
                woken(_POLL_SECONDS)
        finally:
            if shown:
                channel.send(Waiting(""))
