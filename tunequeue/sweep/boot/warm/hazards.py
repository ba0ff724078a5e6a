"""In a template: finding what an import has done that forked programs would share, lose, or get at the wrong time."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import io
import os
import sys

from . import is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/nvidia", "/dev/dxg")  # NVML's are, and CUDA has threads too
_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # Arrow's allocator, which does without it after a fork


def _of_torch(torch: Any) -> object:
    asked = ("get_default_dtype", "is_grad_enabled", "are_deterministic_algorithms_enabled")
    backends = ("_get_cublas_allow_tf32", "_get_cudnn_benchmark", "_get_cudnn_deterministic")
    functions = [*map(vars(torch).get, asked), *map(vars(torch._C).get, backends)]
    return torch.get_rng_state().tolist(), [function() for function in functions if function]


# By module: what other libraries must leave as it is, since a program may set it before it imports them.
STATES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "sys": ("replaces a standard stream", lambda module: (module.stdin, module.stdout, module.stderr)),
    "os": ("changes the current folder", lambda module: module.getcwd()),
    "_signal": ("handles a signal", lambda _: list(map(_signal.getsignal, range(1, _signal.NSIG)))),
    "logging": ("configures logging", lambda module: (module.root.level, list(module.root.handlers))),
    "random": ("uses Python's random generator", lambda module: module.getstate()),
    "numpy.random": (
        "uses NumPy's random generator",
        lambda module: [repr(module.get_state()[2:]), *module.get_state()[1]],
    ),
    "torch": ("changes torch's settings or uses its random generator", _of_torch),
}


class Hazard(BaseException):
    """Completes "On import, it ...". Libraries that try an import must not catch it."""


def read(path: str) -> str:
    with io.FileIO(path) as file:
        return os.fsdecode(file.read())


def mappings() -> set[tuple[str, str]]:
    """The permissions and the file of each part of this process's memory that has one."""
    lines = (line.split(None, 5) for line in read("/proc/self/maps").splitlines())
    return {(fields[1], fields[5]) for fields in lines if fields[5:] and fields[5].startswith("/")}


def open_files() -> set[tuple[int, str]]:
    links = {int(number): f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")}
    return {(number, os.readlink(link)) for number, link in links.items() if os.path.lexists(link)}


def _has_threads() -> bool:
    others = (task for task in os.listdir("/proc/self/task") if int(task) != os.getpid())
    try:
        return any(read(f"/proc/self/task/{task}/comm").strip() not in _HARMLESS_THREADS for task in others)
    except OSError:  # one has just ended
        return _has_threads()


def check_process(files_before: set[tuple[int, str]], mapped: set[tuple[str, str]]) -> None:
    """`mapped` is what the import has added to `mappings`."""
    opened = [path for _, path in open_files() - files_before]
    torch = sys.modules.get("torch")
    if any("nvidia-uvm" in path for path in opened) or (hasattr(torch, "cuda") and torch.cuda.is_initialized()):  # type: ignore[union-attr]
        raise Hazard("starts CUDA")
    if _has_threads():
        if not (pid := os.fork()):  # OpenBLAS ends its threads for a fork, and starts them again when it needs them
            os._exit(0)
        os.waitpid(pid, 0)
        if _has_threads():
            raise Hazard("starts threads")
    if kept := [path for path in opened if not path.startswith(_HARMLESS_FILES)]:
        raise Hazard(f"keeps {kept[0]} open")
    if any(mode == "rw-s" and not path.startswith(_HARMLESS_FILES) for mode, path in mapped):
        raise Hazard("makes a lock or memory that processes share")


def namespaces(deep: bool) -> list[tuple[str, Any, dict[Any, Any]]]:
    """Each module's name, its dict, and a copy. `deep`: also those of installed modules' classes and public dicts."""
    found: list[Any] = []
    for name, module in list(sys.modules.items()):
        if type(namespace := getattr(module, "__dict__", None)) is not dict or namespace.get("__name__") != name:
            continue
        found.append((name, namespace, namespace.copy()))
        for key, value in namespace.items() if deep and is_installed(str(namespace.get("__file__"))) else ():
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                found.append((name, vars(value), vars(value).copy()))
            elif type(value) is dict and not key.startswith("_"):
                found.append((name, value, value.copy()))
    return found


def differs(namespace: Any, copy: dict[Any, Any]) -> bool:
    """Quick, as a dict asks its values only when they are other objects."""
    try:
        return bool(namespace != copy)
    except Exception:  # an array's answer has no truth
        return True
