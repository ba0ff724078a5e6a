"""A search space as the unit cube, with one axis for each parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

Points = NDArray[numpy.float64]  # a row for each
_NUMBERS = float, int, numpy.number
_ABSENT = object()  # None may be a choice


class _Choices:
    """Each choice has an equal stretch of the axis."""

    def __init__(self, distribution: CategoricalDistribution) -> None:
        self._distribution, self._count = distribution, len(distribution.choices)

    def positions(self, values: list[Any]) -> Points:
        """NaN for what is not among the choices."""
        choices = self._distribution.choices
        return numpy.array([(choices.index(v) + 0.5) / self._count if v in choices else math.nan for v in values])

    def value(self, position: float) -> Any:
        return self._distribution.choices[min(int(position * self._count), self._count - 1)]

    def features(self, positions: Points) -> Points:
        """Choices have no order, so each is as far from every other as the ends of a range are."""
        chosen = numpy.minimum((positions * self._count).astype(int), self._count - 1)
        features: Points = (chosen[:, None] == numpy.arange(self._count)) * math.sqrt(0.5)
        return features


class _Range:
    def __init__(self, distribution: FloatDistribution | IntDistribution) -> None:
        self._distribution = distribution
        margin = (distribution.step or 0) / 2  # so that the ends of a grid are as likely as the rest
        self._start = self._scaled(distribution.low - margin)
        self._width = self._scaled(distribution.high + margin) - self._start or 1.0

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._distribution.log else value

    def positions(self, values: list[Any]) -> Points:
        """Not finite for what is no number on this scale. One from an earlier, wider range lies outside the cube."""
        numbers = numpy.array([value if isinstance(value, _NUMBERS) else math.nan for value in values], float)
        with numpy.errstate(all="ignore"):
            scaled: Points = numpy.log(numbers) if self._distribution.log else numbers
        return (scaled - self._start) / self._width

    def value(self, position: float) -> float:
        distribution, scaled = self._distribution, self._start + position * self._width
        value = math.exp(scaled) if distribution.log else scaled
        if step := distribution.step:
            value = distribution.low + round((value - distribution.low) / step) * step
        return min(max(value, distribution.low), distribution.high)

    def features(self, positions: Points) -> Points:
        return positions[:, None]


def _axis(distribution: BaseDistribution) -> _Choices | _Range:
    if isinstance(distribution, CategoricalDistribution):
        return _Choices(distribution)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return _Range(distribution)


class Cube:
    def __init__(self, space: Mapping[str, BaseDistribution]) -> None:
        self._axes = {name: _axis(distribution) for name, distribution in space.items()}

    def params(self, point: Points) -> dict[str, Any]:
        return {name: axis.value(x) for (name, axis), x in zip(self._axes.items(), point.tolist(), strict=True)}

    def points(self, settings: Sequence[Mapping[str, Any]], rng: numpy.random.Generator) -> Points:
        """A parameter that a trial did not ask for made no difference to it, so any value stands for it."""
        columns = [axis.positions([p.get(name, _ABSENT) for p in settings]) for name, axis in self._axes.items()]
        points = numpy.array(columns).T
        return numpy.where(numpy.isfinite(points), points, rng.random(points.shape))

    def features(self, points: Points) -> tuple[Points, list[int]]:
        """What a model sees of the points, and the axis that each of its columns comes from."""
        blocks = [axis.features(column) for axis, column in zip(self._axes.values(), points.T, strict=True)]
        return numpy.hstack(blocks), [axis for axis, block in enumerate(blocks) for _ in range(block.shape[1])]
