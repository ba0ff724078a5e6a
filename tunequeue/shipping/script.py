"""Reading a script's top level, for the choice of device that it made there."""

import ast
import contextlib
import itertools
import linecache
import os
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tunequeue.shipping import source

_HARMLESS_CALLS = ("is_available", "device_count", "device")


def parse(text: str) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text).body
    return []


def unparse(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(node))


def path() -> str | None:
    """The user's script. None at a prompt, and under a program such as pytest or our own command."""
    file = vars(sys.modules["__main__"]).get("__file__")
    if not isinstance(file, str) or not linecache.getlines(file := os.path.abspath(file)):
        return None
    return None if source.is_library(file) or os.path.dirname(file) == sysconfig.get_path("scripts") else file


def top_level() -> list[ast.stmt]:
    """The statements of the script, or of the notebook's cells in the order they ran."""
    main = vars(sys.modules["__main__"])
    texts = main["_ih"] if "_ih" in main else ["".join(linecache.getlines(main.get("__file__") or ""))]
    return [statement for text in texts for statement in _unguarded(parse(text))]


def _unguarded(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield from statement.body if isinstance(statement, ast.If) and is_guard(statement) else [statement]


def is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in names(statement.test, ast.Load)


def names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}


def assigned(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """Each target of an assignment, with the value that is written out for it."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Tuple | ast.List):
                values = node.value.elts if isinstance(node.value, ast.Tuple | ast.List) else []
                yield from zip(target.elts, itertools.chain(values, itertools.repeat(None)), strict=False)
            else:
                yield target, node.value


def only_assignments(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.If):
        branches = [list(map(only_assignments, branch)) for branch in (statement.body, statement.orelse)]
        return ast.If(statement.test, *branches)
    return statement if isinstance(statement, ast.Assign | ast.AnnAssign) else ast.Pass()


def _names_a_device(value: object) -> bool:
    return isinstance(value, bool | str) or (type(value).__module__, type(value).__name__) == ("torch", "device")


def _is_repeatable(statement: ast.stmt) -> bool:
    nodes = list(ast.walk(statement))
    calls = [ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)]
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    return all(call in _HARMLESS_CALLS for call in calls) and all(isinstance(node, ast.Name) for node in stores)


class DeviceChoice(NamedTuple):
    source: str
    needs: list[str]  # the globals that it reads


def device_choice(statements: list[ast.stmt], used: Collection[str]) -> DeviceChoice:
    """The assignments that pick a device by `cuda.is_available()`, for each trial to answer for itself."""
    main = vars(sys.modules["__main__"])
    chosen: list[ast.stmt] = []
    decided: set[str] = set()
    for statement in map(only_assignments, statements):
        stored = names(statement, ast.Store) & main.keys()
        asks = "cuda.is_available" in unparse(statement) or names(statement, ast.Load) & decided
        if asks and _is_repeatable(statement) and all(_names_a_device(main[name]) for name in stored):
            chosen.append(statement)
            decided |= stored
        else:
            decided -= stored
    wanted, kept = decided.intersection(used), list[ast.stmt]()
    for statement in reversed(chosen):
        if names(statement, ast.Store) & wanted:
            kept.insert(0, statement)
            wanted = (wanted - names(statement, ast.Store)) | (names(statement, ast.Load) & decided)

    text, again = "\n".join(map(unparse, kept)), dict(main)
    with contextlib.suppress(Exception):
        exec(text, again)
        if all(again[name] == main[name] for name in decided):  # else the script has since chosen otherwise
            needs = {name for statement in kept for name in names(statement, ast.Load)} & main.keys()
            return DeviceChoice(text, sorted(needs))
    return DeviceChoice("", [])
