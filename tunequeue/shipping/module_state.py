"""The globals of the project's modules. Trials import those anew, and would miss what the script set in them."""

import ast
import contextlib
import enum
import hashlib
import importlib
import io
import os
import pickle
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import IO, Any

import msgspec

from tunequeue.shipping import generators, history, replay, script, source
from tunequeue.shipping.home import HomePath, HomePaths
from tunequeue.shipping.pickling import SCRIPT_MODULES, Pickler, is_script_code
from tunequeue.shipping.settings import SECRET_WORDS

_MOST_BYTES, _MOST_BYTES_IF_ASSIGNED = 10**6, 64 * 10**6
_OF_THIS_HOST = ("cuda", "environ", "getenv", "__file__", "cpu_count", "expanduser")
_IMMUTABLE = (str, bytes, int, float, tuple, frozenset, types.NoneType)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)

Name = tuple[str, str]  # a module, and a global in it or an attribute of one of its classes


class Value(msgspec.Struct):
    digest: bytes  # a trial keeps its own object if that is equal
    pickled: bytes
    refers_to: list[str]


class _Capped(io.BytesIO):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise OverflowError(f"it is over {self._most // 10**6} MB")
        return super().write(data)


class Locals:
    """The values that a trial makes for itself, in place of a copy: paths in the home folder, unseeded generators."""

    def __init__(self, trees: list[ast.stmt], namespaces: list[Mapping[str, Any]]) -> None:
        nodes = list(ast.walk(ast.Module(trees, [])))
        self.paths = HomePaths(nodes, sys.argv, [source.home(), os.getcwd(), sys.prefix])
        self.unseeded = generators.Unseeded(nodes, namespaces, sys.argv)

    @classmethod
    def of_this_process(cls, statements: list[ast.stmt]) -> "Locals":
        """`statements` are the script's."""
        modules = replay.project_modules().values()
        trees = [line for module in modules for line in history.statements_of(source.file_of(module) or "")]
        return cls([*statements, *trees], [vars(module) for module in (sys.modules["__main__"], *modules)])


class HomesPickler(Pickler):
    """Pickles an object that a project's module holds by its name there, and leaves `Locals` to the trial."""

    def __init__(
        self,
        file: IO[bytes],
        homes: dict[int, Name],
        own: Locals | None,
        buffer_callback: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(file, buffer_callback)
        self._homes, self._own = homes, own
        self.refers_to: dict[str, None] = {}

    def persistent_id(self, obj: object) -> Name | HomePath | None:
        if home := self._homes.get(id(obj)):
            self.refers_to[home[0]] = None
        return home or (self._own.paths.find(obj) if self._own else None)

    def reducer_override(self, obj: Any) -> Any:
        return (self._own and self._own.unseeded.reduction(obj)) or super().reducer_override(obj)


class _StatePickler(HomesPickler):
    def reducer_override(self, obj: Any) -> Any:
        if is_script_code(obj) and obj.__module__ not in SCRIPT_MODULES:
            raise TypeError("it holds a local function or class")  # a copy would be cut off from its module
        return super().reducer_override(obj)


class Unpickler(pickle.Unpickler):
    def persistent_load(self, home: Name | HomePath) -> object:
        return home.here() if isinstance(home, HomePath) else _get(importlib.import_module(home[0]), home[1])


def _get(module: types.ModuleType, name: str) -> object:
    owner, _, attribute = name.rpartition(".")
    return vars(vars(module)[owner] if owner else module)[attribute]


def _digest(value: object, most: int) -> bytes:
    _StatePickler(file := _Capped(most), {}, None).dump(value)
    return hashlib.sha256(file.getvalue()).digest()


def _candidates(module: types.ModuleType) -> Iterator[tuple[str, object]]:
    for name, value in list(vars(module).items()):
        yield name, value
        if issubclass(type(value), type) and value.__module__ == module.__name__ and not issubclass(value, enum.Enum):
            settings = ((key, item) for key, item in vars(value).items() if isinstance(item, (*_IMMUTABLE, list, dict)))
            yield from ((f"{name}.{key}", item) for key, item in settings if not key.startswith("_"))


def _add_host_specific(statements: list[ast.stmt], known: set[str]) -> None:
    """Add the names whose values come from the GPU, the environment, the place of the import, or such a name."""
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            _add_host_specific(statement.body, known)
        elif isinstance(statement, ast.ImportFrom):
            known.update(alias.asname for alias in statement.names if alias.asname and alias.name in known)
        else:
            assignment = script.only_assignments(statement)
            attributes = {node.attr for node in ast.walk(assignment) if isinstance(node, ast.Attribute)}
            if known & (attributes | script.names(assignment, ast.Load)):
                known |= script.names(assignment, ast.Store)


def host_specific(statements: list[ast.stmt]) -> set[str]:
    known = {*_OF_THIS_HOST, "home", "current"}
    _add_host_specific(statements, known)
    return known


def _is_single_value(kind: type) -> bool:
    """Not a configuration object, which the script may have changed whatever its fields were made from."""
    return issubclass(kind, (*_IMMUTABLE, PurePath)) or any(b.__module__.startswith("torch") for b in kind.__mro__)


def _assigned_by_script(statements: list[ast.stmt]) -> set[tuple[int, str]]:
    """Each `module.name = ...`, as the module's id and the name."""
    main = vars(sys.modules["__main__"])
    return {
        (id(main.get(node.value.id)), node.attr)
        for node in ast.walk(ast.Module(statements, []))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name)
    }


class ModuleState:
    """Taken in the script. Changeable objects are pickled by their home, so that they stay one object."""

    def __init__(self, statements: list[ast.stmt], is_substituted: Callable[[object], object]) -> None:
        self.homes: dict[int, Name] = {}
        self._values: dict[str, dict[str, Value]] = {}
        self._lost: dict[str, list[str]] = {}
        self._files: dict[str, str] = {}
        self._is_substituted = is_substituted
        self._host_specific = set(_OF_THIS_HOST)
        self._drawn: dict[str, set[str]] = {}
        self.locals = Locals.of_this_process(statements)
        by_script = _assigned_by_script(statements)
        # Modules are listed in the order their imports finished, so an object is first met where it was made.
        for name, module in replay.project_modules().items():
            self._files[file := source.file_of(module) or ""] = name
            assigned = {attribute for owner, attribute in by_script if owner == id(module)}
            self._take(name, module, history.statements_of(file), assigned)

    def _take(self, module_name: str, module: types.ModuleType, body: list[ast.stmt], assigned: set[str]) -> None:
        declared = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Global))
        assigned = assigned.union(*(node.names for node in declared))
        _add_host_specific(body, self._host_specific)
        drawn = self._drawn[module_name] = generators.drawn_on_import(body, set().union(*self._drawn.values()))
        for name, value in _candidates(module):
            kind = type(value)  # a lazy proxy may raise when it is asked anything, even its class
            is_code = issubclass(kind, _CODE)
            is_secret = kind is str and SECRET_WORDS.intersection(re.split("[_.]", name.upper()))
            if name.startswith(("__", "@")) or issubclass(kind, types.ModuleType):
                continue
            of_host = name.rpartition(".")[2] in self._host_specific and _is_single_value(kind)
            if (is_code or is_secret or of_host) and name not in assigned:
                continue
            most = _MOST_BYTES_IF_ASSIGNED if name in assigned or name in drawn else _MOST_BYTES
            try:
                if self._is_substituted(value):
                    continue
                pickler = _StatePickler(file := _Capped(most), self.homes, self.locals)
                pickler.dump(value)
                taken = Value(_digest(value, most), file.getvalue(), sorted(pickler.refers_to))
            except Exception as error:
                if name in assigned or (name in drawn and isinstance(error, OverflowError)):
                    self._lost.setdefault(module_name, []).append(f"{name} ({error})")
                continue
            self._values.setdefault(module_name, {})[name] = taken
            if not is_code and not issubclass(kind, _IMMUTABLE):
                self.homes.setdefault(id(value), (module_name, name))

    def drawn(self) -> dict[str, dict[str, Value]]:
        """Only what the modules drew at random when they were imported. A script that runs again sets the rest."""
        return {
            module: {name: value for name, value in values.items() if name in self._drawn[module]}
            for module, values in self._values.items()
        }

    def of(self, files: list[str]) -> dict[str, dict[str, Value]]:
        """The state of the modules in these files, and of those that it refers to."""
        modules = [self._files[file] for file in files if file in self._files]
        for module in modules:  # grows as it goes
            homes = {home for value in self._values.get(module, {}).values() for home in value.refers_to}
            modules += homes.difference(modules)
            for lost in self._lost.get(module, ()):
                warnings.warn(f"Trials get the value that importing {module} gives for {lost}.", stacklevel=6)
        return {module: self._values[module] for module in modules if module in self._values}


def restore(module: types.ModuleType, values: dict[str, Value]) -> None:
    """In a trial, just after the module has been imported and before any other can take names from it."""
    for name, value in values.items():
        with contextlib.suppress(Exception):
            if _digest(_get(module, name), _MOST_BYTES_IF_ASSIGNED) == value.digest:
                continue
        owner, _, attribute = name.rpartition(".")
        try:
            setattr(vars(module)[owner] if owner else module, attribute, Unpickler(io.BytesIO(value.pickled)).load())
        except Exception as error:  # it may refer to a module that is itself still being imported
            warnings.warn(f"{module.__name__}.{name} could not be given the script's value: {error}", stacklevel=1)
