"""The statements that a script has run before it starts a run, as far as its text and its variables tell."""

import ast
import builtins
import contextlib
import functools
import linecache
import math
import sys
import threading
import traceback
import types
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tunequeue.shipping import script, source

UNKNOWN: Any = object()
_READING_CALLS = ("get", "getenv", "is_available")
_DEEPEST_CALL = 4


class Step(NamedTuple):
    """A simple statement, a definition, or a `with` that is still open."""

    node: ast.stmt
    file: str
    names: Mapping[str, Any]  # with the values that they have now
    within: tuple[types.CodeType, ...] = ()  # the functions that it was reached through, which have returned

    def value(self, node: ast.expr) -> Any:
        """What an expression gives now, or UNKNOWN. It is not tried if it would do more than read."""
        calls = [ast.unparse(call.func).rpartition(".")[2] for call in ast.walk(node) if isinstance(call, ast.Call)]
        used = {name: self.names.get(name, UNKNOWN) for name in script.names(node, ast.Load)}
        reads_only = all(call in _READING_CALLS for call in calls) and not script.names(node, ast.Store)
        if reads_only and not any(value is UNKNOWN for value in used.values()):
            with contextlib.suppress(Exception):
                return eval(compile(ast.Expression(node), self.file, "eval"), used)
        return UNKNOWN


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> list[ast.stmt]:
    return script.parse(text)


def statements_of(file: str) -> list[ast.stmt]:
    return _parsed("".join(linecache.getlines(file)))


def _is_users(code: types.CodeType) -> bool:
    return not code.co_filename.startswith("<frozen") and not source.is_library(code.co_filename)


def _definition(code: types.CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    for node in ast.walk(ast.Module(statements_of(code.co_filename), [])):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return node
    return None


def _branches(step: Step, node: ast.If, until: float) -> list[ast.stmt]:
    """The branch that was taken, or both if that cannot be told."""
    for branch in (node.body, node.orelse):
        if branch and branch[0].lineno <= until <= (branch[-1].end_lineno or 0):
            return branch
    with contextlib.suppress(Exception):  # an array has no truth
        if (test := step.value(node.test)) is not UNKNOWN:
            return node.body if test else node.orelse
    return [*node.body, *node.orelse]


def _walk(body: list[ast.stmt], scope: Step, until: float = math.inf) -> Iterator[Step]:
    """The steps of `body` that end before the line `until`."""
    for node in body:
        step = scope._replace(node=node)
        if node.lineno > until:
            return
        if isinstance(node, ast.If):
            yield from _walk(_branches(step, node, until), scope, until)
        elif isinstance(node, ast.Try):
            fallbacks = [line for handler in node.handlers for line in handler.body if _is_import(line)]
            yield from _walk([*node.body, *fallbacks, *node.orelse, *node.finalbody], scope, until)
        elif isinstance(node, ast.With | ast.AsyncWith | ast.For | ast.AsyncFor | ast.While):
            if isinstance(node, ast.With) and until <= (node.end_lineno or 0):
                yield step
            yield from _walk(node.body, scope, until)
        elif (node.end_lineno or 0) < until:
            yield step
            yield from _called(step)


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _called(step: Step) -> Iterator[Step]:
    """The steps of the user's own function, if the statement is a call of one."""
    call = step.node.value if isinstance(step.node, ast.Expr | ast.Assign | ast.AnnAssign | ast.Return) else None
    function = step.value(call.func) if isinstance(call, ast.Call) else None
    if type(function) is not types.FunctionType or len(step.within) >= _DEEPEST_CALL:
        return
    code = function.__code__
    if code not in step.within and _is_users(code) and (definition := _definition(code)):
        own = dict.fromkeys([*code.co_varnames, *code.co_cellvars, *code.co_freevars], UNKNOWN)
        names = ChainMap(_imported_in(definition), own, function.__globals__, vars(builtins))
        yield from _walk(definition.body, Step(definition, code.co_filename, names, (*step.within, code)))


def _imported_in(function: ast.AST) -> dict[str, Any]:
    bound = {}
    for node in ast.walk(function):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                bound[name] = getattr(sys.modules.get(node.module or ""), "__dict__", {}).get(alias.name, UNKNOWN)
            else:
                bound[name] = sys.modules.get(alias.name if alias.asname else name, UNKNOWN)
    return bound


def _open_frames() -> list[types.FrameType]:
    """The user's calls that lead here, outermost first. Those of the main thread lead to any other."""
    threads = dict.fromkeys([threading.main_thread().ident or 0, threading.get_ident()])
    stacks = [list(traceback.walk_stack(sys._current_frames()[thread])) for thread in threads]
    return [frame for stack in stacks for frame, _ in reversed(stack) if _is_users(frame.f_code)]


def before_this_call() -> list[Step]:
    """The script's top level, or the notebook's cells, and the functions that they are in the middle of."""
    main, frames = vars(sys.modules["__main__"]), _open_frames()
    top = next((frame for frame in frames if frame.f_locals is main), None)
    if "_ih" in main:
        parts = [(f"cell {number}", _parsed(text)) for number, text in enumerate(main["_ih"])]
    else:
        parts = [(path, statements_of(path))] if (path := script.path()) else []
    steps: list[Step] = []
    for file, body in parts:
        until = top.f_lineno if top and file == parts[-1][0] else math.inf
        steps += _walk(body, Step(ast.Pass(), file, ChainMap(main, vars(builtins))), until)
    for frame in frames:
        if definition := _definition(frame.f_code):
            names = ChainMap(dict(frame.f_locals), frame.f_globals, vars(builtins))
            steps += _walk(definition.body, Step(definition, frame.f_code.co_filename, names), frame.f_lineno)
    return steps


def of_import(module: types.ModuleType) -> list[Step]:
    """The steps that importing a module of the project has run."""
    file = source.file_of(module) or ""
    return list(_walk(statements_of(file), Step(ast.Pass(), file, ChainMap(vars(module), vars(builtins)))))
