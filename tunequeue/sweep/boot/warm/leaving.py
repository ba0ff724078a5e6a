"""A forked program's exit. Python does all that it would do, but take the template's libraries apart.

That would take longer than all the rest of a warm start. So what they hold of the program's is finalized where it lies,
and they are taken apart only if a file is still open for writing.
"""

from __future__ import annotations

import _thread
import _weakref
import atexit
import os
import sys

from .. import readings
from . import hazards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .recording import Recording

# Their finalizers do no more than the end of the process does, unless a file is open for writing.
_ONLY_CLOSING = ("_io", "socket", "ssl", "subprocess", "asyncio", "_asyncio")
_CODE = (type, type(sys), type(lambda: None))  # through these, anything leads to everything

_last = type(sys)(f"{__name__}.last")
_kept: list[object] = []


def install(recording: Recording, gc: Any, ctypes: Any, libc: Any) -> None:
    if hasattr(libc, "on_exit"):
        names = [name for name, module in recording.modules.items() if module.is_installed]
        finalize = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))
        atexit.register(_set_aside, names, gc, libc, finalize)  # the first, and so the last to run


def _set_aside(names: list[str], gc: Any, libc: Any, finalize: Any) -> None:
    """Python finalizes what only `sys.modules` held, and then empties the modules that are left, the last one first."""
    libraries = [sys.modules.pop(name) for name in names if name in sys.modules]
    vars(_last)["ending"] = _Ending(libraries, gc, libc, finalize)
    sys.modules[_last.__name__] = _last


class _Ending:
    def __init__(self, libraries: list[Any], gc: Any, libc: Any, finalize: Any) -> None:
        self._libraries, self._gc, self._libc, self._finalize = libraries, gc, libc, finalize
        self._in_use = _held_by_daemon_threads(gc)  # which Python never finalizes
        _kept.append(self._in_use)

    def __del__(self) -> None:
        if _is_writing():
            self._take_apart()
            return
        for item in self._gc.get_objects():  # the template's are frozen, and not among them
            if _awaits_finalizing(item) and id(item) not in self._in_use:
                self._finalize(item)  # as the collector does, and never twice
        _kept.append(self._libraries)
        self._libc.fflush(None)
        self._libc.on_exit(self._libc._exit, None)  # with the status, ahead of the native libraries' destructors

    def _take_apart(self) -> None:
        """As Python would have. A finalizer of the template's may then miss its globals, and must not say so."""
        sys.unraisablehook = id
        left = [_weakref.ref(module) for module in self._libraries if issubclass(type(module), type(sys))]
        self._libraries.clear()
        self._gc.unfreeze()
        self._gc.collect()
        for module in filter(None, (reference() for reference in reversed(left))):
            namespace = vars(module)
            for key in sorted(namespace.keys() - {"__builtins__"}, key=lambda key: not str(key).startswith("_")):
                namespace[key] = None


def _held_by_daemon_threads(gc: Any) -> dict[int, object]:
    """By id: their variables' values, and all that those hold."""
    pending: list[object] = []
    frame: Any
    for thread, frame in sys._current_frames().items():
        while frame and thread != _thread.get_ident():
            pending += frame.f_locals.values()
            frame = frame.f_back
    held = {}
    while pending:
        item = pending.pop()
        if id(item) not in held and gc.is_tracked(item) and not issubclass(type(item), _CODE):
            held[id(item)] = item
            pending += gc.get_referents(item)
    return held


def _awaits_finalizing(item: Any) -> bool:
    kind = type(item)
    if not any("__del__" in vars(base) for base in kind.__mro__) or kind is _Ending:
        return False
    if kind.__name__ == "generator":
        return not item.gi_running
    return kind.__name__ != "coroutine" and str(kind.__module__).partition(".")[0] not in _ONLY_CLOSING


def _is_writing() -> bool:
    files = [number for number, path in hazards.open_files() if os.path.isfile(path) and not readings.is_own(number)]
    return any(os.lstat(f"/proc/self/fd/{number}").st_mode & 0o200 for number in files)  # a link has its file's mode
