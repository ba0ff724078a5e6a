"""In a program: telling its template which libraries it imports, and under which conditions."""

from __future__ import annotations

import os
import sys

from .. import _guarded, find_with_others, gpus, is_finding, readings
from ..frozen import Replacement
from . import (
    SEEN,
    STEPS,
    append,
    frames,
    hidden,
    is_installed,
    is_library,
    is_ours,
    library_settings,
    places,
    watch_arguments,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_PLUMBING = ("os", "collections.abc", "_collections_abc")

written: dict[str, str | None] = {}  # the variables that the program has set or deleted


def _within_library() -> bool:
    """Whether the innermost module that is being imported is a library's."""
    loading = next((frame for frame in frames() if frame.f_code.co_name == "_load_unlocked"), None)
    return bool(loading and is_library(loading.f_locals["spec"]))


def _is_being_imported(name: str) -> bool:
    """False if the program only asks whether there is such a module."""
    finding = next((frame for frame in frames() if frame.f_code.co_name == "_find_and_load_unlocked"), None)
    return bool(finding and finding.f_locals["name"] == name)


def _is_literal(value: str | None) -> bool:
    """Whether the code that is setting a variable through `os.environ` spells out its value."""
    outside = [(frame, frame.f_globals.get("__name__")) for frame in frames() if not is_ours(frame)]
    writer = next((frame for frame, name in outside if name not in _PLUMBING), None)
    if not writer or outside[0][1] != "os":
        return False
    held = [item for entry in writer.f_code.co_consts for item in (entry if type(entry) is tuple else [entry])]
    constants = [item for item in held if type(item) in (str, int)]
    named = [item for item in writer.f_globals.values() if type(item) is int]  # as in `THREADS = 4`
    return value is None or value in constants or value in [str(item) for item in named if item in constants]


def _own_modules() -> list[str]:
    """The top-level names that stand for no library: the project's modules, and whatever it has put there."""
    tops = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in tops.items()}
    return [name for name, spec in specs.items() if not (spec and spec.name == name and is_library(spec))]


class Reporter:
    """A finder that finds what the others would."""

    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._has_arguments, self._argv = False, sys.argv
        self._unsent: list[dict[str, Any]] = []  # the standard library alone is not worth a template
        self._literal: dict[str, str | None] = {}  # variables that every trial sets like this
        self._unsure: dict[str, list[str | None]] = {}  # those that another may set otherwise, with the value replaced

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        os.putenv, os.unsetenv = Replacement(os, "putenv", self._set), Replacement(os, "unsetenv", self._set)
        watch_arguments(lambda: setattr(self, "_has_arguments", True))

    def _is_late(self) -> bool:
        return self._has_arguments or readings.has_started

    def _set(self, real: Callable[..., None], /, *arguments: Any) -> None:
        real(*arguments)
        name, value = os.fsdecode(arguments[0]), os.fsdecode(arguments[1]) if arguments[1:] else None
        before = os.environ.get(name)  # which changes after this call
        if _within_library():
            if name in written:
                written[name] = value
        elif name == gpus.VISIBLE and value == before:  # the trial is held to its GPUs
            return
        elif name in self._unsure and self._unsure[name] == [value]:  # it was only changed for a while
            del self._unsure[name], written[name]
        else:
            written[name] = value
            if not self._is_late() and _is_literal(value):
                self._literal[name] = value
            else:
                self._unsure.setdefault(name, [] if value == before else [before])

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in hidden or os.getpid() != self._pid or is_finding(self, name):
            return None
        if _within_library() or not _is_being_imported(name):
            return None
        spec = find_with_others(self, name, path, target)
        if spec and is_library(spec):
            _guarded("warm starts", self._report, name, spec)
        return spec

    def _report(self, name: str, spec: ModuleSpec) -> None:
        step = {
            "name": name,
            "installed": any(map(is_installed, places(spec))),
            "late": self._is_late(),
            "variables": dict(self._literal),
            "unsure": set(self._unsure),
            "path": [str(entry) for entry in sys.path],
            "script": str(self._argv[0]) if self._argv else "",
            "own": _own_modules(),
            "settings": library_settings(name),
        }
        self._unsent.append(step)
        while step["installed"] and self._unsent:
            first = self._unsent.pop(0)
            try:
                os.mkdir(os.path.join(self._folder, SEEN, first["name"]))
            except OSError:  # another trial has reported it
                continue
            append(self._folder, STEPS, first)
