"""Whether one trial fits on one GPU, or on a worker's CPU slots, and if not, why not."""

import enum
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tunequeue.model import Card, Gpus, Need, Run, Usage, Worker
from tunequeue.policy.packing import Evidence
from tunequeue.util.text import count, gib

_ROUNDING = 1e-6
_LEAST_MIB = 256  # a process that uses CUDA holds about this much before its first tensor


class Kind(enum.IntEnum):
    FULL = 0  # our own trials are in the way
    TURN = 1  # another pool's are, and it will take turns
    OUTSIDE = 2  # someone else must act
    NEVER = 3


class Obstacle(NamedTuple):
    kind: Kind
    reason: str
    routine: bool = False  # no news: the pool is simply in use


_BUSY = Obstacle(Kind.FULL, "", routine=True)


@dataclass(eq=False)
class Tenant:
    """An attempt on a seat, or one that is about to be."""

    run: Run
    share: float
    attempt: str = ""
    saves: bool = False
    usage: Usage = field(default_factory=Usage)


@dataclass(eq=False)
class Seat:
    worker: Worker
    card: Card | None
    drained: bool = False
    tenants: list[Tenant] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"GPU {self.card.label} of {self.worker.name}" if self.card else f"the CPU of {self.worker.name}"

    @property
    def load(self) -> float:
        return sum(tenant.share for tenant in self.tenants) / (1 if self.card else self.worker.cpu_slots or 1)


@dataclass
class Ask:
    """What one trial of a run needs."""

    run: Run
    gpus: Gpus | None  # None: packed by `gpu_memory`
    evidence: Evidence
    need: Need = field(default_factory=Need)
    number: int | None = None

    @property
    def processes(self) -> int:
        return self.run.processes

    @cached_property
    def cards(self) -> int:
        """For each process."""
        return math.ceil(self.gpus / self.processes) if isinstance(self.gpus, int | float) else 1

    @cached_property
    def whole(self) -> bool:
        return self.cards > 0 and (self.need.alone or (isinstance(self.gpus, int | float) and self.gpus >= 1))

    def share_of(self, card: Card | None, usage: Usage | None = None) -> float:
        """Shares are parts of the memory that others, such as a desktop, have left."""
        if card is None or self.whole:
            return 1
        usable = max(card.memory_mib - card.foreign_mib, 1)
        if self.gpus == "auto":
            measured = self.evidence.gpu_mib(usage)
            share = 1.0 if measured is None else measured / usable
        else:
            share = self.gpus or 0
        return min(max(share, max(self.run.gpu_memory_mib, _LEAST_MIB) / usable), 1)


def cpu_slots(worker: Worker, run: Run) -> int:
    return max(worker.cpu_slots, (run.n_jobs or 1) * run.processes) if worker.elastic else worker.cpu_slots


def _is_model(wanted: str, model: str) -> bool:
    """By whole words, so that "A100" is an "NVIDIA A100-SXM4" and "A10" is not."""
    return re.search(rf"(?<![a-z0-9]){re.escape(wanted.lower())}(?![a-z0-9])", model.lower()) is not None


def has_labels(seat: Seat, where: dict[str, str]) -> bool:
    labels = {"host": seat.worker.host, **seat.worker.labels}
    cards = [seat.card] if seat.card else seat.worker.cards
    return all(
        labels.get(name) == wanted or (name == "gpu" and any(_is_model(wanted, card.model) for card in cards))
        for name, wanted in where.items()
    )


def standing_obstacle(seat: Seat, ask: Ask) -> Obstacle | None:
    """What keeps the trial off this seat however few of our trials are on it."""
    worker, card, run = seat.worker, seat.card, ask.run
    if worker.python != run.python:
        return Obstacle(Kind.NEVER, f"{worker.name} has Python {worker.python}, and the run {run.python}")
    if decline := worker.declined.get(run.id):
        return Obstacle(Kind.NEVER, f"{worker.name} declined the run: {decline.reason}")
    if card is None:
        if not cpu_slots(worker, run):
            return Obstacle(Kind.NEVER, f"{worker.name} has no CPU slots (--cpu-slots 0)")
    elif card.fault:
        return Obstacle(Kind.NEVER, f"{seat.name} is set aside: {card.fault}")
    elif card.memory_mib < run.gpu_memory_mib:
        return Obstacle(Kind.NEVER, f"needs {gib(run.gpu_memory_mib)}; {seat.name} has {gib(card.memory_mib)}")
    elif card.mig and ask.cards * ask.processes > 1:
        return Obstacle(Kind.NEVER, f"{seat.name} is a MIG device, and a trial can use only one of those")
    return idle_obstacle(seat) or _crowded_out(seat, ask)


def idle_obstacle(seat: Seat) -> Obstacle | None:
    """What keeps every trial off a sound seat."""
    worker, card = seat.worker, seat.card
    if worker.leaving:
        return Obstacle(Kind.OUTSIDE, f"{worker.name} is shutting down")
    if seat.drained:
        return Obstacle(Kind.OUTSIDE, f"{seat.name} is drained; `tunequeue undrain` brings it back")
    if card and card.away:
        return Obstacle(Kind.TURN, f"{seat.name} is taking turns with another tunequeue pool on its host")
    if card and card.neighbour and card.exclusive:
        return Obstacle(Kind.OUTSIDE, f"{seat.name} is in exclusive use by {card.neighbour}")
    if card and card.neighbour and not worker.use_active_gpu:
        advice = "set TUNEQUEUE_USE_ACTIVE_GPU=1" if worker.owner else "pass --use-active-gpu"
        return Obstacle(Kind.OUTSIDE, f"{seat.name} is in use by {card.neighbour}; {advice} to share it")
    return None


def _crowded_out(seat: Seat, ask: Ask) -> Obstacle | None:
    needed = ask.run.gpu_memory_mib
    if seat.card and (left := seat.card.memory_mib - seat.card.foreign_mib) < needed:
        return Obstacle(Kind.OUTSIDE, f"needs {gib(needed)}; other programs leave {gib(left)} of {seat.name}")
    return None


def fullness(seat: Seat, tenants: list[Tenant], ask: Ask, on_host: list[Tenant]) -> Obstacle | None:
    """What keeps the trial from joining `tenants` on the seat. `on_host` are all the worker's tenants."""
    card, present = seat.card, len(tenants)
    if card is None:
        return _BUSY if present >= cpu_slots(seat.worker, ask.run) else None
    if not tenants:
        return None
    if ask.gpus == "auto" and not ask.whole and not ask.evidence.measured:
        return Obstacle(Kind.FULL, "measuring the first trials before it packs more", routine=True)
    if sum(tenant.share for tenant in tenants) + ask.share_of(card) > 1 + _ROUNDING:
        return _BUSY
    if card.exclusive:
        return Obstacle(Kind.FULL, f"{seat.name} is in exclusive-process mode, and so runs one trial at a time")
    if (ceiling := seat.worker.max_trials_per_gpu) is not None and present >= ceiling:
        return Obstacle(Kind.FULL, f"{seat.worker.name} allows {count(ceiling, 'trial')} on a GPU")
    if ask.gpus == "auto" and (reason := _packing_limit(seat, card, present, ask, on_host)):
        return Obstacle(Kind.FULL, reason, routine=True)
    return None


def _packing_limit(seat: Seat, card: Card, present: int, ask: Ask, on_host: list[Tenant]) -> str:
    worker = seat.worker
    if present > ask.evidence.measured:
        return "measuring more trials before it packs more"
    if ask.run.crowd_limit is not None and present >= ask.run.crowd_limit:
        return f"keeps to {count(ask.run.crowd_limit, 'trial')} on a GPU since one ran out of memory"
    if present >= card.room_for:
        return f"{seat.name} is saturated, or its latest trial is still starting"
    cores = max(worker.cores, worker.cpu_slots)
    if sum(tenant.run.cpus or 1 for tenant in on_host) + (ask.run.cpus or 1) > cores:
        return f"all {count(cores, 'core')} of {worker.name} are in use"
    still_to_grow = sum(max(ask.evidence.ram_mib - t.usage.ram_mib, 0) for t in on_host if not t.usage.warm)
    if worker.ram_free_mib - still_to_grow < ask.evidence.ram_mib:
        return f"{worker.name} has too little RAM for another trial"
    return ""


def threads(seat: Seat, ask: Ask) -> int:
    """The worker's cores, shared out among as many such processes as it could run at once."""
    worker = seat.worker
    if seat.card is None:
        at_once = cpu_slots(worker, ask.run)
    else:
        on_card = int((1 + _ROUNDING) / ask.share_of(seat.card))
        at_once = len(worker.cards) * min(on_card, worker.max_trials_per_gpu or on_card) // ask.cards
    return ask.run.cpus or max(worker.cores // min(at_once, (ask.run.n_jobs or at_once) * ask.processes), 1)
