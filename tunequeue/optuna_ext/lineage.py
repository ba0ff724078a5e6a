"""The line of trials that a member of a population descends from."""

from collections.abc import Sequence

from optuna.trial import FrozenTrial

PARENT = "tunequeue:parent"
EXTENDS = "tunequeue:extends"  # a system attribute of a trial that `extend` has made: its parent too


def lineage(trials: Sequence[FrozenTrial], number: int) -> list[FrozenTrial]:
    """The trial and its ancestors, eldest first."""
    line = [trials[number]]
    while isinstance(parent := line[-1].user_attrs.get(PARENT), int) and 0 <= parent < line[-1].number:
        line.append(trials[parent])
    return line[::-1]


def schedule(trials: Sequence[FrozenTrial], number: int) -> list[tuple[int, FrozenTrial]]:
    """The trials that trained the model, each with the first step that it reported."""
    return [(min(trial.intermediate_values), trial) for trial in lineage(trials, number) if trial.intermediate_values]
