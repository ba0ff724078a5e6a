"""A trial as a member of a population: its inheritance, its meetings, and its last step."""

import json
import math
import random
import time

import optuna

from tunequeue.errors import OptionError, Preempted
from tunequeue.forkserver.protocol import Channel, Waiting
from tunequeue.model import Attempt
from tunequeue.optuna_ext.lineage import lineage
from tunequeue.schedulers.pbt import decisions
from tunequeue.schedulers.pbt.mutation import mutate
from tunequeue.store import ops
from tunequeue.store.client import outage_seconds
from tunequeue.trial.runtime import RunRuntime

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 5  # a new trial has no slot for a moment, until the one that it replaces has gone


class Concluded(BaseException):
    """The member has trained all that it is to, and its last report is its result."""


class Unfit(BaseException):
    """The objective cannot be used in a population. Not an `Exception`, so that neither it nor `catch` hides that."""

    def __init__(self, fault: str) -> None:
        self.error = OptionError(
            f"PBT hands models on through checkpoints, and the objective {fault}. Begin it with "
            "tunequeue.load_checkpoint(), and call tunequeue.save_checkpoint(...) after each trial.report(...)."
        )


def inherit_params(runtime: RunRuntime, scheduler: decisions.PBT, parent: int, seed: str) -> None:
    elder = runtime.journal.sync().trial(parent)
    params = mutate(elder.params, elder.distributions, scheduler, random.Random(seed))
    runtime.storage.set_trial_system_attr(runtime.storage.trial_id, "fixed_params", params)


class Evolution:
    def __init__(self, runtime: RunRuntime, channel: Channel, attempt: Attempt, scheduler: decisions.PBT) -> None:
        self._runtime, self._channel, self._attempt, self._scheduler = runtime, channel, attempt, scheduler
        self._first_step: int | None = None
        self._round = self._saved_after = self._reported_after = 0
        self._saved = self._must_load = False

    def begin(self, checkpoint: tuple[int, float] | None) -> None:
        """An earlier attempt may have ended between a save and the meeting that follows it."""
        assert self._attempt.number is not None
        eldest = lineage(self._runtime.journal.replayed.trials(), self._attempt.number)[0]
        self._first_step = min(eldest.intermediate_values, default=None)
        if checkpoint:
            self._must_load = True
            self.after_save(*checkpoint)

    def loaded(self) -> bool:
        """Returns whether this was the load that it goes on from."""
        first, self._must_load = self._must_load, False
        return first

    def _done(self, step: int) -> int:
        return decisions.steps_done(step, step if self._first_step is None else self._first_step)

    def before_report(self, step: int) -> None:
        """A member is cut off only once it goes past `max_steps`, so a loop of that length ends as it is written."""
        self._first_step = step if self._first_step is None else self._first_step
        done, interval = self._done(step), self._scheduler.interval
        if self._must_load:
            raise Unfit("began anew where it had a checkpoint to go on from")
        if self._saved and done > self._scheduler.max_steps:
            raise Concluded
        if self._reported_after > self._saved_after and done > self._saved_after + interval:
            raise Unfit(f"saved none in a whole interval ({interval} steps)")
        self._reported_after = done

    def after_return(self) -> str:
        """Returns advice, if there is any."""
        if not self._saved or self._first_step is None:
            raise Unfit("returned without having reported and saved")
        done, most = max(self._saved_after, self._reported_after), self._scheduler.max_steps
        if done >= most or done % self._scheduler.interval:
            return ""
        return (
            f"A member returned after {done} steps, and max_steps is {most}. Set max_steps to the loop's length, "
            "or its last step is a meeting, whose children have nothing left to train."
        )

    def after_save(self, step: int, value: float) -> None:
        done = self._saved_after = self._done(step)
        self._saved = True
        if self._round < (round := done // self._scheduler.interval) and done < self._scheduler.max_steps:
            self._round = round
            if fate := self._meet(round, json.dumps(value), done):
                raise optuna.TrialPruned() if fate == "PRUNED" else Concluded()

    def _meet(self, round: int, value: str, done: int) -> decisions.Fate | None:
        """Wait in this process, unless another member needs the slot to get here."""
        store, keep_until, shown = self._runtime.store, 0.0, False
        # A gang's other ranks wait in an exchange, which has a time limit.
        leave_by = time.monotonic() + outage_seconds() if self._attempt.rank else math.inf
        with store.listening(f"run:{self._attempt.run}") as woken:
            try:
                while True:
                    meeting = ops.arrive(store, self._attempt, round, value)
                    training = decisions.may_train(meeting.run.members)
                    if meeting.fate or self._attempt.number in training:
                        return meeting.fate
                    if training.isdisjoint(meeting.run.waiting):
                        keep_until = time.monotonic() + _PATIENCE_SECONDS
                    if meeting.leave or time.monotonic() > min(keep_until, leave_by):
                        raise Preempted("it makes way for another member of its population")
                    if not shown:
                        shown = True
                        self._channel.send(Waiting(f"waiting for its population to have done {done} steps"))
                    woken(_POLL_SECONDS)
            finally:
                if shown:
                    self._channel.send(Waiting(""))
