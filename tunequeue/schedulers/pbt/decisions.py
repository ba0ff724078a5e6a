"""Population-based training: when members meet, and who then goes on from whom."""

import math
import numbers
import random
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from tunequeue.errors import OptionError

Fate = Literal["COMPLETE", "PRUNED"]
_LARGEST_POPULATION = 1024


class PBT(msgspec.Struct, omit_defaults=True):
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


class Member(msgspec.Struct, omit_defaults=True):
    """An unfinished trial of a population."""

    round: int = 0  # the intervals that it had behind it at its last meeting
    arrived: bool = False  # it waits at that meeting, with its checkpoint
    value: str = ""  # as text, because JSON has no NaN
    parent: int | None = None  # whose checkpoint it has yet to copy


class Regrouping(NamedTuple):
    members: list[int]  # who meet
    fates: dict[int, Fate]  # those of them that end
    parents: list[int]  # one for each new trial


def steps_done(step: int, first_step: int) -> int:
    """Some count steps from 0, and some give the number that they have done."""
    return step + 1 if first_step == 0 else step


def may_train(members: Mapping[int, Member]) -> set[int]:
    """A parent waits for its children to copy its checkpoint, which its next save would replace."""
    return {n for n, member in members.items() if not member.arrived} - {m.parent for m in members.values()}


def choose_parents(
    values: Mapping[int, float], quantile: float, maximize: bool, rng: random.Random, vacancies: int = 0
) -> tuple[dict[int, int], list[int]]:
    """A parent for each member that gives way, and one for each vacancy. Nobody gives way to an equal."""
    losses = {n: math.inf if math.isnan(v) else -v if maximize else v for n, v in values.items()}
    ranked = sorted(rng.sample(sorted(losses), len(losses)), key=losses.__getitem__)
    share = max(int(len(ranked) * quantile), 1)
    best = [number for number in ranked[:share] if losses[number] < math.inf]
    better = {n: [b for b in best if losses[b] < losses[n]] for n in ranked[-share:]}
    heirs = {number: rng.choice(parents) for number, parents in better.items() if parents}
    return heirs, rng.choices(best, k=vacancies) if best else []


def regroup(
    scheduler: PBT, members: Mapping[int, Member], maximize: bool, seed: str, ending: bool
) -> Regrouping | None:
    """What happens once all have arrived. A run that is `ending` lets them finish with what they have reached."""
    if not members or not all(member.arrived for member in members.values()):
        return None
    round = min(member.round for member in members.values())
    values = {n: float(member.value) for n, member in members.items() if ending or member.round == round}
    if ending:
        return Regrouping(list(values), {n: "PRUNED" if math.isnan(v) else "COMPLETE" for n, v in values.items()}, [])
    vacancies, rng = max(scheduler.population - len(members), 0), random.Random(f"{seed}:{round}")
    heirs, further = choose_parents(values, scheduler.quantile, maximize, rng, vacancies)
    return Regrouping(list(values), dict.fromkeys(heirs, "PRUNED"), [*heirs.values(), *further])
