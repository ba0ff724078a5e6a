"""Which library modules a run uses, so that its fork server can import them once for all trials."""

import dis
import os
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tunequeue.shipping.pickling import code_objects


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()
    level: int = 0
    guarded: bool = False  # within a `try`, and so perhaps optional


def imports_in(code: types.CodeType) -> Iterator[Import]:
    for inner in code_objects(code):
        bytecode = dis.Bytecode(inner)
        # A generator's whole body lies in an implicit handler, which makes its imports count as optional.
        guards = [range(entry.start, entry.end) for entry in bytecode.exception_entries]  # type: ignore[attr-defined]
        steps = [step for step in bytecode if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                guarded = any(step.offset in with_retry for with_retry in guards)
                yield Import(step.argval, names.argval or (), level.argval, guarded)


class ImportGraph(NamedTuple):
    libraries: list[str]  # modules, and `module:name` for names that may be loaded lazily
    project_files: list[str]


def follow(
    modules: Iterable[str], codes: Iterable[types.CodeType], files: dict[str, bytes], roots: Iterable[str]
) -> ImportGraph:
    """Everything that `modules` and `codes` import, through the project's files and on to the libraries."""
    codes, roots = list(codes), list(roots)
    project_tops = {
        os.path.relpath(f, r).split(os.sep)[0].split(".")[0] for r in roots for f in files if f.startswith(r)
    }
    pending = [(Import(module), "") for module in modules]
    pending += [(found, "") for code in codes for found in imports_in(code)]
    libraries: dict[str, None] = {}
    visited: dict[str, None] = {}
    for found, package in pending:  # grows as it goes
        base = package.rsplit(".", found.level - 1)[0] if found.level else ""
        module = ".".join(filter(None, [base, found.module]))
        if module.partition(".")[0] not in project_tops:
            if module and module != "__main__":
                libraries.update(dict.fromkeys([module, *(f"{module}:{n}" for n in found.names if n != "*")]))
            continue
        parts = module.split(".")
        for dotted in [*(parts[: n + 1] for n in range(len(parts))), *([*parts, name] for name in found.names)]:
            for root in roots:
                stem = os.path.join(root, *dotted)
                for path, inside in ((f"{stem}/__init__.py", dotted), (f"{stem}.py", dotted[:-1])):
                    if path in files and path not in visited:
                        visited[path] = None
                        if code := _compile(files[path], path):
                            codes.append(code)
                            pending += [(inner, ".".join(inside)) for inner in imports_in(code)]
    uses_optimizer = any(name.startswith("torch.optim") for name in libraries) or any(
        "optim" in inner.co_names for code in codes for inner in code_objects(code)
    )
    if uses_optimizer and any(name.partition(".")[0] == "torch" for name in libraries):
        libraries["torch._dynamo"] = None  # the first optimizer imports it, which takes as long as torch itself
    return ImportGraph(list(libraries), list(visited))


def _compile(source: bytes, path: str) -> types.CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None  # the trial that imports it will say so
