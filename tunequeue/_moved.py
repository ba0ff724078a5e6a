"""The old names of modules that have moved. Pickles that users stored with a release still use them."""

import importlib
import importlib.machinery
import sys
import types

_MOVED = {
    "frameworks": "trial.frameworks",
    "policy.population": "schedulers.pbt.scheduler",
    "run": "client.run",
    "search": "client",
    "search.confirmation": "client.confirm",
    "steering": "client.drain",
    "storage": "client.storage",
    "store.link": "store.client",
    "store.storage": "optuna_ext.storage",
    "study": "client.study",
    "trial.shared_study": "optuna_ext.shared_study",
}
# cloudpickle imports each module whose name a function's words spell, so these need only exist.
_GONE = """
    connection following policy.options policy.records policy.seats policy.waits processes progress search.advice
    search.lineage search.mutation shipping.snapshot status store.entries store.journal store.ledger
    store.optuna_private store.replica store.upkeep submission text trial.evolution trial.exhaustion trial.ranks
    trial.rendezvous trial.shared trial.stage trial.views trial.wire
"""
_OLD_NAMES = {f"tunequeue.{name}": _MOVED.get(name) for name in (*_MOVED, *_GONE.split())}


class MovedModules:
    """An import hook that answers an old name with the module at its new place."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _OLD_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if new_name := _OLD_NAMES[module.__name__]:
            sys.modules[module.__name__] = importlib.import_module(f"tunequeue.{new_name}")
