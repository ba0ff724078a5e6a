"""All that a run's trials share on one worker: its package, its libraries, its journal and its data."""

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import TrialState

from tunequeue.errors import ShippingError
from tunequeue.forkserver.protocol import PrepareRun
from tunequeue.model import Attempt
from tunequeue.optuna_ext.storage import JournalsStorage
from tunequeue.shipping import settings, source
from tunequeue.shipping.frozen import FrozenSource
from tunequeue.shipping.package import Package
from tunequeue.shipping.pickling import SCRIPT_MODULES
from tunequeue.store import artifacts, catalog
from tunequeue.store.client import Store
from tunequeue.util.text import slug

PACKAGE_VARIABLE = "TUNEQUEUE_TRIAL_PACKAGE"


class TrialStorage(JournalsStorage):
    """Keeps back the result of the running trial, which its worker commits once its processes are gone."""

    def __init__(self, store: Store, study: catalog.StudyEntry) -> None:
        super().__init__(store)
        self.trial_id = -1
        self._study = study
        self._own_directions = super().get_study_directions(study.id)

    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Sequence[float] | None = None) -> bool:
        return trial_id == self.trial_id or super().set_trial_state_values(trial_id, state, values)

    # Hyperband asks for these two at every step, and they never change.
    def get_study_id_from_name(self, study_name: str) -> int:
        return self._study.id if study_name == self._study.name else super().get_study_id_from_name(study_name)

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return self._own_directions if study_id == self._study.id else super().get_study_directions(study_id)


class RunRuntime:
    def __init__(self, spec: PrepareRun) -> None:
        self.spec, self.run = spec, spec.run
        self.scratch = Path(spec.scratch)
        self.store = Store(spec.url)
        self.study = catalog.by_id(self.store, self.run.study)
        self.storage = TrialStorage(self.store, self.study)
        self.journal = self.storage._journal(self.run.study)
        self.data: Any = None
        self.at_exit: list[Callable[[], object]] = []
        self._tried: set[str] = set()
        first = not (self.scratch / "package").exists()
        if first:
            self._fetch()
        self.package = Package(self.scratch / "package")
        self._frozen_source = FrozenSource(self.package.manifest, self.scratch / "source")
        if first:
            self._frozen_source.unpack()

    def _fetch(self) -> None:
        location, target = self.run.package, self.scratch / "package"
        try:
            if path := artifacts.local_path(location):
                target.symlink_to(path.resolve(strict=True))
                return
            with artifacts.open_bytes(self.store, self.run.study, location) as remote, target.open("wb") as file:
                shutil.copyfileobj(remote, file, 2**22)
        except FileNotFoundError as error:
            raise ShippingError(
                f"the objective is too large for Redis, and lies where this worker cannot read it ({error}). "
                "Load the data in a setup= function, or give artifacts= a place that all hosts reach"
            ) from None

    def enter(self) -> None:
        """Become the script, as far as its code can tell, and import its libraries."""
        main = types.ModuleType("__main__")
        sys.modules.update(dict.fromkeys(SCRIPT_MODULES, main))
        # multiprocessing's spawned children import this in place of the script.
        main.__spec__ = importlib.machinery.ModuleSpec("tunequeue.trial.respawned", None)
        os.environ[PACKAGE_VARIABLE] = str(self.scratch)
        self._frozen_source.activate(vars(main))
        for name in self.package.manifest.required:
            if name not in sys.modules and importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self.preload(self.package.manifest.libraries)
        self._frozen_source.precompile()

    def preload(self, libraries: Iterable[str]) -> None:
        for library in libraries:
            if library not in self._tried:
                self._tried.add(library)
                module, _, name = library.partition(":")
                with contextlib.suppress(Exception):  # a trial that needs it meets the error itself
                    __import__(module, fromlist=[name] if name else [])

    def set_up(self) -> None:
        if "setup" not in self.package.manifest.pickles:
            return
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            settings.apply(self.package.manifest.settings)
            with self._keeping_exit_hooks():
                setup = self.package.load("setup")
                settings.apply_logging(self.package.manifest.settings)
                self.data = setup()
        finally:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
        self._frozen_source.forget_if_device_bound()

    @contextlib.contextmanager
    def _keeping_exit_hooks(self) -> Iterator[None]:
        """What `setup` leaves to be cleaned up at exit must outlast the first trial's exit."""
        register = atexit.register

        def keep(hook: Callable[..., object], *args: object, **kwargs: object) -> Callable[..., object]:
            if source.is_library(sys._getframe(1).f_code.co_filename):
                return register(hook, *args, **kwargs)
            self.at_exit.append(functools.partial(hook, *args, **kwargs))
            return hook

        atexit.register = keep  # type: ignore[assignment]
        try:
            yield
        finally:
            atexit.register = register

    def keep_finalizers(self) -> None:
        """They clean up what all trials share. torch's alone would cost each trial's exit 35 ms."""
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if finalizer.atexit:
                finalizer.atexit = False
                self.at_exit.append(finalizer)

    def attempt_scratch(self, attempt: Attempt) -> Path:
        return self.scratch / f"attempt-{attempt.id}"

    def outputs(self, number: int) -> Path:
        root = artifacts.find_folder(self.run.folder) or Path(self.spec.home) / artifacts.FOLDER_NAME
        path = root / "outputs" / f"{slug(self.study.name)}-{self.study.uid}" / str(number)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def lacks(self, error: BaseException) -> str | None:
        """The package that this host is missing and the submitter has, if that is what `error` says."""
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            return error.name if error.name in self.package.manifest.installed else None
        return None
