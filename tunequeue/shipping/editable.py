"""Packages that a project imports from outside itself and outside the libraries, as after `pip install -e`."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable

from tunequeue.errors import ShippingError
from tunequeue.shipping import source

# For each top-level name that a Python finds: the module's file, or the folders of a namespace package.
Locate = Callable[[Collection[str]], dict[str, list[str]]]

_IMPORT = re.compile(rb"\bfrom\s+(\w+)[\w.]*\s+import\b|\bimport[ \t]+([\w., \t]+)|import_?_?(?:module)?\(\W+(\w+)")
_DOTTED_TEXT = re.compile(rb"""["'](\w+)[.:]\w""")  # such as an entry point, or a class to load by name
_WORD = re.compile(rb"[A-Za-z_]\w*")
_NEVER = {*sys.stdlib_module_names, "pip", "tunequeue", "__main__"}  # to look for pip changes setuptools' state


def names_in(path: str, content: bytes) -> set[str]:
    """The top-level names that a file may import, or have imported. There may be too many."""
    if path.endswith(".py"):
        found = [*(word for groups in _IMPORT.findall(content) for word in groups), *_DOTTED_TEXT.findall(content)]
        content = re.sub(rb"\.\w+", b"", b" ".join(found))
    elif path.endswith(".so"):
        return set()
    return {word.decode() for word in set(_WORD.findall(content))}


def locate_here(names: Collection[str]) -> dict[str, list[str]]:
    places = {}
    for name in names:
        with contextlib.suppress(ImportError, ValueError, AttributeError):  # a module that a tool has made up
            if spec := importlib.util.find_spec(name):
                places[name] = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return places


def add(files: dict[str, bytes], names: Iterable[str], locate: Locate = locate_here) -> dict[str, str]:
    """Add to `files` the source of the editable packages among `names`, and of those that they import.

    Returns the file or folder of each. One that would pass the limit of size is left out, and a trial that imports
    it says so.
    """
    packages, seen, pending = {}, set(_NEVER), set(names)
    while pending := pending - seen:
        seen |= pending
        located, pending = locate(sorted(pending)), set()
        for name, places in located.items():
            own = [place for place in places if os.path.isabs(place) and os.path.exists(place)]
            own = [os.path.normpath(place) for place in own if not source.is_library(place)]
            if not own:
                continue
            with contextlib.suppress(ShippingError):
                added = source.add_packages(files, own)
                pending.update(*(names_in(path, files[path]) for path in added))
                if len(own) == len(places) == 1 and any(path.startswith(own[0]) for path in files):
                    packages[name] = own[0]
    return packages


def maybe_packages(files: Iterable[str]) -> set[str]:
    """The names under which something among `files` may have been installed."""
    return {os.path.basename(os.path.dirname(path)) for path in files if path.endswith("/__init__.py")}
