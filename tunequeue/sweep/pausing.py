"""Pausing a program under a scheduler. It saves by itself, so the trial's checkpoint only marks that it has."""

import fnmatch
import time
from pathlib import Path

from tunequeue.sweep.child import Child
from tunequeue.sweep.record import is_save, last_save
from tunequeue.trial import context

_FIRST_SAVE_SECONDS = 0.5
_SETTLE_SECONDS = 0.25  # from a report to its save, and between the files of one save
# These are written at each step, or kept open, whether the program saves or not. Where in doubt, it is not paused.
_LOGS = ("*log*.txt", "*log*.json", "*.csv", "*.tsv", "*.jsonl", "*.out", "metrics.*", "history.*", "results.*")


def _is_surely_save(name: str) -> bool:
    return is_save(name) and not any(fnmatch.fnmatch(name, pattern) for pattern in _LOGS)


def mark_saved() -> None:
    """Here the trial may be paused or stopped."""
    context.save_checkpoint(str(context.current().directory))


class SaveWatcher:
    """Waits for the save that belongs to the latest report, which may come just before it or after it.

    `folder` is None for a program that saves where we do not see. It is taken to do so around each report.
    """

    def __init__(self, child: Child, folder: Path | None) -> None:
        self._child, self._folder = child, folder
        self._step: int | None = None
        self._reported_at, self._is_awaited = time.time(), False
        self._saves_count_from = self._settle_seconds = 0.0

    def look(self, step: int | None) -> None:
        """`step` is that of the latest report that the program has made since it was started."""
        if step != self._step:
            now = time.time()
            seconds = now - self._reported_at
            # Before its first report, a program also writes its settings and the like.
            self._saves_count_from = now - (
                min(seconds / 2, _FIRST_SAVE_SECONDS) if self._step is None else seconds / 2
            )
            self._settle_seconds = min(seconds / 10, _SETTLE_SECONDS)
            self._step, self._reported_at, self._is_awaited = step, now, True
        if self._is_awaited and self._has_saved():
            # Suspended, it cannot begin another save, or train on while its scheduler decides.
            with self._child.suspended():
                if self._has_saved() and not any(map(self._is_own_save, self._child.files_being_written())):
                    self._is_awaited = False
                    mark_saved()

    def _has_saved(self) -> bool:
        saved_at = last_save(self._folder, _is_surely_save) if self._folder else self._reported_at
        if saved_at is None or saved_at < self._saves_count_from:
            return False
        return time.time() - max(saved_at, self._reported_at) >= self._settle_seconds

    def _is_own_save(self, path: Path) -> bool:
        if not (self._folder and path.is_relative_to(folder := self._folder.resolve())):
            return False
        return all(map(_is_surely_save, path.relative_to(folder).parts))
