"""Loading a trial's code ahead of its attempt, in such a way that nobody can tell.

A spare exits before the code does anything that could be seen outside it, or if what the code has read has changed by
the time of its trial. To wait at that point would not do: a folder's name that was free a minute ago may be taken.
"""

import contextlib
import functools
import os
import stat
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

from tunequeue.forkserver.protocol import Channel, NotAhead
from tunequeue.shipping import frozen, source
from tunequeue.util import processes

_CHANGES_A_FILE = ("mkdir", "remove", "rename", "rmdir", "link", "symlink", "truncate", "chmod", "chown", "utime")
_STARTS_A_PROCESS = ("os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "subprocess.Popen")
_EFFECTS = {  # by Python's audit event
    **{f"os.{name}": "changes" for name in _CHANGES_A_FILE},
    **dict.fromkeys(_STARTS_A_PROCESS, "starts a process"),
    **dict.fromkeys(("os.kill", "os.killpg"), "sends a signal"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "syslog.syslog"), "uses the network"),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf"), "locks a file"),
    "open": "writes to",
    "sqlite3.connect": "opens a database",
}
_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = {"stat", *_LISTINGS, *_EFFECTS}
_KERNELS = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")
_PLUMBING = ("tunequeue.store.", "tunequeue.util.", "importlib._bootstrap_external", "_frozen_importlib_external")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_OOM_SCORE = "/proc/self/oom_score_adj"
_stat = os.stat


def _status(path: str) -> object:
    """A folder counts as the same while it exists, whatever trials write to it."""
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return None
    return "folder" if stat.S_ISDIR(found.st_mode) else (found.st_ino, found.st_size, found.st_mtime_ns)


def _listing(path: str) -> object:
    try:
        return _stat(path).st_mtime_ns
    except (OSError, ValueError):
        return None


class Lookout:
    """Watches this process from its creation until `end`."""

    def __init__(self, channel: Channel, scratch: str) -> None:
        self._channel = channel
        self._scratch = {scratch, os.path.realpath(scratch)}
        self._read: dict[tuple[Callable[[str], object], str], object] = {}
        self._undo = contextlib.ExitStack()
        self._watching = True
        self._judging: set[int] = set()  # threads, whose own look at files is not the code's
        with contextlib.suppress(OSError):  # if RAM runs out, the kernel should take a spare and not a trial
            score = os.open(_OOM_SCORE, os.O_RDWR)
            self._undo.callback(os.close, score)
            self._undo.callback(os.pwrite, score, os.read(score, 16), 0)
            os.pwrite(score, b"1000", 0)
        for name in ("stat", "lstat"):  # which raise no audit event
            self._undo.callback(setattr, os, name, getattr(os, name))
            setattr(os, name, self._noting(getattr(os, name)))
        sys.addaudithook(self._hear)

    def _noting(self, look_up: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(look_up)
        def noting(path: object, **options: Any) -> Any:
            self._hear("stat", (path,))
            return look_up(path, **options)

        return noting

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if self._watching and event in _EVENTS and (thread := threading.get_ident()) not in self._judging:
            self._judging.add(thread)
            try:
                self._judge(event, args)
            finally:
                self._judging.remove(thread)

    def _judge(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "stat" or (event == "open" and not args[2] & _WRITING):
            self._note_read(_status, args[0])
        elif event in _LISTINGS:
            self._note_read(_listing, args[0] or ".")
        else:
            what = _EFFECTS[event]
            if what in ("changes", "writes to"):
                path = self._path(args[0])
                if not path or (event == "os.mkdir" and _status(path)):
                    return
                what = f"{what} {path}"
            if place := _users_place():
                self.give_up(f"{place} {what}, which cannot be done ahead of its trial. Move that into the objective")

    def _path(self, given: object) -> str:
        """Nothing for a descriptor, and for a file that is ours or the kernel's."""
        path = os.path.abspath(os.fsdecode(given)) if isinstance(given, str | bytes | os.PathLike) else ""
        is_ours = any(path.startswith(f"{own}/") and not path.startswith(f"{own}/source/") for own in self._scratch)
        return "" if is_ours or path.startswith(_KERNELS) else path

    def _note_read(self, look: Callable[[str], object], given: object) -> None:
        path = self._path(given)
        if path and (look, path) not in self._read and not source.is_library(path) and _users_place():
            self._read[look, path] = look(path)

    def give_up(self, reason: str) -> NoReturn:
        try:
            self._watching = False
            self._channel.send(NotAhead(reason))
        finally:
            os._exit(0)

    def check_loaded(self) -> None:
        if processes.children(os.getpid()):  # multiprocessing's spawn raises no audit event
            self.give_up("its code starts a process on import, which cannot be done ahead of its trial")

    def end(self) -> None:
        """The trial begins. Gives up if the code would now read something else."""
        self._watching = False
        with contextlib.suppress(OSError):
            self._undo.close()
        for (look, path), seen in self._read.items():
            if look(path) != seen and not (frozen.active and frozen.active.overlay.original(path)):
                self.give_up(f"its code reads {path} on import, and that changes while the run goes on")


def _users_place() -> str:
    """The line of the user's code that is being loaded. Nothing if this is our own doing, or a library's import."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if module.startswith(_PLUMBING) or frame.f_code.co_name == "_get_default_tempdir":  # which leaves no file
            return ""
        is_users = not (file.startswith("<frozen") or source.is_library(file))
        if is_users and not file.startswith("<"):
            return f"line {frame.f_lineno} of {os.path.basename(file)}"
        if frame.f_code.co_name == "<module>" and not is_users:
            return ""
        frame = frame.f_back
    return "loading its objective"
