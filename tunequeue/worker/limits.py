"""Taking fewer attempts of a run for a while: when the host is short of processes or disk, or loading is slow."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tunequeue.model import Limit

LOAD_SECONDS = 10  # for which a run that is still loading keeps its slots
_LOAD_GROWTH = 4
_STEP_SECONDS, _LONGEST_BACKOFF = 2, 60


@dataclass
class _Timed:
    limit: Limit
    until: float
    raised: bool = False  # since it was last hit


class Limits:
    """All are kept by run, so that one run's trouble takes no slot from another."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._shortages: dict[str, _Timed] = {}
        self._backoffs: dict[str, float] = {}
        self._rests: dict[str, _Timed] = {}
        self._slow_loads: Counter[str] = Counter()

    @property
    def current(self) -> dict[str, Limit]:
        return {run: timed.limit for run, timed in (self._shortages | self._rests).items()}

    def starved(self, run: str, cause: str, running: int) -> None:
        reason = f"cannot start another process or thread ({cause}); raise its ulimit or job's limits, or free RAM"
        self._keep_to(running, run, reason)

    def disk_full(self, run: str, cause: str, running: int) -> None:
        self._keep_to(running, run, f"has a full disk ({cause}); make room in its TMPDIR, or where trials' folders lie")

    def _keep_to(self, running: int, run: str, reason: str) -> None:
        """Keep the run to the attempts that are `running`, for twice as long as the last time."""
        earlier = self._shortages.get(run)
        if earlier is None or earlier.raised:
            self._backoffs[run] = min(2 * self._backoffs.get(run, _STEP_SECONDS / 2), _LONGEST_BACKOFF)
        self._shortages[run] = _Timed(Limit(running, reason), self._clock() + self._backoffs[run])

    def patience(self, run: str) -> float:
        """How long a trial's own process may load while others wait. It grows, so a slow one gets there in the end."""
        return float(LOAD_SECONDS * _LOAD_GROWTH ** self._slow_loads[run])

    def gave_way(self, run: str, loading: str) -> None:
        """A process of the run was still `loading`, and was ended for others' sake. They have their turn now."""
        if run not in self._rests:
            self._slow_loads[run] += 1
            reason = f"lets other runs go first, as this one's process was slow in {loading}"
            self._rests[run] = _Timed(Limit(0, reason), self._clock() + self.patience(run))

    def relax(self, running: Mapping[str, int], must_give_way: Callable[[str], bool]) -> None:
        """Raise or drop the limits whose time has passed. `running` counts the attempts of each live run."""
        now = self._clock()
        for run, timed in list(self._shortages.items()):
            if run not in running or (now > timed.until and running[run] < timed.limit.attempts):
                del self._shortages[run]
            elif now > timed.until:
                self._shortages[run] = _Timed(
                    Limit(timed.limit.attempts + 1, timed.limit.reason), now + _STEP_SECONDS, raised=True
                )
        for run, timed in list(self._rests.items()):
            if run not in running or now > timed.until or not must_give_way(run):
                del self._rests[run]
        for run in (self._backoffs.keys() | self._slow_loads.keys()) - running.keys():
            self._backoffs.pop(run, None)
            self._slow_loads.pop(run, None)
