"""What an objective can call. Outside a tunequeue trial, each does the harmless thing."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

from tunequeue.errors import OptionError
from tunequeue.util.text import storable

_NOTHING: Any = object()
_LONGEST_NAME = 1000


@dataclasses.dataclass(frozen=True)
class Current:
    """Where and how this trial is running."""

    device: str
    gpus: list[str]
    attempt: int
    seed: int
    data: Any
    _make_directory: Callable[[], Path] = dataclasses.field(repr=False)
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def directory(self) -> Path:
        """This trial's own folder for outputs, made when it is first asked for."""
        return self._make_directory()


class Running(Protocol):
    current: Current

    def log(self, step: int, metric: str, value: bytes) -> None: ...
    def save(self, state: object, path: Path | None) -> None: ...
    def load(self) -> Any: ...
    def note(self, topic: str, text: str) -> None: ...


running: Running | None = None
in_trial_process = False
debugging = False  # under `rerun --pdb`
_scratch: Path | None = None
_temporary_folders: list[Path] = []


class FoldersDeleted(Exception):
    """A cleaner has taken an attempt's temporary folders. A program's readings went there, so its result is unsure."""


@contextlib.contextmanager
def running_as(attempt: Running, scratch: Path) -> Iterator[None]:
    from tunequeue.shipping import frozen  # here, so that importing tunequeue stays quick

    global running, _scratch
    running, _scratch = attempt, scratch
    try:
        with frozen.attempt(scratch, note):
            yield
        if not all(folder.exists() for folder in _temporary_folders):
            raise FoldersDeleted
    finally:
        _temporary_folders.clear()
        running = _scratch = None
        shutil.rmtree(scratch, ignore_errors=True)


def temporary_folder() -> Path:
    """A new folder that is deleted when the attempt ends."""
    parent = _scratch or _spare_directory()
    parent.mkdir(parents=True, exist_ok=True)
    _temporary_folders.append(Path(tempfile.mkdtemp(dir=parent)))
    return _temporary_folders[-1]


def note(topic: str, text: str) -> None:
    """Tell the user something. It goes to the trial's log, and the run says the first note of each topic."""
    if running:
        running.note(topic, text)


def call_objective(objective: Callable[[Any], Any], trial: object) -> Any:
    """A child that the objective forked exits here, and does not go on as if it were the trial."""
    pid, status = os.getpid(), 1
    try:
        value, status = objective(trial), 0
        return value
    except SystemExit as error:
        status = 1 if isinstance(error.code, str) else error.code or 0
        raise
    finally:
        if os.getpid() != pid:
            os._exit(status)


@functools.cache
def _spare_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="tunequeue-trial-"))


def current() -> Current:
    """The running trial's device, GPUs, attempt, seed, `setup` result and folder."""
    if running:
        return running.current
    torch = sys.modules.get("torch")
    return Current("cuda" if torch and torch.cuda.is_available() else "cpu", [], 1, 0, None, _spare_directory)


def log(step: int, **metrics: SupportsFloat) -> None:
    """Record further curves beside the one that `trial.report` prunes by."""
    try:
        step, values = int(step), {name: float(value) for name, value in metrics.items()}
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise OptionError(f"tunequeue.log takes a whole step and a single number for each metric: {error}") from None
    for name in values:
        if storable(name, _LONGEST_NAME) != name:
            raise OptionError(f"A metric's name is Unicode text of up to {_LONGEST_NAME:,} letters, not {name!a:.60}.")
    for name, value in values.items() if running else ():
        running.log(step, name, json.dumps(value).encode())  # type: ignore[union-attr]


def save_checkpoint(state: object = _NOTHING, *, path: str | os.PathLike[str] | None = None) -> None:
    """Keep a picklable object, or a file or folder, for this trial to go on from if it is interrupted.

    This is also where a trial gives up its GPU when asked to, by raising a `BaseException`.
    """
    if (state is _NOTHING) == (path is None):
        raise OptionError("save_checkpoint takes either an object or path=, and not both.")
    if running:
        running.save(state, None if path is None else Path(path))


def load_checkpoint() -> Any:
    """What this trial last saved, with tensors on the CPU, or the path of a copy of it; None at first."""
    return running.load() if running else None
