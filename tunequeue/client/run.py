"""The handle on a submitted run."""

import asyncio
import dataclasses
from collections.abc import Generator
from typing import Any

from tunequeue.client.status import RunState, Status, goal, run_state
from tunequeue.client.wait import RunHandle, Waiter
from tunequeue.store import ops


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
    """What `Study.submit` returns. The run goes on without its caller; giving up a wait never stops it."""

    def __init__(self, handle: RunHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<tunequeue.Run of {self._handle.record.study_name!r}>"

    def status(self) -> RunStatus:
        handle = self._handle
        status = Status(handle.store)
        live = next((run for run in status.pool.runs if run.id == handle.record.id), None)
        run = live or ops.current_record(handle.store, handle.record)
        view, total, before = status.run(run), goal(run), handle.finished_before
        total = None if total is None else total + before
        return RunStatus(run_state(run), run.finished + before, total, view["running"], view["waiting"], view["reason"])

    def pause(self) -> None:
        """Start no trial until `resume`. Running ones give up their slots at their next save."""
        ops.steer(self._handle.store, self._handle.record.id, "pause")

    def resume(self) -> None:
        ops.steer(self._handle.store, self._handle.record.id, "resume")

    def stop(self, trial: int | None = None) -> None:
        """End the run now, or only the trial with this number. Stopped trials become PRUNED."""
        if trial is None:
            ops.steer(self._handle.store, self._handle.record.id, "stop")
        else:
            ops.stop_trial(self._handle.store, self._handle.record.study, trial)

    def wait(self, timeout: float | None = None) -> None:
        """Return when the run has ended. Raises TimeoutError after `timeout` seconds, and a failed run's error."""
        Waiter(self._handle, timeout).until_over()

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_in_thread().__await__()

    async def _wait_in_thread(self) -> None:
        wait = Waiter(self._handle)
        try:
            await asyncio.to_thread(wait.until_over)
        finally:
            wait.deadline = 0  # ends the thread, if this task was cancelled
