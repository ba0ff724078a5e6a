"""What a template keeps of one step: what it has depended on, and what it has done beside making modules."""

from __future__ import annotations

import io
import os
import sys
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MISSING: Any = object()
_PIECE_BYTES = 2**22


def import_lists() -> list[list[Any]]:
    """Those that libraries add to, and whose order counts."""
    return [sys.path, sys.meta_path, sys.path_hooks, warnings.filters]  # type: ignore[list-item]


class Step:
    def __init__(self, name: str, variables: dict[str, str | None]) -> None:
        """`variables` are those that the program has set by then."""
        self.name, self.variables = name, variables
        self.environment = dict(os.environ)
        self.read: set[str] = set()  # variables that Python code has asked for by name, or kept a copy of
        self.listing: set[str] = set()  # the files of the code that has gone through all variables
        self.native: set[str] = set()  # the shared libraries that it has loaded
        self.output = b""
        self.added: list[tuple[list[Any], list[Any]]] = []  # for each of `import_lists`: at its front, and at its end
        self.patches: list[tuple[dict[str, Any], str, Any, Any]] = []  # a module's dict, a key, before and after
        self.loggers: list[tuple[Any, int]] = []  # that it made, with their levels
        self._may_read: dict[str, bool] = {}

    def may_read(self, variable: str) -> bool:
        """Code that cannot be watched is taken to read a variable if it holds its name, or the prefix of that."""
        if variable not in self._may_read:
            prefix = variable.partition("_")[0]
            in_source = [
                quote + word + end for quote in "'\"" for word in (prefix, prefix.lower()) for end in ("_", quote)
            ]
            self._may_read[variable] = (
                variable in self.read
                or any(_holds(path, in_source) for path in self.listing)
                or any(_holds(path, [f"{variable}\0", f"\0{prefix}_\0"]) for path in self.native)
            )
        return self._may_read[variable]


def _holds(path: str, texts: list[str]) -> bool:
    words, tail = list(map(os.fsencode, texts)), b""
    try:
        with io.FileIO(path) as file:
            while piece := file.read(_PIECE_BYTES):
                if any(map((tail + piece).__contains__, words)):
                    return True
                tail = piece[-max(map(len, words)) :]
    except OSError:
        return True
    return False
