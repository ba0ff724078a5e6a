"""A run as its caller sees it: waiting for it, showing it and steering it."""

import asyncio
import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from optuna.trial import FrozenTrial

from tunequeue.errors import PoolError, TunequeueError
from tunequeue.policy import records
from tunequeue.policy.demand import serves
from tunequeue.progress import Progress
from tunequeue.shipping import exceptions
from tunequeue.status import RunState, Status, goal, run_state
from tunequeue.store import checkpoints, ledger, upkeep
from tunequeue.store.link import Link, Unavailable
from tunequeue.store.replica import TRIALS_PER_STUDY
from tunequeue.submission import Submission
from tunequeue.trial.shared_study import SharedStudy

Callback = Callable[[Any, FrozenTrial], object]

_POLL_SECONDS = 0.25
_BEAT_SECONDS = 1
_HOPELESS_SECONDS = 60  # once trials have run, a GPU that is set aside may well come back
_SAVE_GRACE, _WIND_DOWN_SECONDS = 10, 20


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """A run at one instant."""

    state: RunState
    finished: int
    goal: int | None  # the trials it will have finished in the end, if that is known
    running: list[int]
    waiting: list[int]  # interrupted trials that wait to go on
    reason: str  # why no more are running


class Run:
    """One `submit` call. It goes on without its caller; giving up a wait never stops it."""

    def __init__(self, study: SharedStudy, record: records.Run, submission: Submission | None = None) -> None:
        self._study, self._link = study, study._link
        self._record, self._submission = record, submission
        self._finished_before = 0  # under earlier ids
        self._hopeless_since: float | None = None

    def __repr__(self) -> str:
        return f"<tunequeue.Run of {self._record.study_name!r}>"

    def status(self) -> RunStatus:
        status = Status(self._link)
        watched = ledger.watch(self._link, self._record, seen=2**31)
        run = watched.run if watched else self._record
        view, total, before = status.run(run), goal(run), self._finished_before
        total = None if total is None else total + before
        return RunStatus(run_state(run), run.finished + before, total, view["running"], view["waiting"], view["reason"])

    def pause(self) -> None:
        """Start no trial until `resume`. Running ones give up their slots at their next save."""
        ledger.steer(self._link, self._record.id, "pause")

    def resume(self) -> None:
        ledger.steer(self._link, self._record.id, "resume")

    def stop(self, trial: int | None = None) -> None:
        """End the run now, or only the trial with this number. Stopped trials become PRUNED."""
        if trial is None:
            ledger.steer(self._link, self._record.id, "stop")
        else:
            ledger.stop_trial(self._link, self._record.study, trial)

    def wait(self, timeout: float | None = None) -> None:
        """Return when the run has ended. Raises TimeoutError after `timeout` seconds, and a failed run's error."""
        self._follow(None, (), _deadline(timeout), threading.Event())

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_in_thread().__await__()

    async def _wait_in_thread(self) -> None:
        given_up = threading.Event()
        try:
            await asyncio.to_thread(self._follow, None, (), _deadline(None), given_up)
        finally:
            given_up.set()

    def _attend(self, progress: Progress, callbacks: Sequence[Callback]) -> None:
        """Wait as `optimize` does: the run ends if the wait does."""
        try:
            with self._beating():
                self._follow(progress, callbacks, _deadline(None), threading.Event())
        except BaseException as error:
            with contextlib.suppress(Unavailable, KeyError):
                self._interrupt(progress, patient=isinstance(error, KeyboardInterrupt))
            raise

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        """In a thread, so that a slow callback does not make the caller look dead."""
        done, link = threading.Event(), self._link.hurried()

        def beat() -> None:
            while not done.wait(_BEAT_SECONDS):
                with contextlib.suppress(TunequeueError):
                    link.call("caller_beat", run=self._record.id)

        threading.Thread(target=beat, daemon=True, name="tunequeue-caller").start()
        try:
            yield
        finally:
            done.set()

    def _interrupt(self, progress: Progress, patient: bool) -> None:
        link = self._link.hurried()
        ledger.steer(link, self._record.id, "interrupt", grace=_SAVE_GRACE if patient else 0)
        try:
            if (
                any(attempt.run == self._record.id and attempt.saves for attempt in ledger.snapshot(link).attempts)
                and patient
            ):
                progress.say(f"Trials get {_SAVE_GRACE} s to reach their next save. Interrupt again not to wait.")
            self._await_end(link)
        except KeyboardInterrupt:
            ledger.steer(link, self._record.id, "interrupt", grace=0)
            raise
        if patient:
            progress.say("Interrupted. The next run of this study takes up its unfinished trials.")

    def _await_end(self, link: Link) -> None:
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        with link.listening(f"run:{self._record.id}") as wait:
            while time.monotonic() < deadline:
                watched = ledger.watch(link, self._record, seen=2**31)
                if watched is None or watched.run.ended:
                    return
                if not wait(_POLL_SECONDS):
                    upkeep.tidy_pool(link)

    def _follow(
        self, progress: Progress | None, callbacks: Sequence[Callback], deadline: float, given_up: threading.Event
    ) -> None:
        told: set[int] = set()
        while (run := self._follow_one(progress, callbacks, told, deadline, given_up)) is None or (
            run.closed == "interrupted" and self._submission
        ):
            if self._submission is None:
                raise PoolError("Redis has lost this run. Submit it again.")
            # We are alive, so it was ended in error: Redis lost it, or this process was suspended for long.
            self._finished_before += run.finished if run else 0
            self._record = self._submission.send(self._finished_before)
        if run.ended:
            checkpoints.collect(self._link, run.study)
            for shared in (self._study._sampler, self._study._pruner):
                shared.catch_up()
        if progress:
            progress.finish(run, self._finished_before)
        if run.closed == "failed" or run.paused == "failures":
            ending = ledger.latest_failure(self._link, run)
            error = exceptions.unpack(ending.error, f"A trial failed: {ending.message}", ending.traceback)
            why = (
                "All of the run's trials failed"
                if run.finished < run.max_failures
                else f"{run.max_failures} trials failed in a row"
            )
            error.add_note(f"{why}{', so it is paused' if run.paused else ''}. `tunequeue logs` shows their output.")
            raise error

    def _follow_one(
        self,
        progress: Progress | None,
        callbacks: Sequence[Callback],
        told: set[int],
        deadline: float,
        given_up: threading.Event,
    ) -> records.Run | None:
        seen, looked = 0, 0.0
        link = self._link if deadline == float("inf") else self._link.hurried()
        with link.listening(f"run:{self._record.id}") as wait:
            while True:
                with contextlib.suppress(*(() if link.patient else (Unavailable,))):
                    if (watched := ledger.watch(link, self._record, seen)) is None:
                        return None
                    run = watched.run
                    if run.finished != seen + len(watched.finished) or (run.ended and seen):
                        seen = 0  # Redis may have lost some, and found others since
                        watched = ledger.watch(link, self._record) or watched
                        run = watched.run
                    seen += len(watched.finished)
                    if progress:
                        self._tell(progress, callbacks, [n for n in watched.finished if n not in told], told)
                    if run.gated and run.acknowledged != seen:
                        ledger.steer(link, run.id, "acknowledge", count=seen)
                    if run.ended or run.paused == "failures":
                        return run
                    if time.monotonic() - looked > _POLL_SECONDS:
                        looked = time.monotonic()
                        self._look_around(link, run, progress)
                if given_up.is_set() or time.monotonic() >= deadline:
                    raise TimeoutError(f"The run of {self._record.study_name!r} has not ended yet, and goes on.")
                wait(min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))

    def _tell(self, progress: Progress, callbacks: Sequence[Callback], numbers: list[int], told: set[int]) -> None:
        for number in numbers:
            told.add(number)
            trial = self._study._storage.get_trial(self._record.study * TRIALS_PER_STUDY + number)
            progress.trial_finished(trial)
            for callback in callbacks:
                callback(self._study, copy.deepcopy(trial))

    def _look_around(self, link: Link, run: records.Run, progress: Progress | None) -> None:
        if self._submission and self._submission.worker:
            self._submission.worker.ensure()
        status = Status(link)
        if not status.trouble:
            upkeep.tidy_pool(link, status.pool)
        if progress:
            progress.update(status, run, self._finished_before)

        wait = status.wait(run.id)
        declines = [worker.declined.get(run.id) for worker in status.pool.workers if serves(worker, run)]
        at_fault = bool(declines) and all(decline and decline.hopeless for decline in declines)
        if run.attempts or not (at_fault or (wait.hopeless and run.owner)):
            self._hopeless_since = None
            return
        self._hopeless_since = self._hopeless_since or time.monotonic()
        if at_fault or time.monotonic() - self._hopeless_since > _HOPELESS_SECONDS or not run.finished:
            ledger.steer(link, run.id, "interrupt", grace=0)
            self._submission = None
            if at_fault and (decline := declines[0]):
                error = exceptions.unpack(decline.error, decline.reason, decline.traceback)
                error.add_note("This was raised on the workers before any trial began, so none was spent.")
                raise error
            raise PoolError(f"This machine cannot run the trials: {wait.reason}.")


def _deadline(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout
