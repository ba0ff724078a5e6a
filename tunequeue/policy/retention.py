"""Which finished trials keep their checkpoints."""

from collections.abc import Mapping
from typing import Protocol


class Ranked(Protocol):
    """A checkpoint or a kept folder, with how its trial has finished."""

    state: str
    values: list[str]
    infeasible: bool


def surplus(checkpoints: Mapping[int, Ranked], signs: list[int], keep: int) -> list[int]:
    """The trials whose checkpoints can go. `signs` has 1 for each value to minimise, -1 to maximise.

    Complete, feasible trials come first. Among equals, the one that fewest others beat wins.
    """
    finished = {number: checkpoint for number, checkpoint in checkpoints.items() if checkpoint.state}
    tiers = {n: (c.state != "COMPLETE", not c.values, c.infeasible) for n, c in finished.items()}
    losses = {n: [s * float(v) for s, v in zip(signs, c.values, strict=False)] for n, c in finished.items()}

    def rank(number: int) -> tuple[object, ...]:
        own = losses[number]
        if len(signs) == 1:
            return tiers[number], own, number
        rivals = (losses[n] for n in finished if tiers[n] == tiers[number] and losses[n] != own)
        beaten = sum(all(theirs <= ours for theirs, ours in zip(r, own, strict=False)) for r in rivals)
        return tiers[number], beaten, own, number

    return sorted(finished, key=rank)[keep:]
