"""What a scheduler is: a pure function from an event and a view to decisions.

To add one, subclass `Scheduler` and list the class in registry.py. pbt/ is the example. `_decide` runs in the
dispatcher, but its first call, in which `view.run.version` is empty, may run in the script.
So its module may import neither Optuna nor NumPy; what needs those goes into its `TrialHooks`.
The names begin with an underscore because the subclasses are public, and this interface is not.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from tunequeue.model import Closed, Record, RunRecord, Source, TrialRecord


class Event(NamedTuple):
    """All that has happened since the last decisions. It may be empty: the run has begun, or has been closed."""

    paused: list[int]  # paused trials that have changed: at their save, as their process leaves, and after a `Pause`
    ended: list[int]
    idle_slots: int = 0  # that the run could fill now. None is offered while there is an `idle_reason`


class View(NamedTuple):
    run: RunRecord
    # The study's open trials, and the finished ones that had a scheduler. Other runs' may be out of date.
    trials: Mapping[int, TrialRecord]
    fresh_left: int = 0  # how many fresh trials the run's own limits, such as `n_trials`, allow now
    now: float = 0  # on the clock of `run.deadline`


class _Action(Record, tag_field="action", tag=str.lower):
    pass


class Create(_Action):
    """Make a ready trial. With a `source` it starts from that trial's checkpoint, with `steps` behind it.

    The checkpoint is kept until it has been copied, but its owner's next save would replace it.
    Unlike a fresh trial, it is made whatever `n_trials` says, and also if the run is closed.
    """

    until: int | None = None
    data: str = ""
    source: Source | None = None
    steps: int = 0
    seed: int | None = None


class Resume(_Action):
    """Let a trial train until a save with `until` steps done, or to its end. A waiting trial joins the run."""

    number: int
    until: int | None = None
    data: str | None = None  # None: as it is


class Pause(_Action):
    """Pause a trial: at its next save if it is running, else at once. A waiting trial joins the run."""

    number: int
    data: str | None = None


class Stop(_Action):
    """Finish a trial with its last report: at its next save if it is running, else at once. NaN makes it PRUNED."""

    number: int
    result: Literal["COMPLETE", "PRUNED"] = "PRUNED"


Action = Create | Resume | Pause | Stop


class Decisions(Record):
    """Applied whole, or not at all if a trial that they name has changed since the view. Then `_decide` runs again.

    An `idle_reason` holds until the next decisions, so repeat it in each. While it holds, no slot is offered, and a
    paused trial may keep its process. The run is over when it has no open trial, and is closed or has an
    `idle_reason`. So a scheduler must resume or stop every paused trial in the end, also once the run is closed.
    """

    actions: list[Action] = []
    fresh: int = 0  # how many of the idle slots get a fresh trial, which pauses at its first save
    idle_reason: str = ""  # why the run wants no further slot before the next event. `status` shows it
    summary: str = ""  # how things stand, also for `status`
    close: Closed | None = None


class Scheduler(msgspec.Struct, omit_defaults=True):
    """A scheduler's fields are its settings. What it must remember goes into its trials' `data`."""

    _name: ClassVar[str]
    _hooks: ClassVar[str] = "tunequeue.schedulers.hooks:TrialHooks"

    def _check(self, options: Mapping[str, Any]) -> None:
        """Raise an OptionError if it cannot work with these further options of the run."""

    def _settings(self) -> "Scheduler":
        """Itself, without any field that JSON cannot hold."""
        return self

    def _decide(self, event: Event, view: View) -> Decisions:
        raise NotImplementedError
