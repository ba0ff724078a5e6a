"""The old names of modules that have moved. Pickles that users stored with a release still use them."""

import importlib
import importlib.machinery
import sys
import types

_MOVED = {
    "tunequeue.frameworks": "tunequeue.trial.frameworks",
    "tunequeue.policy.population": "tunequeue.schedulers.pbt.scheduler",
    "tunequeue.run": "tunequeue.client.run",
    "tunequeue.search": "tunequeue.client",
    "tunequeue.search.confirmation": "tunequeue.client.confirm",
    "tunequeue.steering": "tunequeue.client.drain",
    "tunequeue.storage": "tunequeue.client.storage",
    "tunequeue.study": "tunequeue.client.study",
}


class MovedModules:
    """An import hook that answers an old name with the module at its new place."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])
