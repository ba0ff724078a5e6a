"""In a template: importing libraries, and keeping all that a forked program needs to go through those imports again."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys
import warnings
from _functools import partial  # type: ignore[import-not-found]

from .. import VARIABLE, postponing
from . import frames, hazards, is_installed, is_library, places, watch_arguments
from .hazards import Hazard
from .step import MISSING, Step, import_lists

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_IMPORTLIB = sys.modules["_frozen_importlib"]
_DRAW_LABELS = ("rich.style",)  # what these draw on import numbers the links in a terminal, and no result has it
_SINGLE_VALUES = (bool, int, float, str, type(None))


class Module:
    def __init__(self, spec: ModuleSpec, step: Step, within_parent: bool) -> None:
        self.places, self.step, self.within_parent = places(spec), step, within_parent
        self.is_installed = any(map(is_installed, self.places))
        self.events: list[Any] = []  # a name to import, a name in a tuple to put in `sys.modules`, or a function


class Recording:
    def __init__(self, output: int, base: list[str]) -> None:
        """All that this process prints can be read from `output`. Beyond `base`, it has only what this file imports."""
        specs = {name: module.__spec__ for name, module in sys.modules.items() if name not in base}
        self.modules = {name: Module(spec, Step(name, {}), False) for name, spec in specs.items() if spec}
        self.steps: list[Step] = []
        self.unseeded: list[Any] = []  # Python's generators
        self._output = output
        self._known = set(sys.modules)
        self._states = {
            name: get(sys.modules[name]) for name, (_, get) in hazards.STATES.items() if name in self._known
        }
        self._own: list[str] = []
        self._folders: list[str] = []  # that libraries have made for themselves
        self._loading: list[str] = []
        self._events: list[Any] = []
        self._wrapped: list[tuple[Any, str, Any, Any]] = []
        self._hazard = ""

    def record(self, step: Step, own: list[str], late: bool) -> None:
        """Import the step's module. `own` names must not be imported. After a `Hazard`, this process is of no use."""
        is_new_library = step.name.partition(".")[0] not in sys.modules
        namespaces, lists = hazards.namespaces(late and is_new_library), list(map(list, import_lists()))
        files, mapped, modules, loggers = hazards.open_files(), hazards.mappings(), set(self.modules), _loggers()
        self.steps.append(step)
        self._own, self._events = own, []
        self._watch(step)
        end_watch = watch_arguments(lambda: self._refuse("reads the program's arguments"))
        try:
            __import__(step.name)
        except Exception:  # the program meets the error itself, and what was imported before it stays
            pass
        finally:
            end_watch()
            self._unwatch()
        if self._hazard:
            raise Hazard(self._hazard)
        mapped = hazards.mappings() - mapped
        hazards.check_process(files, mapped)
        for name, state in self._states.items():
            what, get = hazards.STATES[name]
            if get(sys.modules[name]) != state:
                raise Hazard(what)
        new = self.modules.keys() - modules
        self._compare(step, namespaces, {name.partition(".")[0] for name in new}, late)
        for namespace in (getattr(sys.modules.get(name), "__dict__", {}) for name in new):
            for key, value in list(namespace.items()):
                if type(value) is dict and VARIABLE in value:  # a copy of all variables
                    step.read.update(os.environ)
                elif type(value) is type(_unseen) and "_stands_for" in vars(value):
                    namespace[key] = vars(value)["_stands_for"]
        step.native = {path for mode, path in mapped if "x" in mode}
        step.added = list(map(_additions, lists, import_lists()))
        step.loggers = [(logger, logger.level) for logger in _loggers() - loggers]
        step.output = self.printed()

    def printed(self) -> bytes:
        sys.stdout.flush()
        sys.stderr.flush()
        with io.FileIO(self._output, closefd=False) as pipe:
            return pipe.read() or b""

    def _compare(self, step: Step, namespaces: list[Any], packages: set[str], late: bool) -> None:
        """Keep the changes to earlier modules that can wait for the step. A late one may make no other to a library."""
        for name, namespace, copy in (entry for entry in namespaces if hazards.differs(*entry[1:])):
            is_module = namespace is getattr(sys.modules.get(name), "__dict__", None)
            is_foreign = name in self.modules and self.modules[name].is_installed
            is_foreign = is_foreign and name.partition(".")[0] not in packages
            for key, new in list(namespace.items()):
                if (old := copy.get(key, MISSING)) is new:
                    continue
                is_lazy = is_module and old is MISSING and _is_lazy(sys.modules[name])
                if is_lazy or (is_module and callable(old) and callable(new)):
                    step.patches.append((namespace, key, old, new))
                elif late and is_foreign and _is_change(str(key), old, new):
                    raise Hazard(f"changes {key} in {name}")

    def _refuse(self, hazard: str) -> None:
        self._hazard = self._hazard or hazard  # for a library that catches everything
        raise Hazard(hazard)

    # What is watched while a step is imported

    def _watch(self, step: Step) -> None:
        listed: dict[int, object] = {}  # the very names that a loop over all variables has been given

        def get_variable(real: Any, environ: Any, name: Any) -> Any:
            if id(name) not in listed:
                step.read.add(os.fsdecode(name))
            return real(environ, name)

        def list_variables(real: Any, environ: Any) -> Any:
            for code in (frame.f_code for frame in frames()):
                step.listing.update(filter(is_installed, [code.co_filename]))
                if code.co_name == "<module>":
                    break
            names = list(real(environ))
            listed.update(zip(map(id, names), names))
            return iter(names)

        def make_folder(real: Any, path: Any, *args: Any, **options: Any) -> None:
            real(path, *args, **options)
            self._folders.append(os.path.join(os.path.abspath(os.fsdecode(path)), ""))

        def show_warning(real: Any, shown: Any) -> None:
            """Later, when the program's own filters apply. The module is only known by its file."""
            names = (name for name, module in self.modules.items() if module.places == [shown.filename])
            place = shown.filename, shown.lineno, next(names, "__main__")
            self._events.append(partial(warnings.warn_explicit, shown.message, shown.category, *place))

        self._wrap(_IMPORTLIB, "_load_unlocked", self._load)
        self._wrap(_IMPORTLIB, "_gcd_import", self._import_module)
        self._wrap(builtins, "__import__", self._import)
        self._wrap(type(os.environ), "__getitem__", get_variable)
        self._wrap(type(os.environ), "__iter__", list_variables)
        self._wrap(os, "mkdir", make_folder)
        self._wrap(warnings, "_showwarnmsg_impl", show_warning)
        for name in ("__setitem__", "__delitem__"):
            self._wrap(type(os.environ), name, self._now_and_later)
        for name in ("register", "unregister"):
            self._wrap(atexit, name, self._only_later)
        for owner in (builtins, io):
            self._wrap(owner, "open", self._open)
        if "random" in sys.modules:
            self._wrap(sys.modules["random"].Random, "seed", self._seed)
        postponing.append(lambda *call: self._events.append(partial(*call)))

    def _wrap(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """A library may keep the wrapper out of our sight, and it then only passes calls on."""
        real = getattr(owner, name)

        def wrapper(*args: Any, **options: Any) -> Any:
            return function(real, *args, **options) if self._wrapped else real(*args, **options)

        vars(wrapper)["_stands_for"] = real
        self._wrapped.append((owner, name, real, wrapper))
        setattr(owner, name, _unseen(wrapper))

    def _unwatch(self) -> None:
        postponing.clear()
        while self._wrapped:
            owner, name, real, wrapper = self._wrapped.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, real)

    def _load(self, real: Any, spec: ModuleSpec) -> Any:
        name, outer = spec.name, self._events
        if name in self._own or not (is_library(spec) or self._is_generated(spec)):
            self._refuse(f"imports {name}, which cannot be imported ahead")
        self._note_new_names()
        module = self.modules[name] = Module(spec, self.steps[-1], name.rpartition(".")[0] in self._loading)
        self._known.add(name)
        self._events = module.events
        self._loading.append(name)
        if name in _DRAW_LABELS and "random" in sys.modules:
            self._wrap(sys.modules["random"], "getrandbits", self._draw_label)
        try:
            loaded = real(spec)
        except BaseException:
            self._known.discard(name)
            outer += self.modules.pop(name, module).events
            raise
        finally:
            self._loading.pop()
            self._note_new_names()
            self._events = outer
        outer.append(name)
        if name in hazards.STATES:
            self._states[name] = hazards.STATES[name][1](loaded)
        if name == "random":
            self._wrap(loaded.Random, "seed", self._seed)
        return loaded

    def _is_generated(self, spec: ModuleSpec) -> bool:
        """Whether a library has written the module, or makes it up, as six does."""
        parent = spec.name.rpartition(".")[0]
        found = [path for path in places(spec) if os.path.isabs(path)]
        return all(path.startswith(tuple(self._folders)) for path in found) and bool(found or parent or self._loading)

    def _note_new_names(self) -> None:
        """Libraries also put modules into `sys.modules` by themselves."""
        if len(sys.modules) != len(self._known):
            self._events += [(name,) for name in list(sys.modules) if name not in self._known]
            self._known = set(sys.modules)

    def _import(
        self, real: Any, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        self._note_new_names()
        module = real(name, globals, locals, fromlist, level)
        if level:
            package = (globals.get("__package__") or "").rsplit(".", level - 1)[0]
            name = f"{package}.{name}" if name else package
        self._events += filter(self.modules.__contains__, [name, *(f"{name}.{item}" for item in fromlist or ())])
        return module

    def _import_module(self, real: Any, name: str, package: str | None = None, level: int = 0) -> Any:
        self._note_new_names()
        module = real(name, package, level)
        self._events.append(_IMPORTLIB._resolve_name(name, package, level) if level else name)
        return module

    def _now_and_later(self, real: Any, *args: Any) -> None:
        real(*args)
        self._events.append(partial(real, *args))

    def _only_later(self, real: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        if getattr(function, "__qualname__", "") == "finalize._exitfunc":  # the first finalizer registers it for all
            self._events.append(partial(function.__self__, sys, int))
        else:
            self._events.append(partial(real, function, *args, **options))
        return function

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if set(mode) & set("wax+") and not isinstance(file, int) and not options.get("opener"):
            path = os.path.abspath(os.fsdecode(file))
            if not path.startswith((os.devnull, *self._folders)):
                self._refuse(f"writes to {path}")
        return real(file, mode, *args, **options)

    def _draw_label(self, real: Any, bits: int) -> Any:
        """A program that has seeded the generator finds it as far on as after a cold import."""
        random = sys.modules["random"]
        is_untouched, drawn = random.getstate() == self._states["random"], real(bits)
        if is_untouched and self._loading[-1] in _DRAW_LABELS:
            self._states["random"] = random.getstate()
            self._events.append(partial(real, bits))
        return drawn

    def _seed(self, real: Any, generator: Any, a: Any = None, *args: Any, **options: Any) -> None:
        real(generator, a, *args, **options)
        self.unseeded = [other for other in self.unseeded if other is not generator] + [generator] * (a is None)


def _unseen(function: Any) -> Any:
    """Warnings pass over importlib's frames as they look for the importer, and so over this function's."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


for _function in (Recording._load, Recording._import, Recording._import_module):
    _unseen(_function)


def _is_lazy(module: object) -> bool:
    """Such a module imports its parts as they are first asked for, and keeps them."""
    return "__getattr__" in vars(module) or hasattr(type(module), "__getattr__")


def _is_change(key: str, old: object, new: object) -> bool:
    """Whether a method or a setting was replaced, as opposed to a cache being filled or a count kept."""
    if key.startswith("_") or "count" in key.lower():
        return False
    return callable(old) or (type(old) in _SINGLE_VALUES and type(new) in _SINGLE_VALUES and old != new)


def _loggers() -> set[Any]:
    logging = sys.modules.get("logging")
    return (
        {entry for entry in logging.root.manager.loggerDict.values() if hasattr(entry, "level")} if logging else set()
    )


def _additions(before: list[Any], after: list[Any]) -> tuple[list[Any], list[Any]]:
    first = next((place for place, item in enumerate(after) if item in before), 0)
    return after[:first], [item for item in after[first:] if item not in before]
