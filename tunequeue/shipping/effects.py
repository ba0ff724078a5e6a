"""What a script has done to libraries only for the effect, and which of that its trials will lack."""

import ast
import fnmatch
import os
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from tunequeue.shipping import script, settings, source
from tunequeue.shipping.history import UNKNOWN, Step
from tunequeue.shipping.pickling import SCRIPT_MODULES
from tunequeue.util.text import plain

_CARRIED = (
    *("tunequeue.*", "optuna.*", "logging.*", "omegaconf.*", "hydra.*", "gym.*regist*", "gymnasium.*regist*"),
    *("sys.path*", "sys.argv*", "sys.setrecursionlimit", "site.*", "*multiprocessing*.set_start_method"),
    *("mlflow*.set_tracking_uri", "mlflow*.set_registry_uri", "mlflow*.set_experiment", "mlflow*_run"),
    *("torch*.set_default_d*", "torch*.set_float32_matmul_precision", "torch*deterministic*", "torch*anomaly*"),
    *("torch*.set_grad_enabled", "torch*.set_sharing_strategy", *(f"torch*.{flag}" for flag in settings.TORCH_FLAGS)),
    *("keras*.set_floatx", "keras*_policy", "keras*.set_image_data_format", "numpy*.seterr", "sklearn*config*"),
    *("matplotlib.use", "matplotlib*.switch_backend"),
)
# What only concerns the script's own process, the look of its output, or resources that the pool hands out.
_OF_NO_CONCERN = (
    *("builtins.*", "atexit.*", "signal.*", "_signal.*", "gc.*", "faulthandler.*", "tracemalloc.*", "IPython.*"),
    *("sys.std*", "sys.*hook", "sys.dont_write_bytecode", "sys.tracebacklimit", "setproctitle.*", "nest_asyncio.*"),
    *("rich.*", "colorama.*", "coloredlogs.*", "absl.logging.*", "loguru*.remove", "pandas.options.display.*"),
    *("pandas*.chained_assignment", "pandas.plotting.*", "mlflow*.set_*tag*", "torch.cuda.set_device"),
    *("*.set_memory_growth", "*.set_visible_devices", "tensorflow*.get_logger.*", "*.setLevel"),
)
# What has been set up in these matters only to trials that use them.
_SELF_CONTAINED = ({"matplotlib", "seaborn", "pylab"}, {"plotly"}, {"wandb"}, {"streamlit"})
# In these, a call changes the library only if its name says so. In any other, unless its name says not.
_FAMILIAR = {
    *sys.stdlib_module_names,
    *("numpy", "scipy", "pandas", "polars", "sklearn", "joblib", "torch", "torchvision", "tensorflow", "keras", "jax"),
    *("transformers", "datasets", "lightning", "pytorch_lightning", "xgboost", "lightgbm", "cv2", "PIL", "mlflow"),
    *("psutil", "yaml", "requests", "h5py", "skimage", "optuna_dashboard"),
    *(library for family in _SELF_CONTAINED for library in family),
}
_CHANGES = re.compile(
    r"(set|(un)?register|enable|disable|use|add_|(un)?patch|config|init|install|update|override|activate|append|"
    r"insert|extend|autolog|load_library|umask|field_size_limit|rc$|pickle$)"
)
_MODES = re.compile("autocast|config|backend|patch|options?_|localcontext|scope")
_HARMLESS_WORDS = {
    *("seed", "seeds", "reseed", "determinism", "print", "printoptions", "verbosity", "verbose", "logging"),
    *("loglevel", "progress", "warning", "warnings", "threads"),
}
_PASSING_WORDS = {
    *("pprint", "cprint", "echo", "secho", "show", "display", "plot", "summary", "log", "info", "debug", "warn"),
    *("error", "success", "exception", "critical", "save", "dump", "write", "imwrite", "imsave", "export", "copy"),
    *("download", "fetch", "extract", "mkdir", "mkdirs", "makedirs", "dir", "dirs", "folder", "check", "assert"),
    *("validate", "verify", "shuffle", "sleep", "wait", "close", "flush", "finish", "login", "fit", "train"),
}
_MOST_LINES = 8


class Effect(NamedTuple):
    name: str  # dotted, from the library on
    call: ast.Call | None  # else it is plain from its form that it changes the library


def singleton_name(obj: object, known_as: str = "") -> str | None:
    """The dotted name under which a library holds this object for the whole process, if one does.

    An object of a library's own class is sought in that library, and a plain container by the name it is `known_as`.
    """
    library = type(obj).__module__.partition(".")[0]
    is_plain = library in ("builtins", "collections", "types", "argparse")
    for module_name, module in reversed(list(sys.modules.items())):  # a package before its parts
        if is_plain or module_name.partition(".")[0] == library:
            held = getattr(module, "__dict__", {})
            names = [name for name in ([known_as] if is_plain else list(held)) if name in held and held[name] is obj]
            if names and (module_name == "sys" or source.is_library(source.file_of(module) or "")):
                return f"{module_name}.{names[0]}"
    return None


def _library_name(obj: Any, known_as: str) -> str | None:
    """The dotted name of a library's module, class, function or singleton."""
    kind = type(obj)
    if kind is types.MethodType:
        return (owner := _library_name(obj.__self__, "")) and f"{owner}.{obj.__name__}"
    if not issubclass(kind, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType):
        return singleton_name(obj, known_as)
    module = obj.__name__ if issubclass(kind, types.ModuleType) else obj.__module__
    file = source.file_of(sys.modules.get(module or ""))
    if not module or module in SCRIPT_MODULES or (file and not source.is_library(file)):
        return None
    return str(module) if issubclass(kind, types.ModuleType) else f"{module}.{obj.__name__}"


def _reached(step: Step, node: ast.expr) -> str | None:
    """The dotted name of what `node` reaches in a library, or None if it is the user's own."""
    if isinstance(node, ast.Subscript):
        return _reached(step, node.value)
    if isinstance(node, ast.Call):  # `decimal.getcontext()` gives the library's object, and most calls a new one
        getter = _reached(step, node.func) or ""
        return getter if re.search(r"\.(get_?(context|logger|config|settings)|instance)$", getter, re.I) else None
    if isinstance(node, ast.Attribute):
        if owner := _reached(step, node.value):
            return f"{owner}.{node.attr}"
        if not issubclass(type(step.value(node.value)), types.ModuleType):
            return None
    value = step.value(node) if isinstance(node, ast.Name | ast.Attribute) else UNKNOWN
    return None if value is UNKNOWN else _library_name(value, ast.unparse(node).rpartition(".")[2])


def _effects(step: Step) -> Iterator[Effect]:
    node = step.node
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        if step.value(call.func) is setattr and call.args and (name := _reached(step, call.args[0])):
            yield Effect(name, None)
        elif name := _reached(step, call.func):
            yield Effect(name, call)
    elif isinstance(node, ast.With):  # one that the run is started within
        for entered in (item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)):
            if (name := _reached(step, entered.func)) and _MODES.search(name.rpartition(".")[2]):
                yield Effect(name, None)
    elif isinstance(node, ast.FunctionDef | ast.ClassDef):
        for decorator in node.decorator_list:
            name = _reached(step, decorator.func if isinstance(decorator, ast.Call) else decorator)
            if name and "regist" in name.lower():
                yield Effect(name, None)
    for target, _ in script.assigned(node):
        if isinstance(target, ast.Attribute | ast.Subscript) and (owner := _reached(step, target.value)):
            yield Effect(f"{owner}.{target.attr}" if isinstance(target, ast.Attribute) else owner, None)


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name.replace("log_level", "loglevel"))}


def _is_missed(effect: Effect, step: Step, used: Collection[str], travelling: Collection[int]) -> bool:
    """Whether trials may compute something else for lack of this effect."""
    library, last, call = effect.name.partition(".")[0], effect.name.rpartition(".")[2], effect.call
    first = step.value(call.args[0]) if call and call.args else None
    if any(fnmatch.fnmatchcase(effect.name, pattern) for pattern in (*_CARRIED, *_OF_NO_CONCERN)):
        return False
    if any(library in family and family.isdisjoint(used) for family in _SELF_CONTAINED):
        return False
    if library == "warnings":
        return isinstance(first, str) and first == "error"
    if library == "pandas" and isinstance(first, str) and re.match("display|max_|width|precision|mode.chained", first):
        return False
    if _words(last) & _HARMLESS_WORDS or first is sys.stdout or first is sys.stderr:
        return False
    if call is None or _CHANGES.match(last):
        return True
    # A function that is given data which the objective holds, and returns nothing, has changed that data.
    return library not in _FAMILIAR and not _words(last) & _PASSING_WORDS and id(first) not in travelling


def variables_set(step: Step) -> list[str] | None:
    """The environment variables that a step sets, with "" for one whose name it computes. None for other steps."""
    node, keys = step.node, list[ast.expr | None]()
    if isinstance(node, ast.Assign | ast.AugAssign):
        targets = [target for target, _ in script.assigned(node)]
        keys += [t.slice for t in targets if isinstance(t, ast.Subscript) and step.value(t.value) is os.environ]
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        if isinstance(call.func, ast.Attribute) and step.value(call.func.value) is os.environ:
            if method == "setdefault":
                keys += call.args[:1]
            elif method == "update":
                keys += [key for given in call.args for key in (given.keys if isinstance(given, ast.Dict) else [None])]
                keys += [ast.Constant(keyword.arg) for keyword in call.keywords]
        elif getattr(step.value(call.func), "__name__", "") == "load_dotenv":
            keys.append(None)
    return [key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else "" for key in keys] or None


def missed(
    steps: Iterable[Step], used: Collection[str], travelling: Collection[int], shares_environment: bool
) -> list[str]:
    """The lines whose effect trials lack, each as `file:line: text`.

    `used` are the libraries that the trials' code imports, and `travelling` the ids of the objects that it holds.
    """
    lines = []
    for step in steps:
        if (variables := variables_set(step)) is not None:
            lacking = not shares_environment and not all(map(settings.reaches_trials, variables))
            names = [f"os.environ[{name!r}]" for name in variables if name and not settings.reaches_trials(name)]
        else:
            names = [effect.name for effect in _effects(step) if _is_missed(effect, step, used, travelling)]
            lacking = bool(names)
        if lacking:
            lines.append(f"{_place(step)}: {_shown(step, names if variables else [])}")
    return list(dict.fromkeys(lines))


def _place(step: Step) -> str:
    node, file = step.node, step.file
    line = node.decorator_list[0].lineno if isinstance(node, ast.FunctionDef | ast.ClassDef) else node.lineno
    return f"{os.path.relpath(file, source.home()) if os.path.isabs(file) else file}, line {line}"


def _shown(step: Step, variables: list[str]) -> str:
    """A variable's value is left out, as it may be a secret."""
    text = ", ".join(variables) or ast.unparse(step.node).strip().partition("\n")[0]
    return plain(text if len(text) <= 100 else f"{text[:97]}...")


_said: set[str] = set()


def say_once(lines: list[str]) -> None:
    """Not as a warning, which many scripts turn off."""
    if not (new := [line for line in lines if line not in _said]):
        return
    _said.update(new)
    more = [f"and {len(new) - _MOST_LINES} more"] if len(new) > _MOST_LINES else []
    print(
        "tunequeue: trials do not run the script's top level, so they lack the effect of:",
        *(f"  {line}" for line in [*new[:_MOST_LINES], *more]),
        "If they need it, give rerun_script=True, or move it into the objective or a setup= function.",
        sep="\n",
        file=sys.stderr,
    )
