"""Whether a sampler that enumerates its points has one left for a further trial.

Optuna's own samplers find out only after a trial, by when parallel ones have repeated points.
"""

from typing import Literal

import optuna
from optuna.samplers import GridSampler
from optuna.trial import TrialState

from tunequeue.optuna_ext import private, traits


def lacks_search_space(study: optuna.Study) -> bool:
    """Whether the sampler should draw at random for now, as it needs a finished trial and there is none."""
    if not traits.of_sampler(study.sampler).needs_finished_trial:
        return False
    private.forget_cached_trials(study)  # the sampler must see at least what we see
    return not study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))


def shortage(study: optuna.Study) -> Literal["exhausted", "deferred"] | None:
    """Why no further trial may be made: there is no point left, or none until a running trial has chosen."""
    needs = traits.of_sampler(study.sampler)
    if (sampler := needs.enumerator) is None:
        return None
    trials = study.get_trials(deepcopy=False)
    if isinstance(sampler, GridSampler):
        cells = {private.grid_cell(sampler, trial) for trial in trials} - {None}
        undecided = [t for t in trials if not t.params and not {"grid_id", "fixed_params"} & t.system_attrs.keys()]
        left = private.grid_size(sampler) - len(cells) - sum(t.state == TrialState.WAITING for t in undecided)
        # One that is running may be another sampler's, and then takes no cell.
        running = sum(t.state == TrialState.RUNNING and "tunequeue:code" in t.user_attrs for t in undecided)
        return None if left > running else "deferred" if left > 0 else "exhausted"
    begun = [trial for trial in trials if trial.state != TrialState.WAITING]
    if private.unexplored_branches(begun, needs.fixed) > 0:
        return None
    # A running trial may yet ask for a parameter that opens more branches. One of `ask` may never end.
    running = any(t.state == TrialState.RUNNING and "tunequeue:code" in t.user_attrs for t in begun)
    return "deferred" if running else "exhausted"
