"""A running trial's checkpoints."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from tunequeue.errors import Preempted, ShippingError
from tunequeue.forkserver.protocol import Channel, Waiting
from tunequeue.model import Attempt, Checkpoint, Location
from tunequeue.shipping import checkpoint_files
from tunequeue.store import artifacts, checkpoints, ops
from tunequeue.store.client import outage_seconds
from tunequeue.trial.runtime import RunRuntime
from tunequeue.util.text import slug

T = TypeVar("T")
_Write = Callable[[IO[bytes]], checkpoint_files.CheckpointKind]
_RETRY_SECONDS = 1


def last_report_before(location: Location) -> tuple[int, float]:
    """A checkpoint's name holds its step and value, as Redis may lose the record of both."""
    _, step, value = location.path.rsplit("_", 2)
    return int(step), float(value)


class Saver:
    def __init__(self, runtime: RunRuntime, channel: Channel, attempt: Attempt, latest: Checkpoint | None) -> None:
        self._runtime, self._channel, self._attempt, self._latest = runtime, channel, attempt, latest
        self._counted_from = time.monotonic() - (latest.spent if latest else 0)
        self._scratch = runtime.attempt_scratch(attempt)
        self._saves = time.time_ns()  # names rise, also if the same attempt is started twice

    def save(self, state: object, path: Path | None, last_report: tuple[int, float]) -> None:
        def write(file: IO[bytes]) -> checkpoint_files.CheckpointKind:
            return checkpoint_files.write_path(file, path) if path else checkpoint_files.write_object(file, state)

        self._keep(write, last_report)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For a wait that is not the trial's doing, and so no part of the time that its checkpoints record."""
        began = time.monotonic()
        yield
        self._counted_from += time.monotonic() - began

    def adopt(self, other: Checkpoint, location: Location) -> None:
        """Make a copy of another trial's checkpoint our own."""

        def write(file: IO[bytes]) -> checkpoint_files.CheckpointKind:
            with artifacts.open_bytes(self._runtime.store, self._runtime.run.study, location) as source:
                shutil.copyfileobj(source, file, 2**22)
            return other.kind

        self._keep(write, last_report_before(location))

    def _keep(self, write: _Write, last_report: tuple[int, float]) -> None:
        self._runtime.journal.sync()  # the reports up to here stand, and so must not be left unsent
        if self._patiently(lambda: self._save(write, *last_report)):
            raise Preempted("the trial gives up its slot here, and goes on later")

    def _save(self, write: _Write, step: int, value: float) -> bool:
        run, study = self._runtime.run, self._runtime.study
        self._saves += 1
        own_name = f"{self._attempt.id}-{self._saves}_{step}_{value!r}"
        name = f"checkpoints/{slug(study.name)}-{study.uid}/{self._attempt.number}/{own_name}"
        folder = artifacts.find_folder(run.folder)
        if run.artifacts:
            location = Location("url", f"{run.artifacts}/{name}")
        else:
            location = Location("folder", name, run.folder) if folder else Location("redis", name)
        # Written beside its place where that is a disk: /tmp is often small, or is memory.
        target = artifacts.local_path(location) or self._scratch / "checkpoint"
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(f"{target}{artifacts.PARTIAL}")
        try:
            with draft.open("wb") as file:
                kind = write(file)
            location = self._settle_place(location, draft.stat().st_size)
            checkpoint = Checkpoint(location, kind, step, time.monotonic() - self._counted_from)
            mark = self._runtime.journal.mark
            preempt = checkpoints.commit(self._runtime.store, run, self._attempt, checkpoint, draft, self._latest, mark)
        finally:
            draft.unlink(missing_ok=True)
        self._latest = checkpoint
        return preempt

    def _settle_place(self, location: Location, size: int) -> Location:
        fits = size <= artifacts.MOST_IN_REDIS
        if location.place == "redis" and not fits:
            raise ShippingError(
                f"This checkpoint of {size / 1e6:,.0f} MB is too large for Redis (64 MB), and this host does not "
                "share the script's folder. Give artifacts= a place that all hosts reach, such as an S3 URL."
            )
        may_move = location.place == "folder" and fits and not self._runtime.run.owner
        if may_move and ops.current_record(self._runtime.store, self._runtime.run).unshared:
            return Location("redis", location.path)  # the trial may go on where the folder is not seen
        return location

    def open(self) -> tuple[checkpoint_files.CheckpointKind, IO[bytes]] | None:
        if not (latest := self._latest):
            return None
        store, study = self._runtime.store, self._runtime.run.study
        return latest.kind, self._patiently(
            lambda: artifacts.open_bytes(store, study, checkpoints.locate(latest) or latest.location)
        )

    def load(self) -> Any:
        return self._patiently(self._load)

    def _load(self) -> Any:
        if not (opened := self.open()):
            return None
        self._scratch.mkdir(exist_ok=True)
        with opened[1] as file:
            return checkpoint_files.read(file, opened[0], lambda: Path(tempfile.mkdtemp(dir=self._scratch)))

    def _patiently(self, action: Callable[[], T]) -> T:
        """A full disk, or a store that does not answer, holds the run and fails no trial."""
        deadline, held = time.monotonic() + outage_seconds(), False
        try:
            while True:
                try:
                    return action()
                except Exception as error:
                    if not (trouble := _passing_trouble(error)):
                        raise
                    if time.monotonic() > deadline:
                        raise Preempted(trouble) from error
                    if not held:
                        print(f"tunequeue: {trouble}. Waiting for it.", file=sys.stderr)
                        self._channel.send(Waiting(trouble, holds_run=True))
                    held = True
                with self.uncounted():
                    time.sleep(_RETRY_SECONDS)
        finally:
            if held:
                self._channel.send(Waiting(""))


def _passing_trouble(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk for checkpoints is full ({os.strerror(error.errno)}); make room there"
    # Each fsspec filesystem raises its own client's errors, which share nothing but their names.
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if "Connect" in names or "Timeout" in names:
        return f"the store for checkpoints does not answer ({type(error).__name__})"
    return ""
