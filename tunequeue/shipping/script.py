"""What a script's top level did that its pickled globals do not carry."""

import ast
import contextlib
import linecache
import sys
import types
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from tunequeue.shipping import source


def top_level() -> list[ast.stmt]:
    """The statements of the script, or of the notebook's cells in the order they ran."""
    main = vars(sys.modules["__main__"])
    texts = main["_ih"] if "_ih" in main else ["".join(linecache.getlines(main.get("__file__") or ""))]
    statements: list[ast.stmt] = []
    for text in texts:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            statements += _unguarded(ast.parse(text).body)
    return statements


def _unguarded(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.If) and "__name__" in _names(statement.test, ast.Load):
            yield from statement.body
        else:
            yield statement


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}


def _only_assignments(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.If):
        branches = [list(map(_only_assignments, branch)) for branch in (statement.body, statement.orelse)]
        return ast.If(statement.test, *branches)
    return statement if isinstance(statement, ast.Assign | ast.AnnAssign) else ast.Pass()


def _names_a_device(value: object) -> bool:
    return isinstance(value, bool | str) or (type(value).__module__, type(value).__name__) == ("torch", "device")


class DeviceChoice(NamedTuple):
    source: str
    decides: list[str]
    needs: list[str]


def device_choice(statements: list[ast.stmt], used: Collection[str]) -> DeviceChoice:
    """The assignments that pick a device by `cuda.is_available()`, for each trial to answer for itself."""
    main = vars(sys.modules["__main__"])
    chosen: list[ast.stmt] = []
    decided: set[str] = set()
    for statement in map(_only_assignments, statements):
        stored = _names(statement, ast.Store) & main.keys()
        asks = "cuda.is_available" in ast.unparse(ast.fix_missing_locations(statement))
        if (
            stored
            and all(_names_a_device(main[name]) for name in stored)
            and (asks or _names(statement, ast.Load) & decided)
        ):
            chosen.append(statement)
            decided |= stored
        else:
            decided -= stored
    wanted, kept = decided.intersection(used), list[ast.stmt]()
    decides = sorted(wanted)
    for statement in reversed(chosen):
        if _names(statement, ast.Store) & wanted:
            kept.insert(0, statement)
            wanted = (wanted - _names(statement, ast.Store)) | (_names(statement, ast.Load) & decided)
    needs = {name for statement in kept for name in _names(statement, ast.Load)} & main.keys()
    return DeviceChoice("\n".join(map(ast.unparse, kept)), decides, sorted(needs))


def module_settings(statements: list[ast.stmt]) -> list[tuple[types.ModuleType, str, Any]]:
    """What the script assigned in the project's modules, as in `config.EPOCHS = 3`. A new import lacks it."""
    main = vars(sys.modules["__main__"])
    found = {}
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name):
            module = main.get(node.value.id)
            if isinstance(module, types.ModuleType) and node.attr in vars(module):
                file = source.file_of(module)
                if file and not source.is_library(file):
                    found[module, node.attr] = vars(module)[node.attr]
    return [(module, name, value) for (module, name), value in found.items()]
