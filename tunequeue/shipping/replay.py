"""The script's imports, which each trial makes again, in their order."""

import ast
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from tunequeue.shipping import history, script, source
from tunequeue.shipping.history import Step
from tunequeue.shipping.pickling import SCRIPT_MODULES


class Imported(msgspec.Struct):
    module: str
    for_effect: bool  # the script makes no use of what the import gives it
    of_project: bool
    waits: bool = False  # a library that the fork server leaves to the trial, to keep the order


def project_modules() -> dict[str, types.ModuleType]:
    """Those that have been imported, in the order in which their imports finished."""
    files = {name: source.file_of(module) or "" for name, module in list(sys.modules.items())}
    return {
        name: sys.modules[name]
        for name, file in files.items()
        if file.endswith(".py") and name not in SCRIPT_MODULES and not source.is_library(file)
    }


def _modules_of(step: Step) -> Iterator[tuple[str, str]]:
    """Each module that a step imports, with the name that it binds."""
    node = step.node
    if isinstance(node, ast.Import):
        yield from ((alias.name, alias.asname or alias.name.partition(".")[0]) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (not node.level or step.names.get("__package__")):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), step.names.get("__package__"))
        for alias in node.names:
            yield inner if (inner := f"{base}.{alias.name}") in sys.modules else base, alias.asname or alias.name
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and call.args:
        function, name = step.value(call.func), step.value(call.args[0])
        if (function is importlib.import_module or function is __import__) and isinstance(name, str):
            yield name, ""


def _is_finished(name: str) -> bool:
    """False for a module that failed to import, and for one whose import is what starts the run."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    return name in sys.modules and name not in SCRIPT_MODULES and not getattr(spec, "_initializing", False)


def of_script(steps: Iterable[Step]) -> list[Imported]:
    steps, project = [step for step in steps if step.file.startswith("cell ") or script.path()], project_modules()
    statements = {file: history.statements_of(file) for file in {step.file for step in steps}}
    trees = [*script.top_level(), *(statement for body in statements.values() for statement in body)]
    in_use = {"*"} | script.names(ast.Module(trees, []), ast.Load)
    found: dict[str, Imported] = {}
    for module, bound in (pair for step in steps for pair in _modules_of(step)):
        if _is_finished(module) and module.partition(".")[0] not in ("tunequeue", "__future__"):
            of_project = any(f"{name}.".startswith(f"{module}.") for name in project)
            found.setdefault(module, Imported(module, True, of_project)).for_effect &= bound not in in_use
    return list(found.values())


def with_plugins(imports: list[Imported], reached: Collection[str]) -> list[Imported]:
    """Add the project's modules that were imported by a computed name: all whose files no statement has `reached`."""
    imports, finished = list(imports), {name: place for place, name in enumerate(list(sys.modules))}
    for name, module in project_modules().items() if imports else ():
        file = source.file_of(module) or ""
        by_name = file.removesuffix("/__init__.py").removesuffix(".py").endswith(f"/{name.replace('.', '/')}")
        if file not in reached and by_name and file.startswith(os.path.join(source.home(), "")) and _is_finished(name):
            later = (place for place, other in enumerate(imports) if finished[other.module] > finished[name])
            imports.insert(next(later, len(imports)), Imported(name, True, True))
    return imports


def in_order(imports: list[Imported], needed: Collection[str]) -> list[Imported]:
    """Keep the order among the imports that are made for their effect, though the fork server goes first.

    `needed` are the libraries that the trials' code imports, which are too slow to import in each trial.
    """
    after_project = False
    for imported in imports:
        top = imported.module.partition(".")[0]
        after_project |= imported.for_effect and imported.of_project
        can_wait = imported.for_effect and not imported.of_project and top not in {*needed, *sys.stdlib_module_names}
        imported.waits = after_project and can_wait
    return imports


def again(imports: Iterable[Imported], on_import: Callable[[str], None]) -> Iterator[tuple[str, BaseException]]:
    """Import them, and yield each that fails and may be missed.

    A worker need not have a library that only the script itself uses, to plot its results for example.
    """
    for imported in imports:
        if imported.of_project or imported.for_effect:  # the fork server has tried the others
            on_import(imported.module)
            try:
                importlib.import_module(imported.module)
            except (Exception, SystemExit) as error:
                yield imported.module, error
