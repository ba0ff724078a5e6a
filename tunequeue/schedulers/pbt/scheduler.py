"""Population-based training: when members are compared, and who then goes on from whom.

A round is `interval` steps. Each member pauses at the end of one, which makes a barrier for the population.
A member's `data` is the number of the last barrier that it has passed.
"""

import math
import numbers
import random
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tunequeue.errors import OptionError
from tunequeue.model import Source, TrialRecord
from tunequeue.policy.demand import CLOSED
from tunequeue.schedulers.interface import Action, Create, Decisions, Event, Pause, Resume, Scheduler, Stop, View

_LARGEST_POPULATION = 1024


class PBT(Scheduler):
    """Train `population` members for `max_steps` steps, and compare them every `interval` steps.

    The worst `quantile` give way to new trials, which go on from the best ones' checkpoints with changed parameters.
    Each parameter is drawn afresh with probability `resample`, else nudged. Those named in `frozen` never change.
    """

    population: int
    interval: int
    max_steps: int
    quantile: float = 0.25
    resample: float = 0.25
    frozen: Sequence[str] = ()

    _name: ClassVar[str] = "PBT"
    _hooks: ClassVar[str] = "tunequeue.schedulers.pbt.member:MemberHooks"

    def __post_init__(self) -> None:
        def check(name: str, kind: type, least: float, most: float, expected: str) -> None:
            value = getattr(self, name)
            if isinstance(value, bool) or not (isinstance(value, kind) and least <= value <= most):  # type: ignore[operator]
                raise OptionError(f"PBT's {name}={value!r:.80} cannot be used. Give {expected}.")
            setattr(self, name, int(value) if kind is numbers.Integral else float(value))  # type: ignore[call-overload,arg-type]

        check("population", numbers.Integral, 2, _LARGEST_POPULATION, "a whole number from 2 to 1,024")
        check("interval", numbers.Integral, 1, 1e12, "a whole number of steps, 1 or more")
        check("max_steps", numbers.Integral, self.interval + 1, 1e12, "more steps than interval, or nobody is compared")
        check("quantile", numbers.Real, 1e-9, 0.5, "a share above 0, up to 0.5")
        check("resample", numbers.Real, 0, 1, "a probability from 0 to 1")
        names = [self.frozen] if isinstance(self.frozen, str) else self.frozen
        if not (isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names)):
            raise OptionError(f"PBT's frozen={self.frozen!r:.80} cannot be used. Give a list of parameters' names.")
        self.frozen = tuple(names)

    def _check(self, options: Mapping[str, Any]) -> None:
        for name in ("n_trials", "patience", "total_trials"):
            if name in options:
                raise OptionError(
                    f"{name} counts trials, and PBT makes as many as its population needs to reach max_steps. "
                    f"Leave out {name}; timeout= and target= can end it sooner.",
                    option=name,
                )

    def _decide(self, event: Event, view: View) -> Decisions:
        """Gather a population at first. From then on, compare its members whenever all are at the barrier."""
        run = view.run
        if not run.version:
            return Decisions(self._gather(view), idle_reason="all its members are running")
        members = [trial for trial in view.trials.values() if trial.run == run.id and not trial.result]
        arrived = [member for member in members if self._is_at_barrier(member)]
        sign = -1 if run.maximize else 1
        reached = run.target and any(sign * float(member.value) <= sign * float(run.target) for member in arrived)
        closed = run.closed or ("target" if reached else None)
        if (
            not members
            and run.failed
            and not any(t.run == run.id and t.result == "COMPLETE" for t in view.trials.values())
        ):
            return Decisions(close="failed")
        if not members or len(arrived) < len(members):
            # A parent stays paused until its children have copied its checkpoint, which its next save replaces.
            parents = {member.source.number for member in members if member.source}
            held = [m for m in members if m.state == "paused" and not self._is_at_barrier(m)]
            actions: list[Action] = [self._resume(member) for member in held if member.number not in parents]
        elif closed:
            actions = [Stop(m.number, "PRUNED" if math.isnan(float(m.value)) else "COMPLETE") for m in members]
        else:
            actions = self._compare(members, view)
        if closed:
            reason = f"finishing at its members' next meeting, as {CLOSED[closed]}"
        elif arrived and not actions:
            reason = "its members wait for each other"
        else:
            reason = "all its members are running"
        return Decisions(actions, idle_reason=reason, close=closed)

    def _gather(self, view: View) -> list[Action]:
        """The members that an earlier run left unfinished, or else new ones: enqueued trials first."""
        waiting = sorted((trial for trial in view.trials.values() if trial.state == "waiting"), key=lambda t: t.number)
        if left := [trial for trial in waiting if trial.scheduler == self._name]:
            return [Pause(member.number) for member in left]  # the next decisions resume those that may train
        enqueued = [Resume(trial.number, self.interval, "0") for trial in waiting[: self.population]]
        return [*enqueued, *[Create(self.interval, "0")] * (self.population - len(enqueued))]

    def _is_at_barrier(self, member: TrialRecord) -> bool:
        has_new_round = member.steps // self.interval > int(member.data)
        return member.state == "paused" and has_new_round and member.steps < self.max_steps

    def _until(self, barrier: int) -> int | None:
        steps = (barrier + 1) * self.interval
        return steps if steps < self.max_steps else None

    def _resume(self, member: TrialRecord) -> Resume:
        return Resume(member.number, self._until(int(member.data)) if member.steps < self.max_steps else None)

    def _compare(self, members: list[TrialRecord], view: View) -> list[Action]:
        """Replace the worst by children of the best. Members that are further ahead wait for a later barrier."""
        barrier = min(member.steps for member in members) // self.interval
        values = {m.number: float(m.value) for m in members if m.steps // self.interval == barrier}
        rng, vacancies = random.Random(f"{view.run.seed}:{barrier}"), max(self.population - len(members), 0)
        parent_of_replaced, further = choose_parents(values, self.quantile, view.run.maximize, rng, vacancies)
        parents, until, passed = [*parent_of_replaced.values(), *further], self._until(barrier), str(barrier)
        actions: list[Action] = [Stop(number) for number in parent_of_replaced]
        for number in parents:
            parent = view.trials[number]  # with its seed, a child holds out the same data as its model did
            actions.append(Create(until, passed, Source(view.run.study, number), parent.steps, parent.seed))
        for number in sorted(values.keys() - parent_of_replaced.keys()):
            actions.append(Pause(number, passed) if number in parents else Resume(number, until, passed))
        return actions


def choose_parents(
    values: Mapping[int, float], quantile: float, maximize: bool, rng: random.Random, vacancies: int = 0
) -> tuple[dict[int, int], list[int]]:
    """A parent for each member that gives way, and one for each vacancy. Nobody gives way to an equal."""
    losses = {n: math.inf if math.isnan(v) else -v if maximize else v for n, v in values.items()}
    ranked = sorted(rng.sample(sorted(losses), len(losses)), key=losses.__getitem__)
    share = max(int(len(ranked) * quantile), 1)
    best = [number for number in ranked[:share] if losses[number] < math.inf]
    better = {n: [b for b in best if losses[b] < losses[n]] for n in ranked[-share:]}
    parent_of_replaced = {number: rng.choice(parents) for number, parents in better.items() if parents}
    return parent_of_replaced, rng.choices(best, k=vacancies) if best else []
