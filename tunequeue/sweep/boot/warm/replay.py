"""In a forked program: the template's modules are hidden, and each comes back when the program imports it."""

from __future__ import annotations

import os
import sys
import warnings

from .. import find_with_others, is_finding
from . import GAVE_UP, RETIRED, append, hidden, places
from .reporting import written
from .step import MISSING, import_lists

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

    from .recording import Recording
    from .step import Step

_SIGKILL = 9


class Replay:
    """A finder. It makes each import that a module made, in the same order, and does what else was kept of it."""

    def __init__(self, recording: Recording, folder: str) -> None:
        self._modules, self._folder, self._program = recording.modules, folder, os.getpid()
        self._steps_left = set(recording.steps)
        self._steps = recording.steps

    def install(self, base: dict[str, Any], lists: list[list[Any]]) -> None:
        """Go back to the modules and the `import_lists` that the interpreter began with."""
        hidden.update(sys.modules)
        for step in reversed(self._steps):
            for namespace, key, old, new in step.patches:
                _replace(namespace, key, new, old)
        for name, module in self._modules.items():
            parent, _, child = name.rpartition(".")
            if not module.within_parent and parent in hidden and name in hidden:
                _replace(vars(hidden[parent]), child, hidden[name], MISSING)
        sys.modules.clear()
        sys.modules.update(base)
        for name in base:
            hidden.pop(name, None)
        for current, first in zip(import_lists(), lists):
            current[:] = first
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in hidden or name not in self._modules or is_finding(self, name):
            return None
        spec = find_with_others(self, name, path, target)
        if spec and places(spec) == self._modules[name].places:  # else a file of the project's comes first
            spec.loader = _Loader(self, name, spec)  # type: ignore[assignment]
        return spec

    def run(self, name: str) -> None:
        """In place of the module's code."""
        module = self._modules[name]
        sys.modules[name] = hidden.pop(name)
        if module.step in self._steps_left and (module.is_installed or name == module.step.name):
            self._steps_left.discard(module.step)
            self._begin(module.step, name)
        for event in module.events:
            if type(event) is str:
                if event in hidden:
                    self._import(event)
            elif type(event) is not tuple:
                event()
            elif event[0] in hidden:
                sys.modules[event[0]] = hidden.pop(event[0])

    def _import(self, name: str) -> None:
        parent, _, child = name.rpartition(".")
        if parent in hidden:
            self._import(parent)
        if name not in hidden or name not in self._modules:
            return
        module = self._modules[name]
        if name in sys.modules or not (parent or self._is_found(name)):
            self._give_up(f"has its own {name}, which a library imports")
        self.run(name)
        sys.modules[name] = sys.modules.pop(name)  # importlib moves it to the end too
        if not module.within_parent and parent in sys.modules:
            vars(sys.modules[parent]).setdefault(child, sys.modules[name])

    def _is_found(self, name: str) -> bool:
        """One that only a library's own finder or folder has is not found, and is then none of the project's either."""
        spec = find_with_others(self, name, None, None)
        return not spec or places(spec) == self._modules[name].places

    def _begin(self, step: Step, name: str) -> None:
        for variable in {**step.variables, **written}:
            value = written.get(variable, os.environ.get(variable))
            if value != step.environment.get(variable) and step.may_read(variable):
                self._give_up(f"has changed {variable} before it imports {name}, which may read that")
        for namespace, key, old, new in step.patches:
            _replace(namespace, key, old, new)
        for current, (front, end) in zip(import_lists(), step.added):
            current[:] = [*front, *(item for item in current if item not in front), *end]
        warnings._filters_mutated()  # type: ignore[attr-defined]
        for logger, level in step.loggers:  # `dictConfig` disables those that there are already
            logger.disabled = False
            if level not in (0, logger.level):
                logger.setLevel(level)
        if step.output:
            os.write(2, step.output)

    def _give_up(self, what: str) -> None:
        """To go on could give a wrong result. This may be a fork of the program, whose death it might not mind."""
        append(self._folder, RETIRED, f"one trial's program {what}")
        append(self._folder, GAVE_UP, self._program)
        text = f"tunequeue: Unlike in earlier trials, the program {what}. So this trial starts again, cold.\n"
        try:
            os.write(2, text.encode())
            os.kill(self._program, _SIGKILL)
        finally:
            os.kill(os.getpid(), _SIGKILL)


class _Loader:
    def __init__(self, replay: Replay, name: str, spec: ModuleSpec) -> None:
        self._replay, self._name, self._loader = replay, name, spec.loader
        self._module = hidden[name]
        self._spec = vars(self._module).get("__spec__")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._module

    def exec_module(self, module: Any) -> None:
        vars(self._module)["__spec__"] = self._spec  # importlib has put the new one there
        if self._name in hidden:
            self._replay.run(self._name)


def _replace(namespace: dict[str, Any], key: str, old: Any, new: Any) -> None:
    """Unless someone has put something else there."""
    if namespace.get(key, MISSING) is not old:
        return
    if new is MISSING:
        del namespace[key]
    else:
        namespace[key] = new
