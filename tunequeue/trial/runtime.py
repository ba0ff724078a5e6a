"""All that a run's trials share on one worker: its package, its libraries, its journal and its data."""

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import math
import os
import shutil
import signal
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from tunequeue.errors import ShippingError, Unavailable
from tunequeue.forkserver.protocol import PrepareRun
from tunequeue.model import Attempt, Outputs
from tunequeue.optuna_ext.in_trial import TrialStorage, TrialStudy
from tunequeue.shipping import settings, source
from tunequeue.shipping.frozen import FrozenSource
from tunequeue.shipping.package import Package
from tunequeue.shipping.pickling import SCRIPT_MODULES
from tunequeue.shipping.rerun import digests
from tunequeue.store import artifacts, catalog, copies, ops
from tunequeue.store.client import Store
from tunequeue.trial import gpu_variable, rerun, resources
from tunequeue.trial.inherited import Inherited
from tunequeue.trial.script_state import ScriptState
from tunequeue.util.temporary import Backup, make_private
from tunequeue.util.text import storable

PACKAGE_VARIABLE = "TUNEQUEUE_TRIAL_PACKAGE"


class RunRuntime:
    def __init__(self, spec: PrepareRun, on_loading: Callable[[str], None]) -> None:
        """`on_loading` hears of each step that runs others' code, and so may hang."""
        self.spec, self.on_loading = spec, on_loading
        self.scratch = Path(spec.scratch)
        self.store = Store(spec.url)
        self.run = copies.run_now(spec.run, ops.home(self.store))
        self.study = catalog.by_id(self.store, self.run.study)
        self._folder_name = self.study.folder
        self.storage = TrialStorage(self.store, self.study)
        self.journal = self.storage._journal(self.run.study)
        self.data: Any = None
        self.at_exit: list[Callable[[], object]] = []
        self.call: dict[str, Any] | None = None  # the arguments with which a script that ran again made this run
        self.stand_ins: list[Any] = []  # for the studies that it holds
        self.inherited = Inherited()
        self._tried: set[str] = set()
        self._gpu_readers: dict[str, str] = {}
        self._hazard = ""
        first = not (self.scratch / "package").exists()
        if first:
            make_private(self.scratch.parent)  # a cleaner may have come since the worker made both
            self.scratch.mkdir(exist_ok=True)
            self._fetch()
        self.package = Package(self.scratch / "package")
        self._frozen_source = FrozenSource(self.package.manifest, self.scratch / "source")
        if first:
            self._frozen_source.unpack()
        self.backup = Backup(self.scratch, [])
        self._unpacked = first
        self.script_state = ScriptState(self.package, self.note, on_import=self._on_import)
        self._waiting = {i.module.partition(".")[0] for i in self.package.manifest.imports if i.waits}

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
        for name, value in self.package.manifest.variables.items():
            if name not in self.run.env:
                os.environ[name] = value if isinstance(value, str) else str(value.here())
        self._frozen_source.activate(vars(main))
        # Only the fork server keeps the source: by the time of a fresh interpreter, trials may have added much to it.
        self.backup = Backup(
            self.scratch, [self.package.path, *(self.scratch.glob("source*") if self._unpacked else ())]
        )
        for name in self.package.manifest.required:
            if name not in sys.modules and importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if not self.package.manifest.rerun:  # which imports them in its own way
            self.preload(self.package.manifest.libraries)
        self._frozen_source.precompile()

    def preload(self, libraries: Iterable[str]) -> None:
        with gpu_variable.watched(self._gpu_readers):
            for library in libraries:
                module, _, name = library.partition(":")
                if library not in self._tried and module.partition(".")[0] not in self._waiting:
                    self._tried.add(library)
                    self._on_import(module)
                    with contextlib.suppress(Exception, SystemExit):  # a trial that needs it meets the error itself
                        __import__(module, fromlist=[name] if name else [])

    def _on_import(self, module: str) -> None:
        if module not in sys.modules:
            self.on_loading(storable(f"importing {module}"))

    def fork_hazard(self) -> str:
        """Why trials cannot be forked from this process, or nothing."""
        for module, seen in self._gpu_readers.items():
            if self.spec.gpus and self.spec.gpus != [seen]:
                return f"{'the script' if module == '__main__' else module} reads {gpu_variable.NAME} when it starts"
        return self._hazard or resources.fork_hazard()

    def prepare(self, then: Callable[[], NoReturn], fail: Callable[[BaseException], NoReturn], forks: bool) -> NoReturn:
        """Run the script again and call `setup`, if the run asks for those, and go on with `then`.

        A fork server leaves both to each trial once it is plain that they cannot be forked from it.
        """

        def finish() -> NoReturn:
            try:
                if self.call:
                    self._after_rerun()
                if not (forks and self.fork_hazard()):
                    self._set_up(forks)
            except BaseException as error:
                fail(error)  # if it were raised, it would pass through the script
            then()

        manifest = self.package.manifest
        if not manifest.rerun:
            finish()
        if forks and self.spec.gpus:
            self._hazard = rerun.may_take_a_gpu(manifest)
        if self._hazard:
            then()
        self._rerun(finish, forks)

    def _rerun(self, then: Callable[[], NoReturn], forks: bool) -> NoReturn:
        manifest, changes = self.package.manifest, contextlib.ExitStack()
        assert manifest.rerun

        def leave_script() -> None:
            changes.close()
            rerun.current = None

        def give_up() -> NoReturn:
            leave_script()
            self._hazard = "the script uses the GPU before its call"
            then()

        def arrive(call: dict[str, Any]) -> NoReturn:
            leave_script()
            self.call, self.stand_ins = call, rerunning.studies
            then()

        if forks and self.spec.gpus:  # as many as a trial will see
            count = self.run.gpus if isinstance(self.run.gpus, float | int) else 1
            os.environ[gpu_variable.NAME] = ",".join(self.spec.gpus[: math.ceil(count)])
            self.preload(name for name in manifest.libraries if name.partition(".")[0] == "torch" and ":" not in name)
            changes.enter_context(rerun.before_cuda_starts(give_up))
        changes.enter_context(gpu_variable.watched(self._gpu_readers))
        changes.enter_context(self._keeping_exit_hooks([]))  # like all that follows the call, they are the script's
        changes.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        rerunning = rerun.Rerunning(manifest.rerun, self.store, arrive)
        self.on_loading("running its script again")
        rerun.run_script(manifest, rerunning)

    def _after_rerun(self) -> None:
        expected = self.package.manifest.rerun.digests if self.package.manifest.rerun else {}
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
            self._hazard = "the script has given torch several threads, which a fork would lose"
        self.script_state.after_rerun()
        self.preload(self.package.manifest.libraries)
        self.inherited.survey()
        found = digests(vars(sys.modules["__main__"]), expected)
        if differing := sorted(name for name in found if found[name] != expected[name]):
            self.note(
                "rerun",
                f"the script ran again and came to other values for {', '.join(differing)}, which its trials use. "
                "Seed what it draws at random, and give it what it takes from the clock as an argument.",
            )

    def _set_up(self, forks: bool) -> None:
        manifest = self.package.manifest
        if "setup" not in (self.call or manifest.pickles):
            return
        settings.apply(manifest.settings)
        with contextlib.ExitStack() as changes:
            changes.enter_context(self._keeping_exit_hooks(self.at_exit))
            if forks:
                changes.enter_context(self._hiding_gpus())
            changes.enter_context(self.script_state.for_setup())
            self.on_loading("loading its setup=, and the modules that it uses")
            setup = self.call["setup"] if self.call else self.package.load("setup")
            if not (forks or self._chooses_devices_once()):  # only now, so that the modules have seen this trial's GPU
                changes.enter_context(self._hiding_gpus())
            settings.apply_logging(manifest.settings)
            self.on_loading("running its setup=")
            self.data = setup()
        self.inherited.survey()
        if not self.call:
            self._frozen_source.forget_if_device_bound()
        if not forks and self.spec.gpus and (blind := [name for name, seen in self._gpu_readers.items() if not seen]):
            self.note("gpu_variable", f"{blind[0]} was imported within setup=, and saw no GPU. Import it at the top.")

    def _chooses_devices_once(self) -> bool:
        """Whether the run uses a library that would stay on the CPU for good if it met no GPU in `setup`."""
        used = {name.partition(":")[0].partition(".")[0] for name in (*self.package.manifest.libraries, *sys.modules)}
        return not used.isdisjoint(("jax", "tensorflow"))

    @contextlib.contextmanager
    def _hiding_gpus(self) -> Iterator[None]:
        visible, os.environ[gpu_variable.NAME] = os.environ[gpu_variable.NAME], ""
        try:
            with gpu_variable.watched(self._gpu_readers, only_on_import=True):
                yield
        finally:
            os.environ[gpu_variable.NAME] = visible

    def note(self, topic: str, text: str) -> None:
        """Have the run say this once, with the worker's name. It is for what comes before any trial."""
        text = f"On {self.spec.worker}, {text}"
        print(f"tunequeue: {text}", file=sys.stderr)
        if topic not in self.run.notes:
            with contextlib.suppress(Unavailable):
                ops.note(self.store.no_retry(), self.run.id, topic, text)

    @contextlib.contextmanager
    def _keeping_exit_hooks(self, kept: list[Callable[[], object]]) -> Iterator[None]:
        """What `setup` leaves to be cleaned up at exit must outlast the first trial's exit."""
        register = atexit.register

        def keep(hook: Callable[..., object], *args: object, **kwargs: object) -> Callable[..., object]:
            if source.is_library(sys._getframe(1).f_code.co_filename):
                return register(hook, *args, **kwargs)
            kept.append(functools.partial(hook, *args, **kwargs))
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

    def open_study(self, name: str) -> TrialStudy:
        return TrialStudy(self.storage, name, self.run.id)

    def attempt_scratch(self, attempt: Attempt) -> Path:
        return self.scratch / f"attempt-{attempt.id}"

    def outputs_root(self) -> Outputs:
        """Where the folders of the study's trials lie on this host."""
        shared = artifacts.find_folder(self.run.folder)
        root = (shared or Path(self.spec.home) / artifacts.FOLDER_NAME) / "outputs" / self._folder_name
        return Outputs(self.spec.host, str(root), self.run.folder if shared else None)

    def outputs(self, number: int) -> Path:
        path = Path(self.outputs_root().path, str(number))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def lacks(self, error: BaseException) -> str | None:
        """The package that this host is missing and the submitter has, if that is what `error` says."""
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            return error.name if error.name in self.package.manifest.installed else None
        return None
