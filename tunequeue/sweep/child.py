"""A sweep's program as a child of its trial: its output, and its end."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from tunequeue.errors import TrialError
from tunequeue.sweep import boot
from tunequeue.trial import context
from tunequeue.util.descriptors import readable

_POLL_SECONDS = 0.05
_NOTES_SECONDS = 1
_PIPE_BYTES = 2**20  # one read of this size empties any pipe


class Child:
    """Within `with`, it runs. If the trial is killed, the chain of subreapers ends the program too."""

    def __init__(self, argv: list[str], environment: dict[str, str], hooks: Mapping[str, object]) -> None:
        """`hooks` names the modules of `boot` that each of the program's Pythons installs, with their settings."""
        self._settings = str(context.temporary_folder() / "boot")
        # A debugger needs the terminal, which only the foreground's process group may read.
        apart: dict[str, Any] = {} if context.debugging else {"stdin": subprocess.DEVNULL, "process_group": 0}
        environment = boot.environment(
            {**hooks, "for_pdb": None} if context.debugging else hooks, self._settings, environment
        )
        self._pipe, writer = os.pipe()
        try:
            self.process = subprocess.Popen(argv, stdout=writer, stderr=writer, env=environment, **apart)
        except OSError as error:
            os.close(self._pipe)
            raise TrialError(
                f"{argv[0]!r} cannot be started: {error.strerror}. Install it on the worker, or correct the command."
            ) from None
        finally:
            os.close(writer)
        self._open = True
        self._notes_passed, self._notes_read = 0, time.monotonic()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._signal_group(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        os.close(self._pipe)
        self._pass_on_notes()

    def has_hooks(self) -> bool:
        """Whether one of the program's Pythons has installed them."""
        return boot.has_started(self._settings)

    def _pass_on_notes(self) -> None:
        notes = boot.notes(self._settings)
        for text in notes[self._notes_passed :]:
            context.note(text, text)
        self._notes_passed, self._notes_read = len(notes), time.monotonic()

    def output(self) -> Iterator[bytes]:
        """Until the program exits, though something that it started may still hold the pipe. Silence is b""."""
        running = True
        while running:
            running = self.process.poll() is None
            if time.monotonic() - self._notes_read > _NOTES_SECONDS:
                self._pass_on_notes()
            yield self._read(_POLL_SECONDS if running else 0)

    def stop(self, grace: float) -> Iterator[bytes]:
        """The program hears first, as it may need its data loaders to save. A shell passes nothing on.

        Yields its output meanwhile.
        """
        deadline = time.monotonic() + grace
        self.process.terminate()
        while self.process.poll() is None and time.monotonic() < deadline:
            yield self._read(_POLL_SECONDS)
        self._signal_group(signal.SIGTERM)
        while self._open and time.monotonic() < deadline:
            yield self._read(_POLL_SECONDS)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self._signal_group(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_group(signal.SIGCONT)

    def files_being_written(self) -> Iterator[Path]:
        """Those that the program or its children have open to write anew. A log is appended to."""
        with contextlib.suppress(psutil.Error):
            for process in [program := psutil.Process(self.process.pid), *program.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    yield from (Path(file.path) for file in process.open_files() if file.mode in ("w", "r+"))

    def _read(self, seconds: float) -> bytes:
        """What comes is copied to the trial's log."""
        if not self._open:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
            return b""
        if not readable([self._pipe], seconds):
            return b""
        data = os.read(self._pipe, _PIPE_BYTES)
        self._open = bool(data)
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return data

    def _signal_group(self, which: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, which)


def die_of(number: int) -> None:
    """End this process as the program ended, so that its worker judges a crash or a batch system's signal as such."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
