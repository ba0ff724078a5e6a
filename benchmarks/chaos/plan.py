"""Which faults a seed gives, and when."""

import random
from typing import NamedTuple

LOST_AFTER = 3


class Kind(NamedTuple):
    action: str
    target: str
    weight: int
    seconds: tuple[float, float] = (0, 0)  # how long a freeze or an outage lasts

    @property
    def name(self) -> str:
        return f"{self.action} {self.target}"


# A host is a worker with all that it has started. To lose something is to freeze it for longer than its lease.
KINDS = (
    Kind("kill", "trial", 380),
    Kind("freeze", "trial", 230, (0.05, 0.6)),
    Kind("kill", "fork server", 45),
    Kind("freeze", "fork server", 70, (0.05, 1)),
    Kind("kill", "worker", 30),
    Kind("terminate", "worker", 10),
    Kind("freeze", "worker", 60, (0.05, 1)),
    Kind("lose", "worker", 12, (LOST_AFTER + 1, LOST_AFTER + 3)),
    Kind("kill", "host", 10),
    Kind("lose", "host", 18, (LOST_AFTER + 1, LOST_AFTER + 3)),
    Kind("kill", "caller", 12),
    Kind("freeze", "caller", 50, (0.05, 1)),
    Kind("kill", "redis", 30, (0, 0.5)),
    Kind("cut", "redis", 20, (0, 0.5)),
    Kind("freeze", "redis", 18, (0.05, 1)),
)
SLOW_KINDS = (
    Kind("lose", "caller", 2, (22, 25)),
    Kind("suspend", "redis", 3, (LOST_AFTER + 1, LOST_AFTER + 3)),
)


class Fault(NamedTuple):
    kind: Kind
    due: int  # once the study has this many trials
    seconds: float
    pick: float  # which of the possible victims, or where to cut


def draw(seed: int, count: int, first_due: int, last_due: int) -> list[Fault]:
    """Every quick kind comes once before any comes twice, so that a short run meets them all."""
    chance, every = random.Random(seed), KINDS + SLOW_KINDS
    kinds = list(KINDS[:count])
    kinds += chance.choices(every, [kind.weight for kind in every], k=count - len(kinds))
    chance.shuffle(kinds)
    dues = sorted(chance.randint(first_due, last_due) for _ in kinds)
    return [
        Fault(kind, due, chance.uniform(*kind.seconds), chance.random()) for kind, due in zip(kinds, dues, strict=True)
    ]
