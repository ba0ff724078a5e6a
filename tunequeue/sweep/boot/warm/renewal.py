"""What libraries draw or note for their process as they are imported, and what each forked program needs anew."""

from __future__ import annotations

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .recording import Recording

_LEAST_ENTROPY = 2**64  # NumPy draws 128 bits for a generator that is given no seed


class Renewal:
    def __init__(self, recording: Recording, gc: Any) -> None:
        self._recording, self._gc = recording, gc
        self._surveyed = 0  # steps
        self._unseeded: list[Any] = []  # NumPy's generators
        self._own_ids: list[tuple[dict[str, Any], str]] = []

    def survey(self) -> None:
        """In the template, after its imports."""
        if self._surveyed == len(self._recording.steps):
            return
        self._surveyed = len(self._recording.steps)
        if kind := getattr(sys.modules.get("numpy.random"), "BitGenerator", None):
            found = [item for item in self._gc.get_objects() if kind in type(item).__mro__]
            entropies = [getattr(bits._seed_seq, "entropy", None) for bits in found]
            self._unseeded += [bits for bits, n in zip(found, entropies) if type(n) is int and n >= _LEAST_ENTROPY]
        pid, namespaces = os.getpid(), [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        self._own_ids = [
            (namespace, key)
            for namespace in namespaces
            for key, value in namespace.items()
            if type(value) is int and value == pid and "pid" in key.lower()
        ]
        if weakref := sys.modules.get("weakref"):
            for finalizer in list(weakref.finalize._registry):  # they clean up what all programs share
                finalizer.atexit = False
        self._gc.freeze()  # a collection in a program would touch, and so copy, every page of the template

    def renew(self) -> None:
        """In a program, while the template's modules are still in `sys.modules`."""
        modules: dict[str, Any] = sys.modules
        for generator in self._recording.unseeded:
            generator.seed()
        for bits in self._unseeded:
            bits.state = type(bits)().state
        if hasattr(modules.get("torch"), "default_generator"):
            modules["torch"].default_generator.seed()
        for namespace, key in self._own_ids:
            namespace[key] = os.getpid()
        if "weakref" in modules:
            modules["weakref"].finalize._registered_with_atexit = False
        if "threading" in modules:
            modules["threading"].main_thread()._native_id = _thread.get_native_id()
        if logging := modules.get("logging"):
            logging._startTime = time.time_ns() if type(logging._startTime) is int else time.time()
