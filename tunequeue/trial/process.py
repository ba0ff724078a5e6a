"""A trial process: loads the user's code, performs the attempts it is assigned, and exits as Python would."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import itertools
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import IO, Any, NoReturn

import psutil

from tunequeue.forkserver.protocol import STACK_SIGNAL, Assignment, Channel, Ended, Loaded, Loading, NotAhead
from tunequeue.optuna_ext.in_trial import TrialStudy
from tunequeue.shipping import settings, source
from tunequeue.trial import ahead, context, endings, resources
from tunequeue.trial.attempt import TrialAttempt, connect_to_worker
from tunequeue.trial.gang import ranks, rendezvous
from tunequeue.trial.runtime import RunRuntime

_process: "_Process | None" = None
_lookout: ahead.Lookout | None = None  # while this is a spare


def study_named(name: str) -> TrialStudy | None:
    """What a study among the script's globals becomes in a trial."""
    if _process is None:
        return None
    return _process.study if name == _process.study.study_name else _process.runtime.open_study(name)


def pool_storage() -> object:
    return _process and _process.runtime.storage


def current_runtime() -> RunRuntime:
    assert _process
    return _process.runtime


def load_alone(runtime: RunRuntime) -> tuple[Any, Any]:
    """The study and the objective, in a process that has no worker."""
    global _process
    _process = _Process(runtime, Channel(socket.socket()))
    runtime.on_loading = lambda what: None
    return _process.study, _process._load()[0]


class _Process:
    def __init__(self, runtime: RunRuntime, channel: Channel) -> None:
        self.runtime, self._channel = runtime, channel
        self.study = runtime.open_study(runtime.run.study_name)
        self._objective: tuple[Any, tuple[type, ...]] | None = None
        self._is_prepared = False  # for the next assignment
        runtime.on_loading = lambda what: channel.send(Loading(what))

    def wait_as_spare(self, like: Assignment, lookout: ahead.Lookout) -> object:
        """Get as far as can be done without an attempt, and then return the real assignment."""
        connect_to_worker(self.runtime, self.study, self._channel, like.attempt.id)
        self._prepare(like)
        self.study._refresh(like.spec.run)
        lookout.check_loaded()
        self._channel.send(Loaded(time.process_time()))
        self._is_prepared, assignment = True, self._channel.receive()
        if not isinstance(assignment, Assignment):
            os._exit(0)  # its worker has gone, and no exit hook may run for a trial that never began
        lookout.end()
        return assignment

    def _prepare(self, assignment: Assignment) -> None:
        self.runtime.backup.restore()
        if not self._is_prepared:  # or this would undo what the code has set on import
            resources.confine_gpus(assignment, self.runtime.note)
            resources.confine(assignment)
        self._objective = self._objective or self._load()
        self._is_prepared = False

    def _prepare_and_measure(self, assignment: Assignment) -> None:
        self._prepare(assignment)
        self.study._refresh(assignment.spec.run)
        takes_gpu = assignment.attempt.cards and resources.fork_hazard()
        self._channel.send(Loaded(time.process_time(), psutil.Process().memory_full_info().uss // 2**20))
        if takes_gpu:
            self._channel.send(NotAhead("its code starts to use the GPU on import. Move that into the objective"))

    def perform(self, assignment: Assignment) -> Ended:
        connect_to_worker(self.runtime, self.study, self._channel, assignment.attempt.id)
        try:
            (self._prepare_and_measure if assignment.measure else self._prepare)(assignment)
            self._channel.send(Loading(""))
            attempt = self._attempt(assignment)
        except BaseException as error:
            return Ended(endings.of_preparation(error, self.runtime, bool(assignment.attempt.cards)))
        assert self._objective
        ending = attempt.perform(*self._objective)
        with contextlib.suppress(OSError):
            self.runtime.backup.restore()  # this process may have lost its current folder
        stays = self.runtime.run.reuse_process and ending.kind in ("complete", "pruned")
        if stays and self.runtime.run.collect_garbage:
            gc.collect()
        return Ended(ending, stays)

    def _attempt(self, assignment: Assignment) -> TrialAttempt | ranks.Follower:
        parts = self.runtime, self._channel, self.study, assignment
        if not (rank := assignment.attempt.rank):
            return TrialAttempt(*parts)
        gang = rendezvous.meet(self.runtime, self._channel, assignment.attempt, rank)
        return ranks.Follower(*parts, gang) if rank.index else ranks.Leader(*parts, gang)

    def _load(self) -> tuple[Any, tuple[type, ...]]:
        manifest, visible = self.runtime.package.manifest, os.environ["CUDA_VISIBLE_DEVICES"]
        settings.apply(manifest.settings)
        self.runtime.script_state.restore()
        self.runtime.on_loading("loading its objective, and the modules that it uses")
        self.runtime.inherited.renew()
        for stand_in in self.runtime.stand_ins:  # the script's own object becomes the study, wherever it is held
            with contextlib.suppress(KeyError):  # it has been deleted
                study = study_named(stand_in.study_name)
                stand_in.__class__, stand_in.__dict__ = type(study), vars(study)
        if call := self.runtime.call:
            objective, catch = call["func"], tuple(call.get("catch", ()))
        else:
            objective, catch = self.runtime.package.load("objective")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible  # a module may have chosen a GPU for itself on import
        settings.apply_logging(manifest.settings)
        exec(manifest.device_choice, vars(sys.modules["__main__"]))
        return objective, catch


def serve(runtime: RunRuntime, connection: socket.socket) -> NoReturn:
    """In a process that the fork server has forked."""
    channel = Channel(connection)
    _serve(runtime, channel, _first_assignment(channel), last_inherited=next(reversed(sys.modules)))


def _first_assignment(channel: Channel) -> Assignment:
    global _lookout
    context.in_trial_process = True
    if not isinstance(assignment := channel.receive(), Assignment):
        leave()
    _report_hangs(assignment)
    _lookout = ahead.Lookout(channel, assignment.spec.scratch) if assignment.ahead else None
    return assignment


def _serve(runtime: RunRuntime, channel: Channel, assignment: object, last_inherited: str | None = None) -> NoReturn:
    global _process
    try:
        try:
            _process = _Process(runtime, channel)
            if _lookout and isinstance(assignment, Assignment):
                assignment = _process.wait_as_spare(assignment, _lookout)
        except BaseException as error:
            _fail(channel, error)
        while isinstance(assignment, Assignment):
            ended = _process.perform(assignment)
            ended.late_imports = _late_imports(last_inherited) if last_inherited else []
            _flush(runtime.inherited.files)
            channel.send(ended)
            assignment = channel.receive() if ended.stays else None
    except Exception:
        traceback.print_exc()
    finally:
        leave()


def _fail(channel: Channel, error: BaseException) -> NoReturn:
    """A spare leaves the error to an ordinary start, which may not meet it."""
    if _lookout:
        _lookout.give_up(f"loading it ahead of its trial has raised {error!r:.200}")
    try:
        channel.send(Ended(endings.of_preparation(error, None)))
    finally:
        leave()


def _report_hangs(assignment: Assignment) -> None:
    faulthandler.enable()
    try:
        stacks = os.open(f"{assignment.spec.scratch}/stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    except OSError:  # the temporary folder is full, or has just been cleaned
        stacks = 2
    faulthandler.register(STACK_SIGNAL, stacks)


def _late_imports(last_inherited: str) -> list[str]:
    """The library modules that this process has imported: libraries import much of themselves only when it is used."""
    # From the end, because to touch every name would copy hundreds of the fork server's pages.
    new = list(itertools.takewhile(last_inherited.__ne__, reversed(sys.modules)))
    files = {name: source.file_of(sys.modules[name]) for name in reversed(new)}
    return [name for name, file in files.items() if file and source.is_library(file)]


def _flush(files: Iterable[IO[Any]] = ()) -> None:
    for stream in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            stream.flush()


def leave(status: int = 0) -> NoReturn:
    """What the interpreter does for users' code at exit, without tearing down the fork server's modules."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush(file for file in gc.get_objects() if type(file) in (io.TextIOWrapper, io.BufferedWriter))
    finally:
        os._exit(status)


def main() -> None:
    """In a fresh interpreter, which prepares all that a fork would have inherited."""
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    assignment = _first_assignment(channel)

    def go_on() -> NoReturn:
        for hook in runtime.at_exit:
            atexit.register(hook)
        _serve(runtime, channel, assignment)

    try:
        runtime = RunRuntime(assignment.spec, lambda what: channel.send(Loading(what)))
        resources.confine_gpus(assignment, runtime.note)
        runtime.enter()
        runtime.prepare(go_on, functools.partial(_fail, channel), forks=False)
    except BaseException as error:
        _fail(channel, error)
