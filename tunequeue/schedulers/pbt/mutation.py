"""A child's parameters, from its parent's."""

import math
import random
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tunequeue.schedulers.pbt.scheduler import PBT

_FACTORS = (0.8, 1.2)


def mutate(
    params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution], scheduler: PBT, rng: random.Random
) -> dict[str, Any]:
    changed = dict(params)
    for name in sorted(params.keys() - set(scheduler.frozen)):
        distribution, afresh = distributions[name], rng.random() < scheduler.resample
        if isinstance(distribution, CategoricalDistribution):
            places, place = range(len(distribution.choices)), int(distribution.to_internal_repr(params[name]))
            options = places if afresh else [p for p in (place - 1, place + 1) if p in places] or places
            changed[name] = distribution.choices[rng.choice(options)]
        elif isinstance(distribution, FloatDistribution | IntDistribution):
            changed[name] = _drawn(distribution, rng) if afresh else _nudged(params[name], distribution, rng)
    return changed


def _drawn(distribution: FloatDistribution | IntDistribution, rng: random.Random) -> float:
    half = (distribution.step or 0) / 2  # so that the ends of a grid are as likely as the rest
    low, high = distribution.low - half, distribution.high + half
    value = math.exp(rng.uniform(math.log(low), math.log(high))) if distribution.log else rng.uniform(low, high)
    return _within(value, distribution)


def _nudged(value: float, distribution: FloatDistribution | IntDistribution, rng: random.Random) -> float:
    factor = rng.choice(_FACTORS)
    change = value * (factor - 1)
    if distribution.step and abs(change) < distribution.step:  # it would be rounded back to where it was
        return _within(value + math.copysign(distribution.step, change or factor - 1), distribution)
    return _within(value * factor, distribution)


def _within(value: float, distribution: FloatDistribution | IntDistribution) -> float:
    if step := distribution.step:
        value = distribution.low + round((value - distribution.low) / step) * step
    return min(max(value, distribution.low), distribution.high)
