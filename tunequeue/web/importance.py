"""Which parameters mattered.

The trials' ranks are fitted as a sum of one curve for each parameter, and a parameter gets a curve only if that
explains more than chance would. Optuna's PED-ANOVA compares densities instead, which in a search of some dozens of
trials gives much of the credit to parameters that do nothing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from tunequeue.web.failures import error_of
from tunequeue.web.parameters import Choice, Parameter
from tunequeue.web.results import Objective

FEWEST_TRIALS = 8
_MOST_STAGES = 12  # at which pruned trials are compared
_FINISH = 1e300  # a step beyond all others
_MOST_TRIALS, _MOST_CHOICES = 3000, 100  # more would make the fit slow, and no better
_ROUNDS = 3
_KNOTS = (2, 3, 5, 9)  # of a curve, from a straight line to a supple one
_PENALTY = 3  # for each degree of freedom. Akaike's criterion has 2, which lets more noise in


class Importance(NamedTuple):
    shares: dict[str, float]  # of what is explained, largest first
    explained: float  # the part of the ranks' variance


def importance(
    varied: Sequence[Parameter], ranked: Sequence[FrozenTrial], trials: Sequence[FrozenTrial], objective: Objective
) -> Importance | None:
    """None, if too few trials differ. Pruned trials count, or what got them pruned would seem not to matter."""
    pruned = [trial for trial in trials if trial.state == TrialState.PRUNED and not error_of(trial)]
    if len(ranked) + len(pruned) < FEWEST_TRIALS or not varied:
        return None
    stride = (len(ranked) + len(pruned)) // _MOST_TRIALS + 1
    ranked, pruned = ranked[::stride], pruned[::stride]
    ranks = _ranks(ranked, pruned, objective)
    if ranks.min() == ranks.max():
        return None
    ranks = (ranks - ranks.mean()) / ranks.std()
    shapes = {parameter.name: _shapes(parameter, [*ranked, *pruned]) for parameter in varied}
    curves = _fit(shapes, ranks)
    sizes = {name: float(curve.var()) for name, curve in curves.items()}
    shares = {name: size / (sum(sizes.values()) or 1) for name, size in sorted(sizes.items(), key=lambda s: -s[1])}
    return Importance(shares, 1 - float(np.var(ranks - sum(curves.values()))))


def _ranks(complete: Sequence[FrozenTrial], pruned: Sequence[FrozenTrial], objective: Objective) -> np.ndarray:
    """The rank of each complete trial, then of each pruned one, as in a race from which some drop out.

    At each step where trials were pruned, all that got so far are ranked by their reports. The pruned ones keep that
    rank, and the others go on to share out the ranks that are left.
    """
    trials = [*complete, *pruned]
    last_steps = [max(trial.intermediate_values, default=-1) for trial in pruned]
    stages = sorted(set(sorted(last_steps)[:: len(pruned) // _MOST_STAGES + 1]))
    ends = np.array([_FINISH] * len(complete) + last_steps)
    ranks, racing = np.arange(len(trials), dtype=float), np.arange(len(trials))
    for stage, following in itertools.pairwise([*stages, _FINISH, math.inf]):
        losses = np.array([_loss(trials[index], stage, objective) for index in racing])
        leaves = ends[racing] < following
        ranks[racing[np.lexsort((leaves, losses))]] = np.sort(ranks[racing])
        tie = np.unique(losses[leaves], return_inverse=True)[1]
        ranks[racing[leaves]] = (np.bincount(tie, ranks[racing[leaves]]) / np.bincount(tie))[tie]
        racing = racing[~leaves]
    return ranks


def _loss(trial: FrozenTrial, step: float, objective: Objective) -> float:
    """Where the trial stood at that step, or at the finish its result. Lower is better."""
    if step == _FINISH:
        return float(objective.sign * trial.values[objective.place])
    reports = trial.intermediate_values
    latest = int(step) if step in reports else max((at for at in reports if at <= step), default=None)
    if latest is None:
        return -math.inf  # nothing speaks against it yet
    return math.inf if math.isnan(reports[latest]) else objective.sign * reports[latest]


def _shapes(parameter: Parameter, trials: Sequence[FrozenTrial]) -> list[np.ndarray]:
    """The forms that its curve may take, each as columns to be weighted. They are 0 for trials that lack it."""
    has = np.array([parameter.name in trial.params for trial in trials])
    place = parameter.index if isinstance(parameter, Choice) else parameter.position
    x = np.array([place(trial.params[parameter.name]) for trial in trials if parameter.name in trial.params])
    taken = np.unique(x)
    if len(taken) < 2 or (len(taken) > _MOST_CHOICES and not parameter.ordered):
        return []
    counts = {min(count, len(taken)) for count in _KNOTS} if parameter.ordered else {len(taken)}
    shapes = []
    for count in sorted(counts):
        knots = taken if count == len(taken) else np.quantile(taken, np.linspace(0, 1, count))
        peaks = np.column_stack([np.interp(x, knots, heights) for heights in np.eye(count)[1:]])
        shape = np.zeros((len(trials), count - 1))
        shape[has] = peaks - peaks.mean(axis=0)
        shapes.append(shape)
    return shapes


def _fit(shapes: dict[str, list[np.ndarray]], ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Each parameter's part of each rank. In turn, each gets the shape that best fits beside the others."""
    columns = np.column_stack([ranks, *(shape for own in shapes.values() for shape in own)])
    products, trials = columns.T @ columns, len(ranks)
    spans: dict[str, list[range]] = {name: [range(0)] for name in shapes}  # the columns of each shape, or none
    end = 1
    for name, own in shapes.items():
        for shape in own:
            spans[name].append(range(end, end + shape.shape[1]))
            end += shape.shape[1]

    def solve(model: dict[str, range]) -> tuple[float, np.ndarray]:
        """How bad the model is, and a weight for every column."""
        used, weights = [column for span in model.values() for column in span], np.zeros(end)
        if (freedom := trials - len(used) - 2) < 1:
            return math.inf, weights
        ridge = 1e-6 * np.eye(len(used))  # two parameters may always change together
        weights[used] = np.linalg.solve(products[np.ix_(used, used)] + ridge, products[used, 0])
        unexplained = max(1 - weights @ products[0] / trials, 1e-4)
        return math.log(unexplained) + _PENALTY * len(used) / freedom, weights

    def best_with(model: dict[str, range], name: str) -> dict[str, range]:
        return min((model | {name: span} for span in spans[name]), key=lambda changed: solve(changed)[0])

    # The strongest go first, so that one which the sampler merely moved along with them finds nothing left to explain.
    order = sorted(shapes, key=lambda name: solve(best_with({}, name))[0])
    model: dict[str, range] = {}
    for name in order * _ROUNDS:
        model = best_with(model, name)
    weights = solve(model)[1]
    return {name: columns[:, span] @ weights[span] for name, span in model.items()}
