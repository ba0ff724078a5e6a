"""How many processes a worker prepares ahead for the next trials of a run."""

import math
from typing import NamedTuple

_MOST_FOR_A_SLOT = 8
_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE = 0.1, 0.01  # of a load, and of a trial's time
_TURNOVER_SECONDS = 0.02  # between two trials, in which spares load too
_SHARE_OF_RAM = 0.25


class LoadCost(NamedTuple):
    """What it takes to get a process from its fork to where it can claim a trial."""

    seconds: float
    cpu_seconds: float
    mib: int  # that it shares with no other


def for_each_slot(cost: LoadCost, trial_seconds: float | None, cores: int) -> int:
    """Enough that one is ready whenever a trial ends, and no more than the slot's `cores` can load at once."""
    if trial_seconds is None:
        return 1
    if cost.seconds < min(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * trial_seconds):
        return 0
    needed = math.ceil(cost.seconds / (trial_seconds + _TURNOVER_SECONDS))
    affordable = int(cores * cost.seconds / max(cost.cpu_seconds, 1e-3))
    return max(min(needed, affordable, _MOST_FOR_A_SLOT), 1)


def fits_in_ram(cost: LoadCost, present: int, free_mib: int) -> bool:
    """Whether one more may join the run's `present` spares. Most of the RAM is left for the trials to grow into."""
    return (present + 1) * cost.mib <= _SHARE_OF_RAM * (free_mib + present * cost.mib)
