"""What a study says about its parameters: their ranges, and which are best at an edge."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeGuard

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

_AT_EDGE, _NEAR_EDGE = 0.1, 0.2  # parts of a range
_BY_CHANCE = 0.06  # how often a parameter that does not matter may crowd at a given end


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Range:
    """A numeric parameter, over the widest range that any trial had."""

    name: str
    low: float
    high: float
    log: bool
    size: float  # how many values it can take
    ordered = True

    def position(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end. A queued trial's value may lie outside, and counts as the end."""
        scale = math.log if self.log else float
        return (scale(min(max(value, self.low), self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))


@dataclass(frozen=True)
class Choice:
    """A categorical parameter. Choices that are all numbers are in their order."""

    name: str
    choices: list[Any]
    ordered: bool

    @property
    def size(self) -> int:
        return len(self.choices)

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {repr(choice): index for index, choice in enumerate(self.choices)}  # a choice may be a list

    def index(self, value: object) -> int:
        return self._indices[repr(value)]

    def position(self, value: object) -> float:
        return self.index(value) / (self.size - 1)


Parameter = Range | Choice


def parameters(trials: Sequence[FrozenTrial]) -> list[Parameter]:
    """The parameters that took more than one value."""
    distributions: dict[str, dict[int, BaseDistribution]] = {}  # trials share these objects, which are slow to hash
    values: dict[str, dict[str, Any]] = {}
    for trial in trials:
        for name, value in trial.params.items():
            distributions.setdefault(name, {})[id(trial.distributions[name])] = trial.distributions[name]
            values.setdefault(name, {})[repr(value)] = value
    return [_merged(name, list(distributions[name].values()), seen) for name, seen in values.items() if len(seen) > 1]


def _merged(name: str, distributions: list[BaseDistribution], seen: dict[str, Any]) -> Parameter:
    ranges = [one for one in distributions if isinstance(one, FloatDistribution | IntDistribution)]
    if len(ranges) == len(distributions):
        low, high = min(one.low for one in ranges), max(one.high for one in ranges)
        if low < high:
            size = round((high - low) / step) + 1 if (step := ranges[-1].step) else math.inf
            return Range(name, low, high, all(one.log for one in ranges), size)
    offered = (choice for one in distributions if isinstance(one, CategoricalDistribution) for choice in one.choices)
    choices = list(({repr(choice): choice for choice in offered} | seen).values())
    ordered = all(map(is_number, choices))
    return Choice(name, sorted(choices) if ordered else choices, ordered)


class Edge(NamedTuple):
    """`near` of the `top` best trials lie at one end of a parameter's range, the very best among them."""

    name: str
    end: Literal["lower", "upper"]
    low: float
    high: float
    best: float
    near: int
    top: int


def edges(varied: Sequence[Parameter], ranked: Sequence[FrozenTrial], objective: int, alone: bool) -> list[Edge]:
    """The parameters whose best value may lie outside what was searched.

    `alone`: only one parameter was varied, so no other can have made the best trial what it is.
    """
    if len(ranked) < 3 or ranked[0].values[objective] == ranked[-1].values[objective]:
        return []
    found = []
    for parameter in varied:
        if parameter.ordered and parameter.size > 2 and parameter.name in ranked[0].params:
            values = [trial.params[parameter.name] for trial in ranked if parameter.name in trial.params]
            if edge := _edge(parameter, values[: min(max(len(values) // 5, 3), 10)], alone):
                found.append(edge)
    return found


def _edge(parameter: Parameter, best_values: list[Any], alone: bool) -> Edge | None:
    positions = list(map(parameter.position, best_values))
    upper = positions[0] > 0.5
    distances = [1 - position if upper else position for position in positions]
    is_short_of_it = min(distances) > max(statistics.pstdev(distances) * 3, 0.01)  # they agree on a point within
    if distances[0] > _AT_EDGE or is_short_of_it:
        return None
    near, top = sum(distance < _NEAR_EDGE for distance in distances), len(distances)
    share = max(_NEAR_EDGE, 1 / parameter.size)
    chance = sum(math.comb(top, n) * share**n * (1 - share) ** (top - n) for n in range(near, top + 1))
    if chance > _BY_CHANCE and not alone:
        return None
    ends = (parameter.low, parameter.high) if isinstance(parameter, Range) else parameter.choices
    return Edge(parameter.name, "upper" if upper else "lower", ends[0], ends[-1], best_values[0], near, top)
