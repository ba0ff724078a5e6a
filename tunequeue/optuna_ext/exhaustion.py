"""Whether a sampler that enumerates its points has one left for a further trial.

Optuna's own samplers find out only after a trial, by when parallel ones have repeated points.
"""

from typing import Literal

import optuna
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler
from optuna.trial import TrialState

from tunequeue.optuna_ext import private


def enumerates(sampler: BaseSampler) -> bool:
    return isinstance(private.unwrap_sampler(sampler), GridSampler | BruteForceSampler)


def lacks_search_space(study: optuna.Study) -> bool:
    """Until a trial has finished, QMC guesses the space from running ones, and starts over for each guess."""
    if not isinstance(private.unwrap_sampler(study.sampler), QMCSampler):
        return False
    private.forget_cached_trials(study)  # the sampler must see at least what we see
    return not study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))


def shortage(study: optuna.Study) -> Literal["exhausted", "deferred"] | None:
    sampler = private.unwrap_sampler(study.sampler)
    if not enumerates(sampler):
        return None
    trials = study.get_trials(deepcopy=False)
    if isinstance(sampler, GridSampler):
        cells = {private.grid_cell(sampler, trial) for trial in trials} - {None}
        about_to_choose = sum(
            not trial.state.is_finished() and not {"grid_id", "fixed_params"} & trial.system_attrs.keys()
            for trial in trials
        )
        return "exhausted" if len(cells) + about_to_choose >= private.grid_size(sampler) else None
    begun = [trial for trial in trials if trial.state != TrialState.WAITING]
    if private.unexplored_branches(begun) > 0:
        return None
    # A running trial may yet ask for a parameter that opens more branches. One of `ask` may never end.
    running = any(t.state == TrialState.RUNNING and "tunequeue:code" in t.user_attrs for t in begun)
    return "deferred" if running else "exhausted"
