"""A trial process: loads the user's code, performs the attempts it is assigned, and exits as Python would."""

import atexit
import contextlib
import faulthandler
import gc
import io
import itertools
import os
import socket
import sys
import threading
from collections.abc import Iterable
from typing import IO, Any, NoReturn

from tunequeue.forkserver.protocol import STACK_SIGNAL, Assignment, Ended, Wire
from tunequeue.optuna_ext.in_trial import TrialStudy
from tunequeue.shipping import settings, source
from tunequeue.trial import context, endings, resources
from tunequeue.trial.attempt import TrialAttempt, announce_waits
from tunequeue.trial.gang import ranks, rendezvous
from tunequeue.trial.runtime import Stage

_process: "_Process | None" = None


def study_named(name: str) -> TrialStudy | None:
    """What a study among the script's globals becomes in a trial."""
    if _process is None:
        return None
    return _process.study if name == _process.study.study_name else TrialStudy(_process.stage, name)


def pool_storage() -> object:
    return _process and _process.stage.storage


class _Process:
    def __init__(self, stage: Stage, wire: Wire) -> None:
        self.stage, self._wire = stage, wire
        self.study = TrialStudy(stage, stage.run.study_name)
        self._objective: tuple[Any, tuple[type, ...]] | None = None

    def perform(self, assignment: Assignment) -> Ended:
        announce_waits(self.stage, self.study, self._wire, assignment.attempt.id)
        try:
            resources.confine(assignment)
            self._objective = self._objective or self._load()
            attempt = self._attempt(assignment)
        except BaseException as error:
            return Ended(endings.of_preparation(error, self.stage, bool(assignment.attempt.cards)))
        ending = attempt.perform(*self._objective)
        stays = self.stage.run.reuse_process and ending.kind in ("complete", "pruned")
        if stays and self.stage.run.collect_garbage:
            gc.collect()
        return Ended(ending, stays)

    def _attempt(self, assignment: Assignment) -> TrialAttempt | ranks.Member:
        parts = self.stage, self._wire, self.study, assignment
        if not (rank := assignment.attempt.rank):
            return TrialAttempt(*parts)
        gang = rendezvous.meet(self.stage, self._wire, assignment.attempt, rank)
        return ranks.Member(*parts, gang) if rank.index else ranks.Leader(*parts, gang)

    def _load(self) -> tuple[Any, tuple[type, ...]]:
        manifest, visible = self.stage.package.manifest, os.environ["CUDA_VISIBLE_DEVICES"]
        settings.apply(manifest.settings)
        objective, catch = self.stage.package.load("objective")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible  # a module may have chosen a GPU for itself on import
        settings.apply_logging(manifest.settings)
        exec(manifest.device_choice, vars(sys.modules["__main__"]))
        return objective, catch


def serve(stage: Stage | None, connection: socket.socket) -> NoReturn:
    """With no `stage`, this is a fresh interpreter, which prepares its own."""
    global _process
    context.in_trial_process = True
    wire, last_inherited = Wire(connection), next(reversed(sys.modules))
    try:
        while isinstance(assignment := wire.receive(), Assignment):
            if _process is None:
                _report_hangs(assignment)
                try:
                    _process = _Process(stage or _own_stage(assignment), wire)
                except BaseException as error:
                    wire.send(Ended(endings.of_preparation(error, None)))
                    break
            ended = _process.perform(assignment)
            _flush()
            wire.send(ended)
            if not ended.stays:
                break
        if stage:
            _teach_template(stage, last_inherited)
    finally:
        _exit()


def _own_stage(assignment: Assignment) -> Stage:
    stage = Stage(assignment.order)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(assignment.attempt.visible)
    stage.enter()
    stage.set_up()
    for hook in stage.at_exit:
        atexit.register(hook)
    return stage


def _report_hangs(assignment: Assignment) -> None:
    faulthandler.enable()
    stacks = os.open(f"{assignment.order.scratch}/stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.register(STACK_SIGNAL, stacks)


def _teach_template(stage: Stage, last_inherited: str) -> None:
    """Libraries import much of themselves only when it is used. The next trials need not do that again."""
    # From the end, because to touch every name would copy hundreds of the template's pages.
    new = list(itertools.takewhile(last_inherited.__ne__, reversed(sys.modules)))
    files = {name: source.file_of(sys.modules[name]) for name in reversed(new)}
    if names := [name for name, file in files.items() if file and source.is_library(file)]:
        with contextlib.suppress(OSError):
            draft = stage.scratch / f"lesson-{os.getpid()}"
            draft.write_text("\n".join(names))
            draft.replace(stage.scratch / "lesson")


def _flush(files: Iterable[IO[Any]] = ()) -> None:
    for stream in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            stream.flush()


def _exit() -> NoReturn:
    """What the interpreter does for users' code at exit, without tearing down the template's modules."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush(file for file in gc.get_objects() if type(file) in (io.TextIOWrapper, io.BufferedWriter))
    finally:
        os._exit(0)


def main() -> None:
    serve(None, socket.socket(fileno=int(sys.argv[1])))
