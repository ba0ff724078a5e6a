"""Dividing a trial's threads among joblib's processes.

joblib does that by itself, but takes a variable such as OMP_NUM_THREADS for the user's wish for each process. With
those that the pool sets, a trial of eight cores would run eight processes of eight threads.
"""

from __future__ import annotations

import os

from . import THREADS, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any


def give(names: Iterable[str], threads: int) -> None:
    """Set these variables, and record that the pool has done so."""
    values = dict.fromkeys(names, str(threads))
    os.environ.update(values)
    os.environ[THREADS] = " ".join(map("=".join, values.items()))


def given() -> dict[str, int]:
    """The variables that the pool has set, but for those that the program has changed since."""
    pairs = (pair.partition("=") for pair in os.environ.get(THREADS, "").split())
    return {name: int(value) for name, _, value in pairs if os.environ.get(name) == value}


def install(settings: None, on_pool: Callable[[int], object] | None = None) -> None:
    """`on_pool` hears the number of processes whenever joblib is about to use some."""

    def wrap(backends: Any) -> None:
        prepare = backends.LokyBackend._prepare_worker_env

        def prepare_divided(backend: Any, n_jobs: int) -> Any:
            env = prepare(backend, n_jobs)
            if backend.inner_max_num_threads is None:
                env.update({name: str(max(threads // n_jobs, 1)) for name, threads in given().items() if name in env})
            if on_pool:
                on_pool(n_jobs)
            return env

        backends.LokyBackend._prepare_worker_env = prepare_divided

    when_imported("joblib._parallel_backends", wrap)
