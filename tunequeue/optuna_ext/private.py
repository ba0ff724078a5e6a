"""Every private name of Optuna that tunequeue leans on. A test fails when one of them moves."""

import collections
import contextlib
import copy
import math
from contextlib import AbstractContextManager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.samplers._brute_force import _TreeNode
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial

__all__ = ["FrozenStudy"]


def adopt(study: optuna.Study, name: str, storage: optuna.storages.BaseStorage, study_id: int) -> None:
    """Set up a study as its constructor would, but for the sampler and the pruner."""
    study.__setstate__({"study_name": name, "_storage": storage, "_study_id": study_id, "_stop_flag": False})
    study._directions = storage.get_study_directions(study_id)


def forget_cached_trials(study: optuna.Study) -> None:
    study._thread_local.cached_all_trials = None


def hide_reports_after(trial: optuna.Trial, step: int) -> None:
    """Make the trial's own view, which its pruner gets, end at `step`, so that later steps can be reported."""
    view = trial._cached_frozen_trial = copy.deepcopy(trial._cached_frozen_trial)
    view.intermediate_values = {at: value for at, value in view.intermediate_values.items() if at <= step}


class HookedTrial(optuna.Trial):
    """Tells the suggestions that the sampler must draw from those that are fixed, or were drawn with an earlier one."""

    def _around_suggestion(self, draws: bool) -> AbstractContextManager[object]:
        raise NotImplementedError

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        known = name in self._cached_frozen_trial.params or name in self._fixed_params
        with self._around_suggestion(not (known or (has_drawn(self) and self._is_relative_param(name, distribution)))):
            if not known and (chosen := _branch_with_room(self, name, distribution)):
                self._fixed_params = self._fixed_params | chosen
            return super()._suggest(name, distribution)


def has_drawn(trial: optuna.Trial) -> bool:
    return trial._relative_params is not None


def sampler_turn(trial: optuna.Trial) -> AbstractContextManager[object]:
    """Within this, no other trial draws."""
    return trial._around_suggestion(True) if isinstance(trial, HookedTrial) else contextlib.nullcontext()


def propose(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    """What the sampler draws for a parameter, which the trial does not take yet."""
    if trial._is_relative_param(name, distribution):
        return trial.relative_params[name]
    view = trial._get_latest_trial()
    study = optuna.pruners._filter_study(trial.study, view)
    return trial.study.sampler.sample_independent(study, view, name, distribution)


def fixed_params(trial: optuna.Trial) -> dict[str, Any]:
    return dict(trial._fixed_params)


def fix_params(trial: optuna.Trial, params: dict[str, Any]) -> None:
    """Make the trial take these in place of the sampler's."""
    trial._fixed_params = trial._fixed_params | params


def last_report(trial: optuna.Trial) -> tuple[int, float]:
    """The step and value at the end of the trial's own view."""
    return max(trial._cached_frozen_trial.intermediate_values.items(), default=(-1, math.nan))


def unwrap_sampler(sampler: BaseSampler) -> BaseSampler:
    return unwrap_sampler(sampler._base_sampler) if isinstance(sampler, PartialFixedSampler) else sampler


def only_draws(sampler: Any) -> bool:
    """Whether it neither changes nor reads other trials when a trial begins or ends, and so needs no turn then."""
    if type(sampler) is optuna.samplers.GPSampler:
        return only_draws(sampler._independent_sampler)
    return type(sampler) in (RandomSampler, TPESampler)


def late_imports(sampler: BaseSampler) -> list[str]:
    """What it imports at its first draw. Each trial of a first wave would do that in turn, under the sampler's lock."""
    if isinstance(sampler := unwrap_sampler(sampler), optuna.samplers.GPSampler):
        return ["torch", "scipy.optimize", "scipy.stats.qmc", "optuna._gp.optim_mixed", "optuna._gp.acqf"]
    return ["scipy.stats.qmc"] if isinstance(sampler, optuna.samplers.QMCSampler) else []


def pruner_may_change(pruner: Any) -> bool:
    """Of Optuna's own pruners only Hyperband keeps state, and only until it has laid out its brackets."""
    if type(pruner) is optuna.pruners.HyperbandPruner:
        return not pruner._pruners
    if type(pruner) is optuna.pruners.PatientPruner:
        return pruner._wrapped_pruner is not None and pruner_may_change(pruner._wrapped_pruner)
    return not type(pruner).__module__.startswith("optuna.")


def completions_awaited(pruner: Any) -> int:
    """How many trials must have completed before one of Optuna's pruners prunes any."""
    if isinstance(pruner, optuna.pruners.PatientPruner):
        return completions_awaited(pruner._wrapped_pruner)
    if isinstance(pruner, optuna.pruners.PercentilePruner):
        return max(pruner._n_startup_trials, 1)
    if isinstance(pruner, optuna.pruners.HyperbandPruner):
        return int(pruner._max_resource == "auto")
    return int(isinstance(pruner, optuna.pruners.SuccessiveHalvingPruner) and pruner._min_resource is None)


def grid_size(sampler: GridSampler) -> int:
    return len(sampler._all_grids)


def grid_cell(sampler: GridSampler, trial: FrozenTrial) -> int | None:
    attrs = trial.system_attrs
    return attrs["grid_id"] if "grid_id" in attrs and sampler._same_search_space(attrs["search_space"]) else None


def unexplored_branches(trials: list[FrozenTrial]) -> int:
    """How many new trials a brute-force search has room for at least, once the running ones have chosen."""
    tree = _TreeNode()
    BruteForceSampler._populate_tree(tree, trials, {})
    return tree.count_unexpanded(exclude_running=True) - len(_undecided(trials))


def _undecided(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """The running trials that have further choices to make, as others have gone on from where they stand."""
    paths = [list(trial.params.items()) for trial in trials]
    return [
        trial
        for trial, path in zip(trials, paths, strict=True)
        if not trial.state.is_finished()
        and any(len(other) > len(path) and other[: len(path)] == path for other in paths)
    ]


def _branch_with_room(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> dict[str, Any]:
    """Brute force's choice beside running trials. Optuna's own may enter a branch whose last cell one of them needs."""
    sampler, params = trial.study.sampler, trial._cached_frozen_trial.params
    if not isinstance(sampler, BruteForceSampler):
        return {}
    beside = [
        other
        for other in trial.study.get_trials(deepcopy=False)
        if name in other.params and params.items() <= other.params.items()
    ]
    if all(other.state.is_finished() for other in beside):
        return {}
    tree = _TreeNode()
    BruteForceSampler._populate_tree(tree, beside, params)
    if tree.param_name != name or not tree.children or beside[0].distributions[name] != distribution:
        return {}  # the search space has changed, which the sampler reports
    taken = collections.Counter(distribution.to_internal_repr(other.params[name]) for other in _undecided(beside))
    roomy = [value for value, node in tree.children.items() if node.count_unexpanded(True) > taken[value]]
    return {name: distribution.to_external_repr(sampler._rng.rng.choice(roomy).item())} if roomy else {}
