"""A problem whose best setting changes: on small, noisy batches a high learning rate is best early, a low one late.

The fixed settings are a grid that costs twice the population's steps. Each side is judged by the model that has the
best validation loss at the last step.
"""

from typing import NamedTuple

import numpy
from optuna.distributions import FloatDistribution

from population.members import Population
from population.model import Network, Schedule
from tunequeue import PBT

_SCHEDULE = Schedule(steps=40, batches=25, batch_size=8)
_RATES = FloatDistribution(1e-3, 1, log=True)
_OTHERS = {"friction": 0.1, "weight_decay": 1e-4, "dropout": 0.0, "noise": 0.5}
EARLY_STEP = 4


class Outcome(NamedTuple):
    validation: float
    test: float
    last_rate: float


class Duel(NamedTuple):
    pbt: Outcome
    fixed: Outcome
    best_early_rate: float


def duel(seed, population):
    rates = numpy.geomspace(_RATES.low, _RATES.high, 2 * population).tolist()
    networks = {rate: Network(_SCHEDULE, [seed, number]) for number, rate in enumerate(rates)}
    curves = {rate: [networks[rate].step(rate, **_OTHERS) for _ in range(_SCHEDULE.steps)] for rate in rates}
    early, late = (min(rates, key=lambda rate: curves[rate][step - 1]) for step in (EARLY_STEP, _SCHEDULE.steps))

    scheduler = PBT(population=population, interval=2, max_steps=_SCHEDULE.steps)
    evolving = Population(scheduler, _SCHEDULE, {"lr": _RATES}, seed, **_OTHERS)
    list(evolving.evolve(at_once=population))
    winner = min(evolving.members, key=lambda member: member.loss)
    return Duel(
        Outcome(winner.loss, winner.network.loss("test"), winner.params["lr"]),
        Outcome(curves[late][-1], networks[late].loss("test"), late),
        early,
    )
