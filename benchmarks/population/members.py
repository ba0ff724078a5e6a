"""A population in simulated time: the running members advance in turn, a step each."""

import itertools
import random

import optuna
from optuna.samplers import RandomSampler

from population.model import Network
from tunequeue.schedulers.pbt.mutation import mutate
from tunequeue.schedulers.pbt.scheduler import choose_parents


def _in_turn(slots):
    return itertools.chain.from_iterable(zip(*slots, strict=True))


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
