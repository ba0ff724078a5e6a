"""A sweep file, read and checked."""

import os
import re
import shlex
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, BruteForceSampler

from tunequeue.client.options import check_options
from tunequeue.errors import OptionError
from tunequeue.sweep import parameters, schema, spelling, strategies, wandb
from tunequeue.sweep.command import ALL_PARAMETERS, OF_THE_TRIAL, OVERRIDE, Command
from tunequeue.sweep.document import Document, Mistake
from tunequeue.sweep.metric import Metric
from tunequeue.sweep.space import Group
from tunequeue.util.text import nearest

_GRACE_SECONDS = 10
_SHELL_WORD = re.compile(r"\|\|?|&&?|;|<|[12&]?>.*")
_ENDINGS = {"total_trials", "n_trials", "timeout", "target", "patience"}


@dataclass
class Sweep:
    name: str
    description: str
    command: Command
    metric: Metric
    direction: Literal["minimize", "maximize"]
    space: Group
    sampler: BaseSampler
    pruner: BasePruner
    grace: float
    options: dict[str, Any]  # for `optimize`
    notes: list[str]


def load(path: Path) -> Sweep:
    document = Document()
    try:
        data = document.read(path)
        _check_kind(data, path)
        if isinstance(data.get("parameters"), str):
            space = document.read(path.parent / data["parameters"], ("parameters",))
            data["parameters"] = space if isinstance(space, dict) else {}
        with warnings.catch_warnings(action="ignore"):  # Optuna's, on what it calls experimental
            return _sweep(data, path, document)
    except Mistake as mistake:
        raise OptionError(document.describe(mistake)) from None


def _check_kind(data: Any, path: Path) -> None:
    if not isinstance(data, dict):
        raise Mistake((), "This is not a sweep file, which has the keys command, metric and parameters.")
    if any(isinstance(entry, dict) and "_type" in entry for entry in data.values()):
        advice = f"Write a sweep file with a command, a metric and the line `parameters: {path.name}`."
        raise Mistake((), f"This is an NNI search space, which names no program. {advice}")


def _sweep(data: dict[str, Any], path: Path, document: Document) -> Sweep:
    notes: list[Mistake] = []
    _options(data)  # before the schema, which knows less of what they take
    schema.validate(data)
    data = wandb.translate(data, notes)
    options = _options(data)
    if "trials" in data:
        if both := options.keys() & {"total_trials", "n_trials"}:
            raise Mistake((min(both),), "This counts trials, and so does 'trials'. Keep one of them.")
        options["total_trials"] = data["trials"]
    sampler, pruner = strategies.build(data)
    grid = isinstance(sampler, BruteForceSampler)
    space = parameters.Reader(grid, notes).space(data["parameters"])
    command = _command(data, space)
    _check_script(command, path)
    if not grid and not options.keys() & _ENDINGS:
        notes.append(Mistake((), "With no number of trials, this sweep goes on until it is stopped."))
    return Sweep(
        name=str(data.get("name", path.stem)),
        description=data.get("description", ""),
        command=command,
        metric=_metric(data["metric"]),
        direction=data["metric"].get("direction", "minimize"),
        space=space,
        sampler=sampler,
        pruner=pruner,
        grace=data.get("grace", _GRACE_SECONDS),
        options=options,
        notes=list(map(document.describe, notes)),
    )


def _options(data: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in data.items() if name in schema.OPTIONS and value is not None}
    try:
        check_options(options)
    except OptionError as error:
        raise Mistake((error.option,) if error.option in options else (), str(error)) from None
    return options


def _metric(entry: dict[str, Any]) -> Metric:
    if pattern := entry.get("pattern"):
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise Mistake(("metric", "pattern"), f"This is not a regular expression: {error}.") from None
        if compiled.groups != 1 and "value" not in compiled.groupindex:
            advice = r"Put one group around the number, as in 'score is (\S+)', or name one (?P<value>...)."
            raise Mistake(("metric", "pattern"), f"This has {compiled.groups} groups. {advice}")
    return Metric(entry["name"], pattern)


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(re.sub(r"(?<=\s)\\\s", "", line))  # a backslash that continues a line
    except ValueError as error:
        raise Mistake(("command",), f"It cannot be split into words: {str(error).lower()}.") from None
    if operators := list(filter(_SHELL_WORD.fullmatch, words)):
        advice = "Put the steps in a script. If it is an argument, write the command as a list."
        raise Mistake(("command",), f"No shell is involved, so {operators[0]!r} would not work. {advice}")
    return words


def _words(data: dict[str, Any]) -> list[str]:
    given = data.get("command") or []
    words = _split(given) if isinstance(given, str) else list(map(spelling.text, given))
    if not words:
        raise Mistake(("command",), "This is missing. Add a line such as `command: python train.py {args}`.")
    if re.match(r"\w+=", words[0]):
        raise Mistake(("command",), f"No shell is involved. Set {words[0].partition('=')[0]} under the key env.")
    macros = {"${env}": "env", "${interpreter}": "python"}
    if "program" in data:
        macros["${program}"] = data["program"]
    for macro, meaning in macros.items():
        words = [word.replace(macro, meaning) for word in words]
    for word in words:
        if word == "${program}":
            raise Mistake(("command",), "${program} needs the key program. Add it.")
        if re.fullmatch(r"\$\{\w+\}", word) and word not in ALL_PARAMETERS:
            hint = nearest(word, [*macros, *ALL_PARAMETERS]) or " A variable is written ${envvar:NAME}."
            raise Mistake(("command",), f"There is no macro {word}.{hint}")
        if word not in ALL_PARAMETERS and any(macro in word for macro in ALL_PARAMETERS):
            raise Mistake(("command",), f"In {word!r:.60}, the arguments must be a word of their own. Add spaces.")
    return words


def _command(data: dict[str, Any], space: Group) -> Command:
    command = Command(_words(data), hydra=data.get("args") == "hydra")
    known = [*space.members, *OF_THE_TRIAL]
    for _, name in command.placeholders():
        if name not in known:
            hint = nearest(name, [*known, "args"]) or f" For the text itself, write {{{{{name}}}}}."
            raise Mistake(("command",), f"{{{name}}} is not a parameter.{hint}")
    if not any(word in ALL_PARAMETERS for word in command.words):
        placed = {name for _, name in command.placeholders()}
        if left := [name for name in space.members if name not in placed]:
            raise Mistake(("command",), f"The program would not get {left[0]!r}. Add {{args}} or {{{left[0]}}}.")
    if "args" in data and any(word in spelling.WANDB_MACROS for word in command.words):
        raise Mistake(("args",), "W&B's ${args} macros have their own spelling. Write {args} in the command.")
    # Launches in the same second would share Hydra's own output folder.
    if command.hydra and not any(word.lstrip("+").startswith("hydra.run.dir=") for word in command.words):
        overrides = [n for n, word in enumerate(command.words) if word == "{args}" or OVERRIDE.match(word)]
        end = overrides[-1] + 1 if overrides else len(command.words)  # Hydra needs them side by side
        command.words.insert(end, "hydra.run.dir={trial_dir}")
    return command


def _check_script(command: Command, path: Path) -> None:
    script = next((word for word in command.words[:4] if re.fullmatch(r"[\w.][\w./-]*\.(py|sh)", word)), None)
    if script and not os.path.exists(script):
        beside = (path.parent / script).exists()
        hint = f" Run the sweep from {path.parent}." if beside else nearest(script, os.listdir()) or " Check the path."
        raise Mistake(("command",), f"There is no {script} in {os.getcwd()}, where the command runs.{hint}")
