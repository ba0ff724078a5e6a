"""The objective of a sweep: run the command with a trial's parameters, and report what it prints."""

import itertools
import json
import math
import os
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import optuna

from tunequeue.errors import TrialError
from tunequeue.policy.outcomes import classify_error
from tunequeue.shipping.frozen import bring_home, frozen_copy
from tunequeue.sweep.child import Child, die_of
from tunequeue.sweep.command import Command, Surroundings
from tunequeue.sweep.metric import Metric, Output
from tunequeue.sweep.space import Group
from tunequeue.sweep.spelling import Values
from tunequeue.trial import context

COMMAND_ATTRIBUTE = "tunequeue:command"
_PRUNED_ATTRIBUTE = "tunequeue:pruned_at"
_LINES_SHOWN = 10
_ASK_SECONDS = 0.5


@dataclass
class Objective:
    space: Group
    command: Command
    metric: Metric
    grace: float
    folder: str  # where the sweep was submitted
    files: frozenset[str]  # what has travelled with it, by absolute path
    own_path: bool  # the sweep sets PATH itself

    def __call__(self, trial: optuna.Trial) -> float:
        current = context.current()
        surroundings = Surroundings(lambda: str(current.directory), lambda: current.seed, _variable, _json_file)
        values = self.space.suggest(trial)
        argv = self.command.render(values, surroundings)
        if current.rank == 0:  # variables may hold secrets, so they are recorded by name
            shown = self.command.render(values, surroundings._replace(variable="${{envvar:{}}}".format))
            trial.set_user_attr(COMMAND_ATTRIBUTE, shlex.join(shown))

        output = Output(self.metric)
        hooks: dict[str, object] = {}
        with Child(*self._prepared(argv), hooks) as child:
            try:
                last = (_follow if current.rank else _lead)(trial, child, output)
            except optuna.TrialPruned:
                child.stop(self.grace)
                raise
            finally:
                bring_home()
        status = child.process.returncode
        if status < 0 and context.in_trial_process:
            die_of(-status)
        if status:
            raise _failure(f"The program exited with status {status}.", output)
        return self._result(last, output)

    def _prepared(self, argv: list[str]) -> tuple[list[str], dict[str, str]]:
        """The arguments and the environment that make the program run the frozen source, in this Python."""
        argv, environment = list(map(self._frozen, argv)), {"PYTHONUNBUFFERED": "1", **os.environ}
        if not self.own_path:
            environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        start = 1 if argv[0] == "env" else 0
        options = itertools.takewhile(lambda word: word.startswith("-"), argv[start + 1 :])
        if "-m" in options and argv[start] in ("python", "python3"):
            argv.insert(start + 1, "-P")  # or the module would come from the current folder
            inherited = environment.get("PYTHONPATH")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [frozen_copy(self.folder), inherited]))
        return argv, environment

    def _frozen(self, word: str) -> str:
        flag, equals, name = word.partition("=") if word.startswith("-") else ("", "", word)
        path = os.path.normpath(os.path.join(self.folder, name))
        return flag + equals + frozen_copy(path) if path in self.files else word

    def _result(self, last: float | None, output: Output) -> float:
        name = self.metric.name
        if last is None and self.metric.pattern:
            raise _failure(f"The program never printed a number that matches the pattern of {name}.", output)
        if last is None:
            advice = f"Print it as {name}=0.5, or give the metric a pattern."
            raise _failure(f"The program never printed {name}. {advice}", output)
        if math.isnan(last):
            raise _failure(f"The program's last {name} is NaN.", output)
        return last


def _lead(trial: optuna.Trial, child: Child, output: Output) -> float | None:
    last = None
    for step, last in enumerate(output.readings(child.output())):
        trial.report(last, step)
        if trial.should_prune():
            if context.current().world_size > 1:
                trial.set_user_attr(_PRUNED_ATTRIBUTE, step)
            raise optuna.TrialPruned
    return last


def _follow(trial: optuna.Trial, child: Child, output: Output) -> float:
    """A rank other than 0. Its program may break when rank 0's is pruned, which is then no failure."""

    def until_pruned() -> Iterator[bytes]:
        asked = time.monotonic()
        for data in child.output():
            yield data
            if child.process.returncode or time.monotonic() - asked > _ASK_SECONDS:
                asked = time.monotonic()
                if _PRUNED_ATTRIBUTE in trial.user_attrs:
                    raise optuna.TrialPruned

    for _ in output.readings(until_pruned()):
        pass  # only its last lines matter
    return 0.0


def _variable(name: str) -> str:
    if name not in os.environ:
        raise TrialError(f"The command needs the variable {name}. Set it for the worker, or under env in the file.")
    return os.environ[name]


def _json_file(values: Values) -> str:
    current = context.current()
    path = current.directory / f"parameters-{current.rank}.json"
    path.write_text(json.dumps(values))
    return str(path)


def _failure(what: str, output: Output) -> TrialError:
    """A GPU's trouble is known by the error's text, and a launcher's farewell may have pushed that far up."""
    earlier, lines = output.last_lines[:-_LINES_SHOWN], output.last_lines[-_LINES_SHOWN:]
    if signs := [line for line in earlier if classify_error([line], on_gpu=True) != "error"]:
        lines = [signs[-1], "...", *lines]
    shown = "".join(f"\n  | {line}" for line in lines)
    return TrialError(f"{what} Its last lines:{shown}" if lines else f"{what} It printed nothing.")
