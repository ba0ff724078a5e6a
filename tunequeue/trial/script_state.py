"""Giving a process what the script's top level has done: its imports, and its state in libraries."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from tunequeue.shipping import libraries, replay
from tunequeue.shipping.package import Package

Note = Callable[[str, str], None]  # takes a topic and a text


class ScriptState:
    def __init__(
        self,
        package: Package,
        note: Note,
        namespace: dict[str, Any] | None = None,
        on_import: Callable[[str], None] = lambda module: None,
    ) -> None:
        self._on_import = on_import
        self._package, self._manifest, self._note, self._namespace = package, package.manifest, note, namespace
        self._imported: set[str] = set()

    def restore(self) -> None:
        self._import(self._manifest.imports)
        self._put(self._load())

    @contextlib.contextmanager
    def for_setup(self) -> Iterator[None]:
        """The modules that the objective uses are left to the trial, which has a GPU to show them."""
        self._import([imported for imported in self._manifest.imports if imported.for_effect])
        states = self._load()
        with libraries.taking_back_resolvers(states.get("OmegaConf", {})):
            self._put(states)
            yield

    def after_rerun(self) -> None:
        with self._noting_failure("MLflow"):
            libraries.give_way(self._load().get("MLflow", {}))

    def _import(self, imports: list[replay.Imported]) -> None:
        new = [imported for imported in imports if imported.module not in self._imported]
        self._imported.update(imported.module for imported in new)
        for module, error in replay.again(new, self._on_import):
            self._note(f"import {module}", f"trials go on without the script's `import {module}`: {error!r:.300}")

    def _load(self) -> dict[str, libraries.State]:
        """For the libraries that this worker has. It need not have one that only the script uses."""
        states = {}
        for name, library in libraries.KNOWN.items():
            if name in self._manifest.pickles and importlib.util.find_spec(library.module.partition(".")[0]):
                with self._noting_failure(name):
                    states[name] = self._package.load(name, self._namespace)
        return states

    def _put(self, states: dict[str, libraries.State]) -> None:
        for name, state in states.items():
            with self._noting_failure(name):
                if trouble := libraries.put(name, state):
                    self._note(name, trouble)

    @contextlib.contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        """The objective may well do without it."""
        try:
            yield
        except Exception as error:
            self._note(name, f"trials lack the script's state in {name}: {error!r:.300}. Try rerun_script=True.")
