"""Running a run's scheduler: read what has changed, decide, and apply the decisions in one step."""

import os

from tunequeue.model import RunRecord, TrialRecord
from tunequeue.schedulers import registry
from tunequeue.schedulers.interface import Action, Create, Event, View
from tunequeue.store import ops
from tunequeue.store.client import Store


class Driver:
    """Keeps the run's trials between calls, so that a call reads only those that have changed."""

    def __init__(self, run: RunRecord) -> None:
        assert run.scheduler
        self._run, self._scheduler = run, registry.from_spec(run.scheduler)
        self._trials: dict[int, TrialRecord] = {}
        self._version: str | None = None  # of the run, as of which `_trials` is right

    def begin(self, store: Store) -> None:
        """Apply the run's first decisions, unless the dispatcher has already. Later ones need its counts."""
        if (changes := ops.read_changes(store, self._run, None)) and not changes.run.version:
            self._apply(store, changes, 0, 0)

    def advance(self, store: Store, idle_slots: int = 0, fresh_left: int = 0) -> int:
        """Apply the scheduler's next decisions. Returns how many of the idle slots get a fresh trial."""
        known, self._version = self._version, None  # unless they are applied, all is read anew next time
        changes = ops.read_changes(store, self._run, known)
        if changes is None:
            return 0
        if changes.run.version != known:
            self._trials = {}
        return self._apply(store, changes, idle_slots, fresh_left)

    def _apply(self, store: Store, changes: ops.Changes, idle_slots: int, fresh_left: int) -> int:
        self._trials.update((trial.number, trial) for trial in changes.trials)
        changed = [trial for trial in changes.trials if trial.number in changes.events]
        event = Event(
            paused=[trial.number for trial in changed if trial.state == "paused" and not trial.result],
            ended=[trial.number for trial in changed if trial.state == "finished"],
            idle_slots=idle_slots,
        )
        decisions = self._scheduler._decide(event, View(changes.run, self._trials, fresh_left, changes.now))
        decisions.fresh = min(decisions.fresh, idle_slots, fresh_left)
        decisions.actions = [action for action in decisions.actions if self._is_possible(action)]
        revisions = {a.number: self._trials[a.number].revision for a in decisions.actions if not isinstance(a, Create)}
        version = os.urandom(6).hex()
        if not ops.apply_decisions(store, changes, version, revisions, decisions):
            return 0
        self._version = version
        return decisions.fresh

    def _is_possible(self, action: Action) -> bool:
        """One that names a finished trial, or another run's, would have all the decisions refused, time after time."""
        if isinstance(action, Create):
            return True
        trial = self._trials[action.number]
        return not trial.result and (trial.run == self._run.id or trial.state == "waiting")
