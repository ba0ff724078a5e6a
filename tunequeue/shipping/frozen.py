"""The project's source on a worker: imported from the frozen copy, under its original names."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import linecache
import os
import shutil
import sys
import types
from pathlib import Path

from tunequeue.shipping import module_state
from tunequeue.shipping.package import Manifest

_MOST_LINKS = 2000
_active: "FrozenSource | None" = None


def frozen_copy(path: str) -> str:
    """Where a trial finds the submitter's file as it was at submission, for another program to read."""
    return _active._copy_of(path) if _active else path


def bring_home() -> None:
    """Copy to the project what another program has written beside its frozen source, which is soon deleted."""
    if _active and _active._at_home:
        _active._copy_back(_active._manifest.directory)


class FrozenSource:
    """Mirrors the submitter's absolute paths under `folder`."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._manifest = manifest
        self._folder = str(folder)
        self._at_home = all(map(os.path.exists, [manifest.directory, *manifest.roots, *manifest.included]))
        self._code = functools.cache(self._compile)

    def _copy_of(self, path: str) -> str:
        return self._folder + os.path.normpath(f"/{path.lstrip('/')}")  # normalised first: `..` cannot lead out

    def _shown(self, path: str) -> str:
        """Where the project exists, `__file__` points into it, so that data beside a module is found."""
        return path if self._at_home else self._copy_of(path)

    def unpack(self) -> None:
        os.makedirs(self._copy_of(self._manifest.directory), exist_ok=True)
        for path, content in self._manifest.files.items():
            copy = Path(self._copy_of(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            if content.startswith(b"#!"):
                copy.chmod(0o700)
        directory, paths = self._manifest.directory, self._manifest.files
        between = {str(folder) for path in paths for folder in Path(path).parents if folder.is_relative_to(directory)}
        for folder in {directory, *between, *map(os.path.dirname, paths)}:
            self._link_data(folder)

    def _link_data(self, folder: str) -> None:
        """Where this host has the folder, what stayed behind in it is found through the copy too."""
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_LINKS):
                if not entry.name.endswith((".py", "__pycache__")) and not os.path.lexists(self._copy_of(entry.path)):
                    os.symlink(entry.path, self._copy_of(entry.path))

    def _copy_back(self, folder: str) -> None:
        for entry in list(os.scandir(self._copy_of(folder))):
            home = os.path.join(folder, entry.name)
            if entry.is_symlink() or entry.name == "__pycache__" or home in self._manifest.files:
                continue
            with contextlib.suppress(FileNotFoundError):  # another trial's, which has just removed it
                if entry.is_dir():
                    self._copy_back(home)
                elif entry.is_file() and (not os.path.exists(home) or os.path.getmtime(home) < entry.stat().st_mtime):
                    os.makedirs(folder, exist_ok=True)
                    shutil.copy2(entry.path, home)

    def activate(self, namespace: dict[str, object]) -> None:
        """Make this process look like the submitter's to the code that it is about to load."""
        global _active
        manifest, frozen, _active = self._manifest, self, self

        class Loader(importlib.machinery.SourceFileLoader):
            def get_code(self, fullname: str) -> types.CodeType:
                return frozen._code(self.path.removeprefix(frozen._folder))

            def exec_module(self, module: types.ModuleType) -> None:
                module.__file__ = frozen._shown(self.path.removeprefix(frozen._folder))
                super().exec_module(module)
                module_state.restore(module, manifest.module_values.get(module.__name__, {}))

        def finder(path: str) -> importlib.machinery.FileFinder:
            if not path.startswith(self._folder):
                raise ImportError(path)
            extensions = importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES
            return importlib.machinery.FileFinder(path, extensions, (Loader, [".py"]))

        sys.path_hooks.insert(0, finder)
        sys.path[:0] = map(self._copy_of, manifest.roots)
        sys.path += manifest.search_path
        sys.argv = list(manifest.argv)
        os.chdir(self._shown(manifest.directory))
        namespace["__package__"] = manifest.package
        if manifest.script:
            namespace["__file__"] = self._shown(manifest.script)
        for name, text in manifest.texts.items():
            _remember(name, text)

    def precompile(self) -> None:
        for path in self._manifest.project_files:
            try:
                self._code(path)
            except (SyntaxError, ValueError):
                continue  # the trial that imports it will say so

    def _compile(self, path: str) -> types.CodeType:
        text = importlib.util.decode_source(Path(self._copy_of(path)).read_bytes())
        _remember(self._shown(path), text)
        return compile(text, self._shown(path), "exec", dont_inherit=True)

    def forget_if_device_bound(self) -> None:
        """Have trials import the project anew, if it asked after CUDA on import while no GPU was visible."""
        loaded = {
            name: path.removeprefix(self._folder)
            for name, module in sys.modules.items()
            if (path := getattr(vars(module).get("__spec__"), "origin", None) or "").startswith(self._folder)
        }
        if any("cuda" in self._code(path).co_names for path in loaded.values() if path.endswith(".py")):
            tops = {name.partition(".")[0] for name in loaded}
            for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
                del sys.modules[name]


def _remember(name: str, text: str) -> None:
    """With no time of change, linecache never looks at the file, which may have been edited since."""
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
