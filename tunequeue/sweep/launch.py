"""A sweep as a study and a run, through the ordinary API."""

import os
import shlex
import warnings
from typing import Any

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.samplers import BruteForceSampler

from tunequeue.client.storage import Storage
from tunequeue.client.study import Study, create_study
from tunequeue.errors import OptionError
from tunequeue.sweep import files
from tunequeue.sweep.command import Surroundings
from tunequeue.sweep.definition import Sweep
from tunequeue.sweep.objective import Objective

_METRIC_ATTRIBUTE = "tunequeue:metric"
_STAND_INS = Surroundings(lambda: "TRIAL_DIR", lambda: "SEED", "${{envvar:{}}}".format, lambda _: "PARAMETERS.json")


def sample_commands(sweep: Sweep, count: int) -> list[str]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(sampler=sweep.sampler)
        return [shlex.join(sweep.command.render(sweep.space.suggest(study.ask()), _STAND_INS)) for _ in range(count)]


def arguments(sweep: Sweep) -> dict[str, Any]:
    """For `optimize` or `submit`."""
    choices = [getattr(distribution, "choices", ()) for _, distribution in sweep.space.distributions()]
    fixed = [getattr(parameter, "value", None) for parameter in sweep.space.members.values()]
    values = [value for group in (*choices, fixed) for value in group if isinstance(value, str)]
    travelling = files.travelling([*sweep.command.words, *values])
    own_path = "PATH" in sweep.options.get("env", {})
    objective = Objective(sweep.space, sweep.command, sweep.metric, sweep.grace, os.getcwd(), travelling, own_path)
    include = sweep.options.get("include", [])
    include = [include] if isinstance(include, str) else include
    return {**sweep.options, "func": objective, "include": [*sorted(travelling), *include]}


def open_study(sweep: Sweep, storage: Storage) -> Study:
    study = create_study(
        study_name=sweep.name,
        storage=storage,
        direction=sweep.direction,
        sampler=sweep.sampler,
        pruner=sweep.pruner,
        load_if_exists=True,
    )
    if difference := _difference(sweep, study):
        raise OptionError(
            f"The study {sweep.name!r} exists already, and {difference}. Give the sweep another name, "
            f"or remove the study with `tunequeue delete {shlex.quote(sweep.name)}`."
        )
    study.set_user_attr(_METRIC_ATTRIBUTE, sweep.metric.name)
    if sweep.description:
        study.set_user_attr("description", sweep.description)
    return study


def _difference(sweep: Sweep, study: Study) -> str:
    """Why the study's trials and the file's cannot be one search, or nothing."""
    directions = [direction.name.lower() for direction in study.directions]
    if directions != [sweep.direction]:
        return f"its direction is {' and '.join(directions)}"
    trials = study.get_trials(deepcopy=False)
    metric = study.user_attrs.get(_METRIC_ATTRIBUTE, sweep.metric.name)
    if metric != sweep.metric.name and any(trial.values or trial.intermediate_values for trial in trials):
        return f"its metric is {metric}"
    before = {name: distribution for trial in trials for name, distribution in trial.distributions.items()}
    now = dict(sweep.space.distributions())
    for name in sorted(before.keys() & now.keys()):
        try:
            check_distribution_compatibility(before[name], now[name])
        except ValueError:
            return f"its {name!r} has other choices or another kind of range, which Optuna cannot mix"
    if isinstance(sweep.sampler, BruteForceSampler):
        for trial in trials:
            asked = list(trial.distributions.items())
            # A grid is a tree of the parameters in their order, which only nested choices may branch.
            if asked != [item for item in now.items() if item[0] in trial.distributions] or (
                trial.values and not {name for name in now if name in sweep.space.members} <= trial.params.keys()
            ):
                return "its trials are of another grid"
    return ""
