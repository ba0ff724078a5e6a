"""A forked program's exit. Python does all that it would do, but take the template's libraries apart.

That would take longer than all the rest of a warm start. It is done all the same if a library holds something of the
program's that is yet to be finalized, or if a file is still open for writing.
"""

from __future__ import annotations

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

_last = type(sys)(f"{__name__}.last")


def install(recording: Recording, gc: Any, libc: Any) -> None:
    if hasattr(libc, "on_exit"):
        names = [name for name, module in recording.modules.items() if module.is_installed]
        atexit.register(_set_aside, names, gc, libc)  # the first, and so the last to run


def _set_aside(names: list[str], gc: Any, libc: Any) -> None:
    """Python finalizes what only `sys.modules` held, and then empties the modules that are left, the last one first."""
    libraries = [sys.modules.pop(name) for name in names if name in sys.modules]
    vars(_last)["decision"] = _Decision(libraries, gc, libc)
    sys.modules[_last.__name__] = _last


class _Decision:
    def __init__(self, libraries: list[Any], gc: Any, libc: Any) -> None:
        self._libraries, self._gc, self._libc = libraries, gc, libc

    def __del__(self) -> None:
        if any(map(_awaits_finalizing, self._gc.get_objects())) or _is_writing():
            self._take_apart()
        else:
            _kept.append(self._libraries)
            self._libc.fflush(None)
            self._libc.on_exit(self._libc._exit, None)  # with the status, ahead of the native libraries' destructors

    def _take_apart(self) -> None:
        """As Python would have."""
        left = [_weakref.ref(module) for module in self._libraries if issubclass(type(module), type(sys))]
        self._libraries.clear()
        self._gc.unfreeze()
        self._gc.collect()
        for module in filter(None, (reference() for reference in reversed(left))):
            namespace = vars(module)
            for key in sorted(namespace.keys() - {"__builtins__"}, key=lambda key: not str(key).startswith("_")):
                namespace[key] = None


_kept: list[object] = []


def _awaits_finalizing(item: Any) -> bool:
    kind = type(item)
    if not any("__del__" in vars(base) for base in kind.__mro__) or kind is _Decision:
        return False
    if kind.__name__ == "generator":
        return item.gi_frame is not None
    return kind.__name__ != "coroutine" and str(kind.__module__).partition(".")[0] not in _ONLY_CLOSING


def _is_writing() -> bool:
    files = [number for number, path in hazards.open_files() if os.path.isfile(path) and not readings.is_own(number)]
    return any(os.lstat(f"/proc/self/fd/{number}").st_mode & 0o200 for number in files)  # a link has its file's mode
