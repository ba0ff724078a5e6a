"""Making a run's package, in the script that submits it."""

import ast
import functools
import hashlib
import linecache
import os
import pickle
import pkgutil
import sys
import time
import types
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import IO, Any

from tunequeue.shipping import editable, effects, history, imports, libraries, package, replay, script, settings, source
from tunequeue.shipping.home import HomePath
from tunequeue.shipping.module_state import HomesPickler, ModuleState, host_specific
from tunequeue.shipping.pickling import Discard, code_objects, create_it_there, globals_named, is_script_code, refusal
from tunequeue.shipping.rerun import Rerun, digests
from tunequeue.util.text import without_password

Substitute = Callable[[object], Any]  # a reduction to pickle in an object's place, or None


class _ScriptGlobals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return package.script_globals, ()


class _SurveyingPickler(HomesPickler):
    """Notes the modules and the code that it meets."""

    def __init__(self, file: IO[bytes], substitute: Substitute, state: ModuleState) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(file, state.homes, state.locals, self.buffers.append)
        self.modules = self.refers_to
        self.script_code: list[Any] = []
        self.warnings: set[str] = set()
        self._substitute = substitute
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _ScriptGlobals()

    def reducer_override(self, obj: Any) -> Any:
        if (reduction := self._substitute(obj)) is not None:
            return reduction
        if is_script_code(obj):
            self.script_code.append(obj)
        elif isinstance(obj, types.ModuleType):
            self.modules[obj.__name__] = None
        elif isinstance(obj, type | types.FunctionType | types.BuiltinFunctionType) and obj.__module__:
            self.modules[obj.__module__] = None
        elif any(base.__name__ == "TrainingArguments" for base in type(obj).__mro__):
            self.warnings.add(
                "The objective uses a TrainingArguments that was made outside it. That keeps this process's "
                "device and GPU count, and so its batch size, and gives all trials one output_dir. "
                "Make it inside the objective, with output_dir=tunequeue.current().directory."
            )
        return super().reducer_override(obj)


class _Later:
    """Pickles as what `make` returns, which is called only once all before it has been surveyed."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        made = self._make()
        return type(made), (made,)


def _advice(culprit: object) -> str:
    if singleton := effects.singleton_name(culprit):
        return (
            f"It is {singleton}, of which each process has its own. Give rerun_script=True, so that each worker sets "
            "it up as the script does, or import it and set it up inside the objective."
        )
    return f"{create_it_there(culprit)} Or give rerun_script=True, so that each worker makes its own."


class _Packer:
    def __init__(self, file: IO[bytes], substitute: Substitute) -> None:
        self._file, self._substitute = file, substitute
        self._main = vars(sys.modules["__main__"])
        self._statements = script.top_level()
        self.modules: dict[str, None] = {}
        self.optional_modules: dict[str, None] = {}
        self.functions: list[types.FunctionType] = []
        self.device_choice = ""
        self.module_state = ModuleState(self._statements, substitute)

    def _pickler(self, file: IO[bytes]) -> _SurveyingPickler:
        return _SurveyingPickler(file, self._substitute, self.module_state)

    def dump(self, what: str, obj: object, needed: bool = True) -> list[package.Span]:
        """`needed`: a worker that lacks a library which it refers to cannot serve the run."""
        pickler = self._pickler(self._file)

        def names() -> dict[str, object]:
            own = {code.__qualname__: code for code in pickler.script_code}
            bound = {name: code for name, code in own.items() if self._main.get(name) is code}
            if what == "the objective":
                functions = [code for code in pickler.script_code if isinstance(code, types.FunctionType)]
                used = {name for f in functions if f.__globals__ is self._main for name in globals_named(f)}
                choice = script.device_choice(self._statements, used)
                self.device_choice = choice.source
                bound |= {name: self._main[name] for name in choice.needs}
            return bound

        start = self._file.tell()
        try:
            pickler.dump((obj, _Later(names)))
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise refusal(what, obj, error, self._pickler, _advice) from None
        spans = [(start, self._file.tell()), *(package.write_span(self._file, b.raw()) for b in pickler.buffers)]
        if needed:
            self.modules |= pickler.modules
            self.functions += [code for code in pickler.script_code if isinstance(code, types.FunctionType)]
        else:
            self.optional_modules |= pickler.modules
        for warning in pickler.warnings:
            warnings.warn(warning, stacklevel=6)
        return spans

    def dump_libraries(self, states: dict[str, libraries.State]) -> dict[str, list[package.Span]]:
        """An entry that does not pickle stays behind, since the objective may well do without it."""
        pickles = {}
        for name, state in states.items():
            lost = [] if self._pickles(state) else [key for key in state if not self._pickles(state[key])]
            effects.say_once([f"{name}'s {getattr(key, '__name__', key)!r}, which does not pickle" for key in lost])
            pickles[name] = self.dump(name, {key: state[key] for key in state if key not in lost}, needed=False)
            self.optional_modules[libraries.KNOWN[name].module] = None
        return pickles

    def _pickles(self, obj: object) -> bool:
        try:
            self._pickler(Discard()).dump(obj)  # type: ignore[arg-type]
        except Exception:
            return False
        return True

    def values_used(self, functions: Iterable[types.FunctionType]) -> dict[str, object]:
        """The script's globals that these functions name, and those that its other functions name for them."""
        pending, used = list(functions), dict[str, object]()
        for function in pending:  # grows as it goes
            for name in globals_named(function) if function.__globals__ is self._main else ():
                if name not in used:
                    used[name] = self._main[name]
                    pending += _functions_in(used[name])
        return used

    def digests(self, objective: object) -> dict[str, bytes]:
        """Of the data that a script which runs again should come to again."""
        return digests(self._main, self.values_used(_functions_in(objective)).keys() - host_specific(self._statements))


def _functions_in(obj: object) -> list[types.FunctionType]:
    """The script's functions in a function, a partial, a class or an object of one."""
    if type(obj) in (tuple, functools.partial):
        return [found for part in (obj if type(obj) is tuple else [obj.func]) for found in _functions_in(part)]  # type: ignore[attr-defined]
    kind = obj if is_script_code(obj) else type(obj)
    members = vars(kind).values() if isinstance(kind, type) and is_script_code(kind) else [kind]
    return [member for member in members if isinstance(member, types.FunctionType)]


def _variables(steps: list[history.Step], state: ModuleState) -> dict[str, str | HomePath]:
    """What the script has set, and the fixed texts that its modules have set, which a library may read on import."""
    names = [name for step in steps for name in effects.variables_set(step) or ()]
    for step in (step for module in replay.project_modules().values() for step in history.of_import(module)):
        texts = [node.value for node in ast.walk(step.node) if isinstance(node, ast.Constant)]
        names += [name for name in effects.variables_set(step) or () if os.environ.get(name) in texts]
    return {name: state.locals.paths.find(value) or value for name, value in settings.script_variables(names).items()}


def _say_what_is_missed(
    packer: _Packer, steps: list[history.Step], usage: imports.ImportGraph, shares_environment: bool
) -> None:
    codes = {code for function in packer.functions for code in code_objects(function.__code__)}
    named = {name for code in codes for name in code.co_names}
    # What a function does that the objective calls too, each trial does for itself.
    once = [step for step in steps if not any(code in codes or code.co_name in named for code in step.within)]
    held = set(map(id, packer.values_used(packer.functions).values()))
    effects.say_once(effects.missed(once, _tops(usage.libraries), held, shares_environment))


def _with_script_imports(
    usage: imports.ImportGraph,
    steps: list[history.Step],
    further: Collection[str],
    files: dict[str, bytes],
    roots: Collection[str],
) -> tuple[list[replay.Imported], imports.ImportGraph]:
    """The script's imports, and all that trials import with those and the `further` modules added to `usage`."""

    def graph(replayed: list[replay.Imported]) -> imports.ImportGraph:
        added = imports.follow([*(imported.module for imported in replayed), *further], [], files, roots)
        return imports.ImportGraph(
            *(list(dict.fromkeys(first + then)) for first, then in zip(added, usage, strict=True))
        )

    stated = replay.of_script(steps)
    replayed = replay.with_plugins(stated, graph(stated).project_files)
    return replay.in_order(replayed, _tops(usage.libraries)), graph(replayed)


def _tops(modules: Iterable[str]) -> set[str]:
    return {name.partition(":")[0].partition(".")[0] for name in modules}


def pack(
    file: IO[bytes],
    objective: tuple[object, tuple[type, ...]],
    setup: object | None,
    include: Iterable[object],
    substitute: Substitute,
    preload: Iterable[str] = (),
    rerun: Rerun | None = None,
    shares_environment: bool = False,
) -> str:
    """Write the package, and return the digest of its code.

    `preload` names further modules that trials will use. `shares_environment`: the worker has all of our variables.
    """
    packer, pickles = _Packer(file, substitute), {}
    is_ours = type(objective[0]).__module__.startswith("tunequeue.")  # a sweep's, whose program starts afresh
    steps, states = ([], {}) if is_ours else (history.before_this_call(), libraries.take())
    if rerun:
        rerun.digests = packer.digests(objective[0])
        states = {name: state for name, state in states.items() if name == "MLflow"}  # the rest is made again
        packer.functions += _functions_in((objective[0], setup))
    else:
        pickles["objective"] = packer.dump("the objective", objective)
        if setup is not None:
            pickles["setup"] = packer.dump("the setup function", setup)
    pickles |= packer.dump_libraries(states)

    codes = [function.__code__ for function in packer.functions]
    inner = [found for code in codes for found in imports.imports_in(code) if not found.level]
    roots = source.project_roots(found.module for found in inner)
    files = source.as_imported(source.collect(roots, include))
    usage = imports.follow(packer.modules, codes, files, roots)
    replayed, whole = _with_script_imports(usage, steps, packer.optional_modules, files, roots)

    installed = {module.name for module in pkgutil.iter_modules()} | _tops(sys.modules)
    needed = _tops([*packer.modules, *(found.module for found in inner if not found.guarded)])
    main = sys.modules["__main__"]
    names = {code.co_filename for code in codes if not source.is_library(code.co_filename)}
    names |= {script.path() or ""} if rerun else set()
    texts = {name: "".join(linecache.getlines(name)) for name in sorted(names)}
    packages = editable.add(files, _tops(whole.libraries) | editable.maybe_packages(files))
    manifest = package.Manifest(
        pickles=pickles,
        files=files,
        included=[path for path in files if not path.endswith(source.SOURCE_SUFFIXES)],
        roots=list(roots),
        search_path=[entry for entry in source.search_path() if entry not in roots or roots[entry] is not None],
        directory=os.getcwd(),
        made=time.time(),
        place=source.place(os.getcwd()),
        packages=packages,
        script=script.path() if rerun else source.file_of(main),
        package=main.__package__,
        argv=[without_password(argument) for argument in sys.argv],
        texts=texts,
        libraries=[*whole.libraries, *preload],
        project_files=whole.project_files,
        module_values=packer.module_state.drawn() if rerun else packer.module_state.of(whole.project_files),
        required=sorted(needed & _tops(usage.libraries) & installed),
        installed=sorted(installed),
        device_choice=packer.device_choice,
        settings=settings.capture(),
        imports=[] if rerun else replayed,
        variables={} if is_ours or rerun else _variables(steps, packer.module_state),
        rerun=rerun,
    )
    package.write_manifest(file, manifest)
    if not rerun:
        _say_what_is_missed(packer, steps, usage, shares_environment)

    digest = hashlib.sha256()
    for path, content in sorted(files.items()):
        digest.update(os.path.relpath(path, source.home()).encode() + hashlib.sha256(content).digest())
    for text in sorted(texts.values()):
        digest.update(text.encode())
    return digest.hexdigest()[:12]
