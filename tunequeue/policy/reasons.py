"""Words for why a trial has not been placed."""

from collections import Counter
from typing import NamedTuple

from tunequeue.model import Worker
from tunequeue.policy import fit
from tunequeue.policy.fit import Device, Obstacle, Request, Severity
from tunequeue.policy.gangs import arrangements
from tunequeue.util.text import assignments, count

REASONS_SHOWN = 4


class Reason(NamedTuple):
    reason: str
    notable: bool = False  # more than "the pool is busy with work"
    hopeless: bool = False  # no worker that is present could ever take the trial


def unmet(request: Request, workers: list[Worker], found: list[Device]) -> Reason | None:
    """Why the pool could not take the trial even if it were empty. `found` are the devices of the right kind."""
    if not workers and request.run.owner:
        return Reason("its worker is starting")
    if not workers:
        return Reason("no worker has joined; start one with `tunequeue worker --url URL`", notable=True)
    if found:
        return None if arrangements(found, request) else Reason(_too_large(request, found), notable=True, hopeless=True)
    if request.cards and not any(worker.cards for worker in workers):
        problems = "".join(f" ({w.name}: {w.problem})" for w in workers if w.problem)
        reason = f"needs a GPU, and no worker has one{problems}; gpus=0 runs on the CPU"
    else:
        reason = f"no worker{' with a GPU' * bool(request.cards)} has {assignments(dict(request.run.where))}"
    return Reason(reason, notable=True, hopeless=True)


def blocked(request: Request, obstacles: dict[Device, Obstacle | None], starved: bool) -> Reason:
    """A run is `starved` if none of its trials is running."""
    possible = [device for device, obstacle in obstacles.items() if not obstacle or obstacle.kind < Severity.NEVER]
    named = sorted({obstacle for obstacle in obstacles.values() if obstacle and obstacle.reason})
    reasons = [obstacle.reason for obstacle in reversed(named)]
    if len(reasons) > REASONS_SHOWN:
        reasons[REASONS_SHOWN:] = [f"and {len(reasons) - REASONS_SHOWN} more"]
    if busy := [device for device, obstacle in obstacles.items() if obstacle and not obstacle.reason]:
        slots = sum(len(device.allocations) for device in busy)
        what = count(len(busy), "GPU") if request.cards else count(slots, "CPU slot")
        studies = sorted({allocation.run.study_name for device in busy for allocation in device.allocations})
        reasons.append(f"{what} busy with {', '.join(map(repr, studies[:REASONS_SHOWN]))}")
    if request.processes > 1:
        reasons.insert(0, f"needs {_request(request)} free at once")
    elif request.cards > 1:
        reasons.insert(0, f"needs {request.cards} free GPUs on one host")
    notable = starved or any(not obstacle.routine for obstacle in named)
    return Reason("; ".join(reasons), notable, hopeless=not arrangements(possible, request))


def _request(request: Request) -> str:
    return count(request.cards * request.processes, "GPU") if request.cards else count(request.processes, "CPU slot")


def _too_large(request: Request, found: list[Device]) -> str:
    sizes = Counter[str]()
    for device in found:
        sizes[device.worker.id] += 1 if device.card else fit.cpu_slots(device.worker, request.run)
    if request.processes == 1:
        return f"needs {request.cards} GPUs on one host; the largest worker has {max(sizes.values())}"
    together = f", {request.cards} on one host for each process" if request.cards > 1 else ""
    return f"needs {_request(request)}{together}; the workers have {' + '.join(map(str, sizes.values()))}"
