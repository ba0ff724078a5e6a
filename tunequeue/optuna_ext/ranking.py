"""Which trials are best. These functions read trials alone, and never a sampler."""

import math
from collections.abc import Container, Iterable, Sequence

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState


class _GivenTrials(optuna.Study):
    """Just enough of a study for `best_trials`, which would otherwise copy every trial."""

    def __init__(self, trials: Sequence[FrozenTrial], signs: Sequence[int]) -> None:
        self._given, self._signs = trials, signs

    @property
    def directions(self) -> list[StudyDirection]:
        return [StudyDirection.MINIMIZE if sign > 0 else StudyDirection.MAXIMIZE for sign in self._signs]

    def get_trials(self, deepcopy: bool = True, states: Container[TrialState] | None = None) -> list[FrozenTrial]:
        return [trial for trial in self._given if states is None or trial.state in states]


def is_feasible(trial: FrozenTrial) -> bool:
    return all(excess <= 0 for excess in trial.constraints.values())


def has_result(trial: FrozenTrial) -> bool:
    """Whether it could be the best: it is complete, and keeps the study's constraints."""
    return trial.state == TrialState.COMPLETE and is_feasible(trial)


def best_first(trials: Iterable[FrozenTrial], sign: int, objective: int = 0) -> list[FrozenTrial]:
    """The trials that have a value, in its order. `sign` is 1 to minimise and -1 to maximise."""
    valued = (trial for trial in trials if trial.values and not math.isnan(trial.values[objective]))
    return sorted(valued, key=lambda trial: sign * trial.values[objective])


def front(trials: Sequence[FrozenTrial], signs: Sequence[int]) -> list[FrozenTrial]:
    """The Pareto front, in the order of the first objective."""
    return best_first(_GivenTrials(list(filter(has_result, trials)), signs).best_trials, signs[0])
