"""Making a run's package, in the script that submits it."""

import hashlib
import linecache
import os
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import IO, Any

from tunequeue.shipping import imports, package, script, settings, source
from tunequeue.shipping.module_state import ModuleState, Name
from tunequeue.shipping.pickling import Pickler, globals_named, is_script_code, refusal
from tunequeue.util.text import without_password

Substitute = Callable[[object], Any]  # a reduction to pickle in an object's place, or None


class _ScriptGlobals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return package.script_globals, ()


class _SurveyingPickler(Pickler):
    """Notes the modules and the code that it meets."""

    def __init__(self, file: IO[bytes], substitute: Substitute, homes: dict[int, Name]) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(file, self.buffers.append)
        self.modules: dict[str, None] = {}
        self.script_code: list[Any] = []
        self.warnings: set[str] = set()
        self._substitute, self._homes = substitute, homes
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _ScriptGlobals()

    def persistent_id(self, obj: object) -> Name | None:
        if home := self._homes.get(id(obj)):
            self.modules[home[0]] = None
        return home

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


class _Packer:
    def __init__(self, file: IO[bytes], substitute: Substitute) -> None:
        self._file, self._substitute = file, substitute
        self._main = vars(sys.modules["__main__"])
        self._statements = script.top_level()
        self.modules: dict[str, None] = {}
        self.functions: list[types.FunctionType] = []
        self.device_choice = ""
        self.module_state = ModuleState(self._statements, substitute)

    def _pickler(self, file: IO[bytes]) -> _SurveyingPickler:
        return _SurveyingPickler(file, self._substitute, self.module_state.homes)

    def dump(self, what: str, obj: object) -> list[package.Span]:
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
            raise refusal(what, obj, error, self._pickler) from None
        spans = [(start, self._file.tell()), *(package.write_span(self._file, b.raw()) for b in pickler.buffers)]
        self.modules |= pickler.modules
        self.functions += [code for code in pickler.script_code if isinstance(code, types.FunctionType)]
        for warning in pickler.warnings:
            warnings.warn(warning, stacklevel=6)
        return spans


def pack(
    file: IO[bytes],
    objective: object,
    setup: object | None,
    include: Iterable[object],
    substitute: Substitute,
    preload: Iterable[str] = (),
) -> str:
    """Write the package, and return the digest of its code. `preload` names further modules that trials will use."""
    packer = _Packer(file, substitute)
    pickles = {"objective": packer.dump("the objective", objective)}
    if setup is not None:
        pickles["setup"] = packer.dump("the setup function", setup)

    codes = [function.__code__ for function in packer.functions]
    inner = [found for code in codes for found in imports.imports_in(code) if not found.level]
    roots = source.project_roots(found.module for found in inner)
    files = source.as_imported(source.collect(roots, include))
    usage = imports.follow(packer.modules, codes, files, roots)
    installed = {module.name for module in pkgutil.iter_modules()} | {name.partition(".")[0] for name in sys.modules}
    needed = {name.partition(".")[0] for name in [*packer.modules, *(i.module for i in inner if not i.guarded)]}
    libraries = {name.partition(":")[0].partition(".")[0] for name in usage.libraries}
    names = {code.co_filename for code in codes if not source.is_library(code.co_filename)}
    texts = {name: "".join(linecache.getlines(name)) for name in sorted(names)}
    main = sys.modules["__main__"]
    manifest = package.Manifest(
        pickles=pickles,
        files=files,
        included=[path for path in files if not path.endswith(source.SOURCE_SUFFIXES)],
        roots=list(roots),
        search_path=[entry for entry in source.search_path() if entry not in roots or roots[entry] is not None],
        directory=os.getcwd(),
        script=source.file_of(main),
        package=main.__package__,
        argv=[without_password(argument) for argument in sys.argv],
        texts=texts,
        libraries=[*usage.libraries, *preload],
        project_files=usage.project_files,
        module_values=packer.module_state.of(usage.project_files),
        required=sorted(needed & libraries & installed),
        installed=sorted(installed),
        device_choice=packer.device_choice,
        settings=settings.capture(),
    )
    package.write_manifest(file, manifest)

    digest = hashlib.sha256()
    for path, content in sorted(files.items()):
        digest.update(os.path.relpath(path, source.home()).encode() + hashlib.sha256(content).digest())
    for text in sorted(texts.values()):
        digest.update(text.encode())
    return digest.hexdigest()[:12]
