"""Words for why a trial has not been placed."""

from collections import Counter
from typing import NamedTuple

from tunequeue.model import Worker
from tunequeue.policy import fit
from tunequeue.policy.fit import Ask, Kind, Obstacle, Seat
from tunequeue.policy.gangs import arrangements
from tunequeue.util.text import assignments, count

REASONS_SHOWN = 4


class Wait(NamedTuple):
    reason: str
    notable: bool = False  # more than "the pool is busy with work"
    hopeless: bool = False  # no worker that is present could ever take the trial


def unmet(ask: Ask, workers: list[Worker], found: list[Seat]) -> Wait | None:
    """Why the pool could not take the trial even if it were empty. `found` are the seats of the right kind."""
    if not workers and ask.run.owner:
        return Wait("its worker is starting")
    if not workers:
        return Wait("no worker has joined; start one with `tunequeue worker --url URL`", notable=True)
    if found:
        return None if arrangements(found, ask) else Wait(_too_large(ask, found), notable=True, hopeless=True)
    if ask.cards and not any(worker.cards for worker in workers):
        problems = "".join(f" ({w.name}: {w.problem})" for w in workers if w.problem)
        reason = f"needs a GPU, and no worker has one{problems}; gpus=0 runs on the CPU"
    else:
        reason = f"no worker{' with a GPU' * bool(ask.cards)} has {assignments(dict(ask.run.where))}"
    return Wait(reason, notable=True, hopeless=True)


def blocked(ask: Ask, obstacles: dict[Seat, Obstacle | None], starved: bool) -> Wait:
    """A run is `starved` if none of its trials is running."""
    possible = [seat for seat, obstacle in obstacles.items() if not obstacle or obstacle.kind < Kind.NEVER]
    named = sorted({obstacle for obstacle in obstacles.values() if obstacle and obstacle.reason})
    reasons = [obstacle.reason for obstacle in reversed(named)]
    if len(reasons) > REASONS_SHOWN:
        reasons[REASONS_SHOWN:] = [f"and {len(reasons) - REASONS_SHOWN} more"]
    if busy := [seat for seat, obstacle in obstacles.items() if obstacle and not obstacle.reason]:
        slots = sum(len(seat.tenants) for seat in busy)
        what = count(len(busy), "GPU") if ask.cards else count(slots, "CPU slot")
        studies = sorted({tenant.run.study_name for seat in busy for tenant in seat.tenants})
        reasons.append(f"{what} busy with {', '.join(map(repr, studies[:REASONS_SHOWN]))}")
    if ask.processes > 1:
        reasons.insert(0, f"needs {_request(ask)} free at once")
    elif ask.cards > 1:
        reasons.insert(0, f"needs {ask.cards} free GPUs on one host")
    notable = starved or any(not obstacle.routine for obstacle in named)
    return Wait("; ".join(reasons), notable, hopeless=not arrangements(possible, ask))


def _request(ask: Ask) -> str:
    return count(ask.cards * ask.processes, "GPU") if ask.cards else count(ask.processes, "CPU slot")


def _too_large(ask: Ask, found: list[Seat]) -> str:
    sizes = Counter[str]()
    for seat in found:
        sizes[seat.worker.id] += 1 if seat.card else fit.cpu_slots(seat.worker, ask.run)
    if ask.processes == 1:
        return f"needs {ask.cards} GPUs on one host; the largest worker has {max(sizes.values())}"
    together = f", {ask.cards} on one host for each process" if ask.cards > 1 else ""
    return f"needs {_request(ask)}{together}; the workers have {' + '.join(map(str, sizes.values()))}"
