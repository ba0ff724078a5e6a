"""The globals of the project's modules. Trials import those anew, and would miss what the script set in them."""

import ast
import contextlib
import enum
import hashlib
import importlib
import io
import linecache
import pickle
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from tunequeue.shipping import script, source
from tunequeue.shipping.pickling import SCRIPT_MODULES, Pickler, is_script_code

_MOST_BYTES, _MOST_BYTES_IF_ASSIGNED = 10**6, 64 * 10**6
_OF_THIS_HOST = re.compile(r"\b(cuda|environ|getenv|__file__|cpu_count)\b")
_IMMUTABLE = (str, bytes, int, float, tuple, frozenset, types.NoneType)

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
            raise ValueError(f"it is over {self._most // 10**6} MB")
        return super().write(data)


class _StatePickler(Pickler):
    def __init__(self, file: IO[bytes], homes: dict[int, Name]) -> None:
        super().__init__(file)
        self._homes = homes
        self.refers_to: set[str] = set()

    def persistent_id(self, obj: object) -> Name | None:
        if home := self._homes.get(id(obj)):
            self.refers_to.add(home[0])
        return home

    def reducer_override(self, obj: Any) -> Any:
        if is_script_code(obj) and obj.__module__ not in SCRIPT_MODULES:
            raise TypeError("it holds a local function or class")  # a copy would be cut off from its module
        return super().reducer_override(obj)


class Unpickler(pickle.Unpickler):
    def persistent_load(self, home: Name) -> object:
        return _get(importlib.import_module(home[0]), home[1])


def _get(module: types.ModuleType, name: str) -> object:
    owner, _, attribute = name.rpartition(".")
    return vars(vars(module)[owner] if owner else module)[attribute]


def _digest(value: object, most: int) -> bytes:
    _StatePickler(file := _Capped(most), {}).dump(value)
    return hashlib.sha256(file.getvalue()).digest()


def _candidates(module: types.ModuleType) -> Iterator[tuple[str, object]]:
    for name, value in list(vars(module).items()):
        yield name, value
        if isinstance(value, type) and value.__module__ == module.__name__ and not issubclass(value, enum.Enum):
            settings = ((key, item) for key, item in vars(value).items() if isinstance(item, (*_IMMUTABLE, list, dict)))
            yield from ((f"{name}.{key}", item) for key, item in settings if not key.startswith("_"))


def _host_specific(statements: list[ast.stmt]) -> set[str]:
    """The names whose values come from the GPU, the environment or the place of the import."""
    names: set[str] = set()
    for statement in map(script.only_assignments, statements):
        if _OF_THIS_HOST.search(script.unparse(statement)) or script.names(statement, ast.Load) & names:
            names |= script.names(statement, ast.Store)
    return names


class ModuleState:
    """Taken in the script. Changeable objects are pickled by their home, so that they stay one object."""

    def __init__(self, statements: list[ast.stmt], is_substituted: Callable[[object], object]) -> None:
        self.homes: dict[int, Name] = {}
        self._values: dict[str, dict[str, Value]] = {}
        self._lost: dict[str, list[str]] = {}
        self._files: dict[str, str] = {}
        self._is_substituted = is_substituted
        targets = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Attribute))
        assigned = {target.attr for target in targets if isinstance(target.ctx, ast.Store)}
        # Modules are listed in the order their imports finished, so an object is first met where it was made.
        for name, module in list(sys.modules.items()):
            file = source.file_of(module)
            if file and file.endswith(".py") and name not in SCRIPT_MODULES and not source.is_library(file):
                self._files[file] = name
                self._take(name, module, script.parse("".join(linecache.getlines(file))), assigned)

    def _take(self, module_name: str, module: types.ModuleType, body: list[ast.stmt], assigned: set[str]) -> None:
        declared = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Global))
        assigned = assigned.union(*(node.names for node in declared))
        skipped = _host_specific(body) - assigned
        for name, value in _candidates(module):
            is_code = callable(value) and hasattr(value, "__name__")
            if name in skipped or name.startswith(("__", "@")) or isinstance(value, types.ModuleType):
                continue
            if (is_code and name not in assigned) or self._is_substituted(value):
                continue
            most = _MOST_BYTES_IF_ASSIGNED if name in assigned else _MOST_BYTES
            try:
                pickler = _StatePickler(file := _Capped(most), self.homes)
                pickler.dump(value)
                taken = Value(_digest(value, most), file.getvalue(), sorted(pickler.refers_to))
            except Exception as error:
                if name in assigned:
                    self._lost.setdefault(module_name, []).append(f"{name} ({error})")
                continue
            self._values.setdefault(module_name, {})[name] = taken
            if not is_code and not isinstance(value, _IMMUTABLE):
                self.homes.setdefault(id(value), (module_name, name))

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
