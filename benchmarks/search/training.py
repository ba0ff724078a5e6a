"""Simulated training: it looks the losses up, counts the steps, and keeps the score."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Model:
    losses: list
    steps: int = 0

    @property
    def loss(self):
        return self.losses[self.steps - 1]

    @property
    def ended(self):
        return self.steps == len(self.losses)


class Training:
    """One search on one task. It is scored at each of the `budgets`, which are counted in full trials.

    `regret` is that of the best model that was completed within a budget. `regret_if_finished` is what it would have
    been had the search, at the last moment, spent the rest of that budget on its leading unfinished model.
    """

    def __init__(self, task, budgets):
        self.task, self.spent = task, 0
        self.limits = {budget: round(budget * task.mean_steps) for budget in budgets}
        self.regret, self.regret_if_finished = dict.fromkeys(budgets, 1.0), dict.fromkeys(budgets, 1.0)
        self._best, self._unfinished = 1.0, set()

    @property
    def over(self):
        return self.spent >= max(self.limits.values())

    def start(self, params):
        return Model(self.task.curve(params))

    def step(self, model):
        model.steps += 1
        self.spent += 1
        if model.ended:
            self._unfinished.discard(model)
            self._best = min(self._best, self.task.regret(model.loss))
        else:
            self._unfinished.add(model)
        for budget, limit in self.limits.items():
            if 0 <= (left := limit - self.spent) <= self.task.max_steps:
                self._score_finishing(budget, left)
            if left >= 0:
                self.regret[budget] = self._best
        return model.loss

    def _score_finishing(self, budget, left):
        leader = min(self._unfinished, key=lambda model: (model.loss, -model.steps, model.losses[0]), default=None)
        if leader is None or len(leader.losses) - leader.steps <= left:
            final = leader.losses[-1] if leader else math.nan
            self.regret_if_finished[budget] = min(self._best, self.task.regret(final))

    def take_turns(self, slots):
        """Each slot is a generator that trains one step at a time."""
        while True:
            for slot in slots:
                if self.over:
                    return
                next(slot)
