"""`tunequeue.Auto`: its settings, and how a run of it begins."""

import numbers
from typing import Any, ClassVar

from tunequeue.errors import OptionError
from tunequeue.policy.demand import left_of_total
from tunequeue.schedulers.auto.plan import Plan
from tunequeue.schedulers.interface import Decisions, Event, Pause, Scheduler, View


class Auto(Scheduler):
    """Choose what to try, what to pause and what to finish, so that the budget ends with the best model it can buy.

    A step is one `trial.report`. `max_steps` is the longest trial's count of them, and is learnt if it is left out.
    `total_steps` is the study's budget, over all its runs. No trial is judged before `min_steps`.
    `sampler` takes the place of `CurveSampler` for this run.
    """

    max_steps: int | None = None
    total_steps: int | None = None
    min_steps: int | None = None
    sampler: Any = None

    _name: ClassVar[str] = "Auto"
    _hooks: ClassVar[str] = "tunequeue.schedulers.auto.hooks:AutoHooks"

    def __post_init__(self) -> None:
        for name in ("max_steps", "total_steps", "min_steps"):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not (isinstance(value, numbers.Integral) and 1 <= int(value) <= 1e12):
                raise OptionError(f"Auto's {name}={value!r:.80} cannot be used. Give a whole number, 1 or more.")
            setattr(self, name, int(value))
        if self.max_steps and self.min_steps and self.min_steps > self.max_steps:
            raise OptionError(f"Auto's min_steps={self.min_steps} is past max_steps={self.max_steps}. Lower it.")
        if self.total_steps and self.total_steps < (one_trial := self.max_steps or self.min_steps or 0):
            raise OptionError(
                f"Auto's total_steps={self.total_steps} cannot finish one trial of {one_trial} steps. It is the budget "
                f"of all trials together: {20 * one_trial} is as much as 20 full trials."
            )

    def _settings(self) -> "Auto":
        return Auto(self.max_steps, self.total_steps, self.min_steps)

    def _decide(self, event: Event, view: View) -> Decisions:
        view = view._replace(trials={n: trial for n, trial in view.trials.items() if trial.scheduler == self._name})
        plan = Plan(view, self.max_steps, self.total_steps, self.min_steps)
        if view.run.version:
            return plan.decide(event.idle_slots)
        # A new run takes up the trials that an earlier one has left. They count towards its trials.
        left = [trial for trial in view.trials.values() if trial.state == "waiting"]
        room = min(len(left) if view.run.n_trials is None else view.run.n_trials, left_of_total(view.run, 0))
        return Decisions([Pause(trial.number) for trial in plan.ladder.by_promise(left)[: max(room, 0)]])
