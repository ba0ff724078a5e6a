"""Searches in simulated time: every step takes as long as any other, and the running trials advance in turn.

Each search yields the validation loss of every step that it spends.
"""

import itertools
import random

import optuna
from optuna.distributions import FloatDistribution
from optuna.pruners import HyperbandPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState

from search.model import Network, Schedule
from tunequeue.schedulers.pbt.mutation import mutate
from tunequeue.schedulers.pbt.scheduler import PBT, choose_parents

SCHEDULE = Schedule(steps=27, batches=5, batch_size=64)
SPACE = {
    "lr": FloatDistribution(1e-4, 1, log=True),
    "friction": FloatDistribution(0.01, 1, log=True),
    "weight_decay": FloatDistribution(1e-6, 0.1, log=True),
    "dropout": FloatDistribution(0, 0.7),
    "noise": FloatDistribution(0, 1),
}
_FIRST_RUNG, _REDUCTION = 3, 3
_OPTUNA = {
    "Random": lambda seed: (RandomSampler(seed), NopPruner()),
    "TPE": lambda seed: (TPESampler(seed=seed), NopPruner()),
    "TPE with ASHA from step 3": lambda seed: (TPESampler(seed=seed), SuccessiveHalvingPruner(_FIRST_RUNG, _REDUCTION)),
    "TPE with ASHA from step 1": lambda seed: (TPESampler(seed=seed), SuccessiveHalvingPruner(1, _REDUCTION)),
    "BOHB": lambda seed: (TPESampler(seed=seed), HyperbandPruner(_FIRST_RUNG, SCHEDULE.steps, _REDUCTION)),
}
NAMES = [*_OPTUNA, "PBT"]


def best_so_far(name, at_once, seed, budget):
    """The lowest loss after each of `budget` steps. A search that ends sooner stays where it has got to."""
    if name == "PBT":  # sized to end at a third of the budget, which is where the target lies
        scheduler = PBT(population=max(budget // SCHEDULE.steps // 3, 4), interval=3, max_steps=SCHEDULE.steps)
        losses = Population(scheduler, SCHEDULE, SPACE, seed).evolve(at_once)
    else:
        sampler, pruner = _OPTUNA[name](seed)
        study = optuna.create_study(study_name=f"seed-{seed}", sampler=sampler, pruner=pruner)  # brackets go by name
        losses = _in_turn([_slot(study, seed) for _ in range(at_once)])
    curve = list(itertools.accumulate(itertools.islice(losses, budget), min))
    return curve + curve[-1:] * (budget - len(curve))


def _in_turn(slots):
    return itertools.chain.from_iterable(zip(*slots, strict=True))


def _slot(study, seed):
    while True:
        trial = study.ask(SPACE)
        network, params = Network(SCHEDULE, [seed, trial.number]), trial.params
        for step in range(1, SCHEDULE.steps + 1):
            yield (loss := network.step(**params))
            trial.report(loss, step)
            if step < SCHEDULE.steps and trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                break
        else:
            study.tell(trial, loss)


class Member:
    def __init__(self, number, params, network):
        self.number, self.params, self.network = number, params, network
        self.loss = float("inf")

    def train(self, steps, fixed):
        for _ in range(steps):
            self.loss = self.network.step(**self.params, **fixed)
            yield self.loss


class Population:
    """Population-based training, by tunequeue's own choice of parents and its own mutation."""

    def __init__(self, scheduler, schedule, space, seed, **fixed):
        self._scheduler, self._schedule, self._space, self._fixed = scheduler, schedule, space, fixed
        self._seed, self._random, self._numbers = seed, random.Random(seed), itertools.count()
        study = optuna.create_study(sampler=RandomSampler(seed))
        self.members = [self._new_member(study.ask(space).params) for _ in range(scheduler.population)]

    def _new_member(self, params):
        number = next(self._numbers)
        return Member(number, params, Network(self._schedule, [self._seed, number]))

    def evolve(self, at_once):
        interval, last = self._scheduler.interval, self._scheduler.max_steps
        for done in range(0, last, interval):
            if done:
                self._meet()
            for first in range(0, len(self.members), at_once):
                running = self.members[first : first + at_once]
                yield from _in_turn([member.train(min(interval, last - done), self._fixed) for member in running])

    def _meet(self):
        by_number = {member.number: member for member in self.members}
        losses = {number: member.loss for number, member in by_number.items()}
        parents, _ = choose_parents(losses, self._scheduler.quantile, False, self._random)
        self.members = [self._child(by_number[parents[n]]) if n in parents else by_number[n] for n in by_number]

    def _child(self, parent):
        child = self._new_member(mutate(parent.params, self._space, self._scheduler, self._random))
        child.network.load(parent.network)
        return child
