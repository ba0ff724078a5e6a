"""One attempt at one trial, from its claim to its result."""

import contextlib
import functools
import json
import math
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import optuna
from optuna.trial import TrialState

from tunequeue.errors import Preempted
from tunequeue.forkserver.protocol import Assignment, Channel, Claimed, Reported, Waiting
from tunequeue.model import Attempt
from tunequeue.optuna_ext import advice, exhaustion, private
from tunequeue.optuna_ext.in_trial import RunningTrial, TrialStudy
from tunequeue.optuna_ext.journal import Fence
from tunequeue.optuna_ext.replay import TRIALS_PER_STUDY
from tunequeue.policy.outcomes import Ending
from tunequeue.schedulers.pbt.member import Concluded, Evolution, Unfit, inherit_params
from tunequeue.store import checkpoints, ops
from tunequeue.store.client import Refused, Unavailable
from tunequeue.trial import context, endings, resources
from tunequeue.trial.runtime import RunRuntime
from tunequeue.trial.saving import Saver, last_report_before
from tunequeue.util.text import nearest

_REPORT_INTERVAL = 0.05


class TrialAttempt:
    def __init__(self, runtime: RunRuntime, channel: Channel, study: TrialStudy, assignment: Assignment) -> None:
        self._runtime, self._channel, self._study = runtime, channel, study
        self._attempt = assignment.attempt
        self._hosts, self._cards = runtime.spec.host, self._attempt.cards
        self._last_report, self._advised = 0.0, False
        scheduler = runtime.run.scheduler
        self._evolution = scheduler and Evolution(runtime, channel, self._attempt, scheduler)
        self._resumed_at: tuple[int, float] | None = None
        self.current: context.Current

    def perform(self, objective: Callable[[optuna.Trial], Any], catch: tuple[type, ...]) -> Ending:
        runtime, on_gpu = self._runtime, bool(self._attempt.cards)
        runtime.journal.set_fence(None)
        try:
            if ending := self._begin():
                return ending
            with context.running_as(self, runtime.attempt_scratch(self._attempt)):
                ending = self._train(objective, catch)
            runtime.journal.flush()
        except BaseException as error:
            if self._attempt.number is None:
                return endings.of_preparation(error, runtime, on_gpu)
            ending = endings.of_objective(error, runtime, on_gpu, catch)
        ending.mark, ending.gpu_mib = runtime.journal.mark, resources.peak_gpu_mib()
        return ending

    def _begin(self) -> Ending | None:
        runtime, study, attempt = self._runtime, self._study, self._attempt
        private.forget_cached_trials(study)
        for shared in study._shared:
            shared.refresh()
        with study._lock_for_hooks():
            shortage = exhaustion.shortage(study) if attempt.number is None else None
            claim = ops.claim(runtime.store, attempt, os.urandom(6).hex(), self._hosts, not shortage, self._cards)
            if claim is None:
                return Ending(shortage or "deferred")
            self._claim, attempt.number, checkpoint = claim, claim.number, claim.checkpoint
            self._channel.send(Claimed(claim.number, checkpoint.spent if checkpoint and claim.parent is None else 0))
            runtime.journal.set_fence(Fence(attempt.id, claim.number))
            runtime.storage.trial_id = runtime.run.study * TRIALS_PER_STUDY + claim.number
            if runtime.run.scheduler and claim.parent is not None:
                inherit_params(runtime, runtime.run.scheduler, claim.parent, f"{claim.seed}:{claim.number}")
            self._trial = RunningTrial(study, runtime.storage.trial_id, self)

        if not self._resume(claim):
            return Ending("unreachable_checkpoint")
        self.current = describe(runtime, attempt, claim)
        if attempt.cards and self.current.device == "cpu":
            self._note("torch", f"torch on {runtime.spec.host} is built without CUDA: trials train on the CPU there.")
        seed_generators(claim.seed)
        return None

    def _resume(self, claim: ops.Claim) -> bool:
        """Go back to the checkpoint, or to the start. False if another worker may be able to do better."""
        checkpoint = claim.checkpoint
        found = checkpoint and checkpoints.locate(checkpoint)
        if checkpoint and not found:
            if not self._attempt.need.folder:
                return False
            self._note("checkpoint", f"Trial {claim.number} starts over: no worker can read its checkpoint.")
            checkpoint = None
        if claim.old_code:
            self._note("code", f"Trial {claim.number} was begun with other code, and goes on with this run's.")
        if claim.tries > 1:
            origin = "its checkpoint" if checkpoint else "the start"
            print(f"[tunequeue: attempt {claim.tries}, on {self._runtime.spec.host}, from {origin}]", file=sys.stderr)
        private.hide_reports_after(self._trial, checkpoint.step if checkpoint else -1)
        self._saver = Saver(self._runtime, self._channel, self._attempt, checkpoint if claim.parent is None else None)
        if checkpoint and found:
            step, value = self._resumed_at = last_report_before(found)
            if step > checkpoint.step:  # a later save, which Redis has lost
                optuna.Trial.report(self._trial, value, step)
            if claim.parent is not None:
                self._saver.adopt(checkpoint, found)
                checkpoints.collect(self._runtime.store, self._runtime.run.study)  # that of the trial which we replace
        return True

    def _train(self, objective: Callable[[optuna.Trial], Any], catch: tuple[type, ...]) -> Ending:
        try:
            if self._evolution:
                self._evolution.begin(self._resumed_at)
            value = context.call_objective(objective, self._trial)
            if self._evolution and (text := self._evolution.after_return()):
                self._note("max_steps", text)
        except optuna.TrialPruned:
            return self._tell(None, TrialState.PRUNED)
        except Concluded:
            values = _as_values(self._last()[1], 1)
            return self._tell(values, TrialState.COMPLETE) if values else self._tell(None, TrialState.PRUNED)
        except Unfit as unfit:
            ops.steer(self._runtime.store, self._runtime.run.id, "close", why="failed")
            failure = endings.of_objective(unfit.error.with_traceback(unfit.__traceback__), self._runtime, False, ())
        except BaseException as error:
            failure = endings.of_objective(error, self._runtime, bool(self._attempt.cards), catch)
        else:
            if values := _as_values(value, wanted := len(self._study.directions)):
                return self._tell(values, TrialState.COMPLETE)
            numbers = "a number" if wanted == 1 else f"{wanted} numbers"
            failure = Ending("error", f"the objective returned {value!r:.200}; it must return {numbers}, and no NaN")
        endings.printed(failure)
        if failure.kind in ("error", "caught"):  # after any other, the trial may go on
            self._tell(None, TrialState.FAIL)
        return failure

    def _tell(self, values: list[float] | None, state: TrialState) -> Ending:
        """Let the sampler see the result. The storage leaves it for the worker to commit."""
        storage = self._runtime.storage
        self._study._telling = True
        try:
            told = self._study.tell(self._trial, values, state)
        except ValueError:
            if storage.get_trial(storage.trial_id).state.is_finished():
                raise Preempted("the trial was finished from outside") from None
            raise
        finally:
            self._study._telling = False
        if state == TrialState.PRUNED:  # not the journal's last report, which may be an earlier attempt's
            values = _as_values(self._last()[1], 1)
        return Ending(
            "complete" if state == TrialState.COMPLETE else "pruned",
            values=list(map(json.dumps, values or ())),
            infeasible=any(value > 0 for value in told.constraints.values()),
        )

    def _last(self) -> tuple[int, float]:
        """The last report. That of a child which has made none is its parent's."""
        last = private.last_report(self._trial)
        return self._resumed_at if self._resumed_at and last[0] < self._resumed_at[0] else last

    def reporting(self, step: int) -> None:
        if self._evolution:
            self._evolution.before_report(step)
        self._show_life()

    def decide(self, ask_pruner: Callable[[], bool]) -> bool:
        if self._evolution:  # which takes the pruner's place
            return False
        decision, runtime = ask_pruner(), self._runtime
        if not (self._advised or runtime.journal.offline or "pruner" in runtime.run.notes):
            self._advised, pruner = True, self._study.pruner
            if text := advice.on_pruning(
                pruner, private.completions_awaited(pruner), runtime.journal.replayed.trials()
            ):
                with contextlib.suppress(Unavailable):
                    ops.steer(runtime.store.no_retry(), runtime.run.id, "note", topic="pruner", text=text)
        return decision

    def _show_life(self) -> None:
        if time.monotonic() - self._last_report > _REPORT_INTERVAL:
            self._last_report = time.monotonic()
            self._channel.send(Reported())

    def _note(self, topic: str, text: str) -> None:
        print(f"tunequeue: {text}", file=sys.stderr)
        if topic not in self._runtime.run.notes:
            ops.steer(self._runtime.store, self._runtime.run.id, "note", topic=topic, text=text)

    def note(self, topic: str, text: str) -> None:
        with contextlib.suppress(Unavailable):
            self._note(topic, text)

    def log(self, step: int, metric: str, value: bytes) -> None:
        try:
            with self._runtime.journal.deferring():
                self._runtime.journal.write(value, number=self._attempt.number, curve=f"{step}:{metric}")
        except Refused:
            raise Preempted("the trial was finished from outside") from None
        self._show_life()

    def save(self, state: object, path: Path | None) -> None:
        self._keep(state, path)
        if self._evolution:
            self._check_frozen()
            with self._saver.uncounted():
                self._evolution.after_save(*self._last())

    def _keep(self, state: object, path: Path | None) -> None:
        self._saver.save(state, path, self._last())

    def _check_frozen(self) -> None:
        """Only a note, since a parameter may be missing from some trials by design."""
        if self._runtime.run.scheduler and not self._advised:
            self._advised, params = True, self._trial.params
            for name in sorted(set(self._runtime.run.scheduler.frozen) - params.keys())[:1]:
                self._note("frozen", f"frozen names {name!r}, which a trial has not asked for.{nearest(name, params)}")

    def load(self) -> Any:
        if self._evolution and self._evolution.loaded():
            seed_anew(self._claim)
        return self._saver.load()


def announce_waits(runtime: RunRuntime, study: TrialStudy, channel: Channel, attempt_id: str) -> None:
    """Tell the worker of waits that are not the trial's doing: it shows them, and stops the trial's clocks."""
    runtime.store.on_trouble = lambda reason: channel.send(Waiting(reason))
    for shared in study._shared:
        shared.attempt, shared.on_wait = attempt_id, runtime.store.on_trouble
        shared.meanwhile = runtime.journal.sync


def _as_values(returned: Any, wanted: int) -> list[float]:
    """Nothing, unless the objective returned the right count of numbers."""
    items = returned if isinstance(returned, Sequence) else [returned]
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if len(items) == wanted and not any(map(math.isnan, items)):
            return list(map(float, items))
    return []


def describe(runtime: RunRuntime, attempt: Attempt, claim: ops.Claim) -> context.Current:
    directory, device = functools.partial(runtime.outputs, claim.number), resources.device(attempt)
    place = attempt.index, attempt.rank.local if attempt.rank else 0, runtime.run.processes
    return context.Current(device, attempt.cards, claim.tries, claim.seed, runtime.data, directory, *place)


def seed_anew(claim: ops.Claim) -> None:
    """Else a member of a population would draw the same batches in each of its turns, and a child its parent's."""
    if claim.checkpoint:
        seed_generators(random.Random(f"{claim.seed}:{claim.number}:{claim.checkpoint.step}").getrandbits(28))


def seed_generators(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
