"""What `gpus="auto"` makes of the memory and load that have been measured."""

from tunequeue.model import RunRecord, Usage

HEADROOM = 1.2
SATURATED_PERCENT = 90


class Evidence:
    """The peaks of a run's latest trials and of its running ones.

    A new trial is taken to need the largest of them, as its batch size is not known until it runs.
    """

    def __init__(self, run: RunRecord, running: list[Usage]) -> None:
        self.measured = len(run.gpu_peaks_mib) + sum(usage.warm and usage.gpu_mib > 0 for usage in running)
        self._gpu_mib = max([*run.gpu_peaks_mib, *(usage.gpu_mib for usage in running)], default=0)
        self.ram_mib = HEADROOM * max([*run.ram_peaks_mib, *(usage.ram_mib for usage in running)], default=0)

    def gpu_mib(self, usage: Usage | None = None) -> float | None:
        """What to set aside for a new or a running trial. None while nothing is known."""
        if usage and usage.warm and usage.gpu_mib:
            return HEADROOM * usage.gpu_mib
        return HEADROOM * self._gpu_mib if self.measured else None


def room_for(before: int, training: int, utilization: int | None) -> int:
    """How many trials a card may hold: one more than are training on it, until it is saturated."""
    if not training:
        return before
    if utilization is not None and utilization >= SATURATED_PERCENT:
        return min(before, training)
    return max(before, training + 1)


def would_fit(peaks_mib: list[int], card_mib: int) -> int:
    """How many such trials a card has the memory for."""
    return int(card_mib // (HEADROOM * max(peaks_mib))) if peaks_mib else 0
