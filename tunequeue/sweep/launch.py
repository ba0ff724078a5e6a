"""A sweep as a study and a run, through the ordinary API."""

import contextlib
import os
import shlex
import sys
import warnings
from typing import Any

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.samplers import BruteForceSampler

from tunequeue.client.extend import best_models, unfinished
from tunequeue.client.fork import FORK, fork
from tunequeue.client.storage import Storage
from tunequeue.client.study import Direction, Study, create_study, load_study
from tunequeue.errors import OptionError
from tunequeue.store import catalog, outputs
from tunequeue.sweep import files, forking, untried
from tunequeue.sweep.command import Surroundings
from tunequeue.sweep.definition import Sweep
from tunequeue.sweep.objective import Objective
from tunequeue.util.text import assignments, plain

_METRIC_ATTRIBUTE, _RESULT_ATTRIBUTE = "tunequeue:metric", "tunequeue:result"
_PLAIN_RESULT = "the last reading"
_STAND_INS = Surroundings(lambda: "TRIAL_DIR", lambda: "SEED", "${{envvar:{}}}".format, lambda _: "PARAMETERS.json")


def sample_commands(sweep: Sweep, count: int) -> list[str]:
    """With the parameters as a comment, where the command does not show them."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    lines = []
    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(sampler=sweep.sampler, directions=_directions(sweep))
        _enqueue_start(sweep, study)
        for _ in range(count):
            trial = study.ask()
            values = untried.suggest(sweep.space, trial) | sweep.repeats[0]
            surroundings = _STAND_INS._replace(trial=trial.number, study=sweep.name, attempt=1)
            unplaced = assignments({name: values[name] for name in sweep.command.unplaced(values)})
            lines.append(shlex.join(sweep.command.render(values, surroundings)) + (unplaced and f"  # {unplaced}"))
    return lines


def _directions(sweep: Sweep) -> list[Direction]:
    return [metric.direction for metric in sweep.metrics] or ["minimize"]


def _enqueue_start(sweep: Sweep, study: optuna.Study) -> None:
    for params in sweep.start:
        study.enqueue_trial(params, skip_if_exists=True)


def _kind_of_result(sweep: Sweep) -> str:
    """In words. Results of different kinds cannot be compared."""
    words = {1: _PLAIN_RESULT, "best": "the best reading"}
    kinds = [words.get(metric.summary, f"the mean of the last {metric.summary} readings") for metric in sweep.metrics]
    over = f", averaged over {len(sweep.repeats)} repeats" if sweep.repeats[0] else ""
    return (" and ".join(dict.fromkeys(kinds)) or _PLAIN_RESULT) + over


def _metric_names(sweep: Sweep) -> str:
    return ", ".join(metric.name for metric in sweep.metrics)


def arguments(sweep: Sweep) -> dict[str, Any]:
    """For `optimize` or `submit`."""
    choices = [getattr(distribution, "choices", ()) for _, distribution in sweep.space.distributions()]
    fixed = [getattr(parameter, "value", None) for parameter in sweep.space.members.values()]
    values = [
        value
        for group in (*choices, fixed, *map(dict.values, sweep.repeats))
        for value in group
        if isinstance(value, str)
    ]
    words = [*sweep.command.words, *(sweep.command.resume or ()), *values]
    travelling = files.travelling(words, sweep.options.get("env", {}))
    own_path = "PATH" in sweep.options.get("env", {})
    first = sweep.metrics[0] if sweep.metrics else None
    objective = Objective(
        *(sweep.space, sweep.command, first, sweep.grace, os.getcwd(), travelling, own_path),
        further_metrics=tuple(sweep.metrics[1:]),
        log=tuple(sweep.log),
        repeats=tuple(sweep.repeats),
        tool=sweep.tool,
        scheduled="scheduler" in sweep.options,
    )
    include = sweep.options.get("include", [])
    include = [include] if isinstance(include, str) else include
    return {**sweep.options, "func": objective, "include": [*sorted(travelling), *include]}


def open_study(sweep: Sweep, storage: Storage) -> Study:
    if sweep.forked_from is not None:
        _fork_once(sweep, sweep.forked_from, storage)
    study = create_study(
        study_name=sweep.name,
        storage=storage,
        directions=_directions(sweep),
        sampler=sweep.sampler,
        pruner=sweep.pruner,
        load_if_exists=True,
    )
    _check_same_search(sweep, study)
    study.set_user_attr(_METRIC_ATTRIBUTE, _metric_names(sweep))
    study.set_user_attr(_RESULT_ATTRIBUTE, _kind_of_result(sweep))
    _enqueue_start(sweep, study)
    if sweep.description:
        study.set_user_attr("description", sweep.description)
    return study


def existing_study(sweep: Sweep, storage: Storage) -> Study:
    study = load_study(study_name=sweep.name, storage=storage)
    _check_same_search(sweep, study)
    return study


def able_to_resume(sweep: Sweep, study: Study, top: int) -> set[int]:
    """Those of the `top` best trials whose files can be had. Raises if the sweep cannot extend any."""
    if sweep.command.resume is None or not sweep.command.asks_for("trial_dir"):
        raise OptionError(
            "extend starts the program on a copy of a trial's folder. So the command must save in {trial_dir}, and the "
            "file needs `resume`: the words that make the program go on from there, or [] if it does so unasked."
        )
    entry, able, reasons = catalog.by_id(study._store, study._id), set(), []
    trials = study.get_trials(deepcopy=False)
    for trial in [] if unfinished(trials) else best_models(trials, top, entry.signs[0] < 0):
        try:
            with outputs.find(study._store, entry, trial):
                able.add(trial.number)
        except KeyError as error:
            reasons.append(error.args[0])
    if reasons and not able:
        raise OptionError(f"None of the best trials can be extended. {reasons[0]}")
    for reason in reasons:
        print(f"Note: One is left out. {plain(reason)}", file=sys.stderr)
    return able


def _fork_once(sweep: Sweep, origin: str, storage: Storage) -> None:
    with contextlib.suppress(KeyError):
        made = load_study(study_name=sweep.name, storage=storage)
        if FORK not in made.user_attrs:
            raise OptionError(f"The study {sweep.name!r} exists already, and is no fork. Give the sweep another name.")
        return
    old = load_study(study_name=origin, storage=storage)
    if difference := _other_results(sweep, old):
        raise OptionError(
            f"The trials of {origin!r} cannot be compared with this sweep's: {difference}. Leave out `from`."
        )
    grid = isinstance(sweep.sampler, BruteForceSampler)
    if names := ", ".join(forking.without_default(sweep.space, sweep.defaults, old.get_trials(deepcopy=False))):
        advice = "Add `default` with the value that they ran with, as in {values: [0, 0.1], default: 0}."
        raise OptionError(f"The trials of {origin!r} have no value for {names}. {advice}")
    with contextlib.suppress(optuna.exceptions.DuplicatedStudyError):  # the same file has just been run elsewhere
        fork(storage, old._id, sweep.name, forking.Refit(sweep.space, sweep.defaults, grid))


def _check_same_search(sweep: Sweep, study: Study) -> None:
    exists, name = f"The study {sweep.name!r} exists already", shlex.quote(sweep.name)
    if difference := _other_results(sweep, study):
        raise OptionError(
            f"{exists}, and {difference}. Give the sweep another name, "
            f"or remove the study with `tunequeue delete {name}`."
        )
    if difference := _other_space(sweep, study):
        raise OptionError(
            f"{exists}, and {difference}. To fork it and keep its trials, give the sweep another `name`, and add "
            f"`from: {name}`. Or remove the study with `tunequeue delete {name}`."
        )


def _other_results(sweep: Sweep, study: Study) -> str:
    """Why the study's results and the file's cannot be compared, or nothing."""
    directions = [direction.name.lower() for direction in study.directions]
    if directions != _directions(sweep):
        return f"its direction is {' and '.join(directions)}"
    trials = study.get_trials(deepcopy=False)
    if any(trial.values or trial.intermediate_values for trial in trials):
        if (metric := study.user_attrs.get(_METRIC_ATTRIBUTE, _metric_names(sweep))) != _metric_names(sweep):
            return f"its metric is {metric}" if metric else "it has no metric"
        if (kind := study.user_attrs.get(_RESULT_ATTRIBUTE, _PLAIN_RESULT)) != _kind_of_result(sweep):
            return f"its results are {kind}"
    return ""


def _other_space(sweep: Sweep, study: Study) -> str:
    """Why the study's trials and the file's cannot be one search, or nothing."""
    trials = study.get_trials(deepcopy=False)
    before = {name: distribution for trial in trials for name, distribution in trial.distributions.items()}
    now = dict(sweep.space.distributions())
    for name in sorted(before.keys() & now.keys()):
        try:
            check_distribution_compatibility(before[name], now[name])
        except ValueError:
            return f"its {name!r} has other choices or another kind of range, which Optuna cannot mix"
    if isinstance(sweep.sampler, BruteForceSampler):
        always = now.keys() & sweep.space.members.keys() - sweep.command.conditional
        for trial in trials:
            asked = list(trial.distributions.items())
            # A grid is a tree of the parameters in their order, which only nested choices may branch.
            if asked != [item for item in now.items() if item[0] in trial.distributions] or (
                trial.values and not always <= trial.params.keys()
            ):
                return "its trials are of another grid"
    return ""
