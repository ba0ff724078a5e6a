"""Fails when a private name of Optuna that we lean on has moved. RQ is used through its public names alone."""

import contextlib
import importlib.util

import optuna
import pytest
from optuna import pruners, samplers

from tunequeue.optuna_ext import private


def test_a_study_can_be_set_up_without_its_constructor():
    plain = optuna.create_study(direction="maximize")
    adopted = optuna.Study.__new__(optuna.Study)
    private.adopt(adopted, plain.study_name, plain._storage, plain._study_id)
    assert vars(adopted).keys() | {"sampler", "pruner"} == vars(plain).keys()


def test_the_cache_of_trials_can_be_dropped():
    study = optuna.create_study()
    assert study._get_trials(use_cache=True) == []
    study.add_trial(optuna.create_trial(value=1))
    private.forget_cached_trials(study)
    assert len(study._get_trials(use_cache=True)) == 1


def test_a_trials_own_view_can_be_read_and_cut():
    trial = optuna.create_study().ask()
    trial.suggest_int("n", 0, 1)
    for step in range(3):
        trial.report(0, step)
    private.hide_reports_after(trial, 1)
    assert private.last_report(trial) == (1, 0)


@pytest.mark.slow  # GPSampler needs torch
def test_which_suggestions_and_samplers_need_the_lock():
    class Noting(private.HookedTrial):
        def _around_suggestion(self, draws):
            drawn.append(draws)
            return contextlib.nullcontext()

    study, drawn = optuna.create_study(sampler=samplers.TPESampler(n_startup_trials=1, multivariate=True)), []
    study.optimize(lambda trial: sum(trial.suggest_float(name, 0, 1) for name in "abc"), 2)
    study.enqueue_trial({"a": 0.5})
    trial = study.ask()
    trial.__class__ = Noting
    for name in "abbcd":
        trial.suggest_float(name, 0, 1)
    assert drawn == [False, True, False, False, True]
    grid = samplers.GridSampler({})
    kinds = samplers.GPSampler(), samplers.GPSampler(independent_sampler=grid), grid
    assert list(map(private.only_draws, kinds)) == [True, False, False]
    found = [importlib.util.find_spec(name) for name in private.late_imports(kinds[0])]
    assert found and all(found)


def test_which_pruners_keep_state():
    hyperband = pruners.HyperbandPruner(max_resource=9)
    patient = pruners.PatientPruner(hyperband, 1)
    assert private.pruner_may_change(patient)
    optuna.create_study(pruner=hyperband).ask().should_prune()
    assert not private.pruner_may_change(patient)


def test_what_is_left_of_a_grid_and_of_a_brute_force_search():
    grid = samplers.GridSampler({"n": [0, 1, 2]})
    assert private.unwrap_sampler(samplers.PartialFixedSampler({}, grid)) is grid
    study = optuna.create_study(sampler=grid)
    study.optimize(lambda trial: trial.suggest_int("n", 0, 2), n_trials=1)
    assert (private.grid_size(grid), private.grid_cell(grid, study.trials[0])) == (3, 0)
    assert private.unexplored_branches(study.trials) == 2
    study.ask()
    assert private.unexplored_branches(study.trials) == 1


def test_how_long_pruners_wait_before_they_prune():
    waiting = [
        pruners.MedianPruner(),
        pruners.PatientPruner(pruners.HyperbandPruner(), 1),
        pruners.SuccessiveHalvingPruner(),
    ]
    ready = [pruners.HyperbandPruner(max_resource=9), pruners.SuccessiveHalvingPruner(1), pruners.NopPruner()]
    assert list(map(private.completions_awaited, waiting + ready)) == [5, 1, 1, 0, 0, 0]
