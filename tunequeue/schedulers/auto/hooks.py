"""Auto's part within a trial: it keeps the curve, times the steps, and sees what kind of objective this is."""

import functools
import math
import statistics
import time

import msgspec
import optuna
from optuna.samplers import BaseSampler, TPESampler

from tunequeue.errors import OptionError
from tunequeue.optuna_ext.curve_sampler.sampler import CurveSampler
from tunequeue.schedulers import registry
from tunequeue.schedulers.auto.progress import Progress, progress_of, rungs
from tunequeue.schedulers.auto.scheduler import Auto
from tunequeue.schedulers.hooks import TrialHooks
from tunequeue.schedulers.interface import Scheduler

_UNSAVED_STEPS = 10  # an objective that loads is given this long to show that it also saves
_HOW_TO_SAVE = (
    "Begin it with tunequeue.load_checkpoint(), and call tunequeue.save_checkpoint(...) after each report. "
    "In a sweep file, have the program save in {trial_dir}, and add `resume`."
)


class AutoHooks(TrialHooks):
    @staticmethod
    def sampler(scheduler: Scheduler, of_study: BaseSampler, seed: int, notes: dict[str, str]) -> BaseSampler | None:
        assert isinstance(scheduler, Auto)
        if isinstance(scheduler.sampler, BaseSampler):
            return None if scheduler.sampler is of_study else scheduler.sampler
        if scheduler.sampler is not None:
            raise OptionError(f"Auto's sampler={scheduler.sampler!r:.80} cannot be used. Give an Optuna sampler.")
        if isinstance(of_study, CurveSampler):
            return None
        if type(of_study) is not TPESampler:  # which a study has unless it was given another
            notes["sampler"] = (
                f"Auto draws with its own sampler, and not with the study's {type(of_study).__name__}. "
                "To keep that, give scheduler=tunequeue.Auto(sampler=study.sampler)."
            )
        return CurveSampler(seed)

    def on_start(self) -> None:
        self._earlier = dict(self.study_trials()[self.trial.number].intermediate_values) if self.trial.tries > 1 else {}
        self._reports: dict[int, float] = {}
        self._resumed_at: int | None = None
        self._progress = progress_of(self.trial)
        self._repeated, self._stride = self._progress.repeated, self._progress.stride
        self._saved = self._loaded = self._returned = False
        self._last_chance = 0  # the steps done when it could last be paused or stopped
        self._began, self._first_seconds = time.monotonic(), 0.0
        self._last_report: float | None = None
        self._step_seconds: list[float] = []

    def on_resume(self, step: int) -> None:
        self._reports = {at: value for at, value in sorted(self._earlier.items()) if at <= step}
        self._resumed_at, self._last_chance, self._saved = step, len(self._reports), True
        self._loaded = self._progress.resumable

    @functools.cached_property
    def _auto(self) -> Auto:
        scheduler = self.run.scheduler and registry.from_spec(self.run.scheduler)
        assert isinstance(scheduler, Auto)
        return scheduler

    def steps(self, step: int) -> int:
        return len(self._reports)

    def on_load(self) -> None:
        self._loaded = True

    def can_resume(self) -> bool:
        return self._loaded and (self._saved or len(self._reports) <= _UNSAVED_STEPS)

    def after_report(self, step: int, value: float) -> None:
        now = time.monotonic()
        if self._last_report is not None:
            self._step_seconds.append(now - self._last_report)
        self._first_seconds, self._last_report = self._first_seconds or now - self._began, now
        self._repeated += step in self._earlier
        self._reports.setdefault(step, value)
        if self._resumed_at is not None and step < self._resumed_at:
            self.note(
                "restart",
                "A trial that Auto had paused trained from the start again, which wastes the budget. "
                "Go on from the step that tunequeue.load_checkpoint() returns.",
            )
            self._resumed_at = None
        if len(self._reports) - 1 == (most := self._auto.max_steps):
            self.note(
                "max_steps",
                f"A trial has made more than max_steps={most} reports, so Auto may keep too little of the budget for "
                "finishing the best. Raise max_steps, or leave it out.",
            )
        if not math.isfinite(value):
            raise optuna.TrialPruned(f"it has diverged: it reported {value} at step {step}")

    def after_save(self, step: int) -> None:
        self._saved = True
        self._had_chance()

    def on_should_prune(self) -> None:
        if not self.can_resume():
            self._had_chance()

    def _had_chance(self) -> None:
        if (steps := len(self._reports)) > self._last_chance:
            self._stride, self._last_chance = steps - self._last_chance, steps

    def on_stop(self) -> None:
        if not self.can_resume() and "saving" not in self.run.notes:
            self.note(
                "saving",
                "Auto stops trials that it would rather pause, as the objective does not both load and save a "
                "checkpoint. A paused trial can go on later if it turns out to be among the best, and an "
                f"interrupted one would lose no training. {_HOW_TO_SAVE}",
            )

    def after_return(self) -> None:
        self._returned = True
        if self._last_chance or "stopping" in self.run.notes:
            return
        fault = "neither saves nor asks trial.should_prune()" if self._reports else "never calls trial.report"
        self.note("stopping", f"Auto chooses the parameters, but every trial trains to its end: the objective {fault}.")

    def progress(self, ended: bool) -> str:
        values, sign = list(self._reports.values()), -1 if self.run.maximize else 1
        at_rungs = {rung: sign * values[rung - 1] for rung in rungs(self._auto.min_steps or 1, len(values))}
        steps, stride = len(values), self._stride
        first_seconds = self._first_seconds or self._progress.first_seconds
        if self._returned and not self._last_chance:  # nothing could have cut it short
            steps = stride = steps or self._auto.max_steps or 1
        step_seconds = statistics.fmean(self._step_seconds or [self._progress.step_seconds])
        if self._returned and not values:
            first_seconds = step_seconds = (time.monotonic() - self._began) / steps
        self._last_report = None  # a pause is no part of a step
        progress = Progress(
            steps=steps,
            losses={rung: loss for rung, loss in at_rungs.items() if math.isfinite(loss)},
            repeated=self._repeated,
            stride=stride,
            resumable=self.can_resume(),
            ended=ended,
            first_seconds=first_seconds,
            step_seconds=step_seconds,
        )
        return msgspec.json.encode(progress).decode()
