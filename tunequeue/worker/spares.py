"""A run's spare processes on this worker, which load its code while other trials train."""

import functools
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from tunequeue.forkserver import protocol
from tunequeue.forkserver.handle import ForkServerHandle, TrialProcess
from tunequeue.policy import spares
from tunequeue.worker import host

_KEEP_SECONDS = 10  # after the last attempt in their kind of slot
_SLOW_SECONDS = 0.5  # a quicker load is cheap to repeat, and not worth a note
_SMALL_MIB = 32  # for so little, the free RAM is not looked up
_NEWEST_WEIGHT = 0.5


class Slot(NamedTuple):
    """All of an assignment that code can see while it loads. A spare serves only where this is the same."""

    gpu_names: tuple[str, ...]
    memory_fraction: float
    threads: int
    rank: int | None

    @classmethod
    def of(cls, assignment: protocol.Assignment) -> "Slot":
        attempt = assignment.attempt
        rank = attempt.rank.index if attempt.rank else None
        return cls(tuple(assignment.gpu_names), assignment.memory_fraction, attempt.threads, rank)


@dataclass
class _Stock:
    waiting: list[TrialProcess] = field(default_factory=list)  # the oldest first
    slots: int = 0  # the most that have been in use at once
    used: float = field(default_factory=time.monotonic)


class Spares:
    """There are none until an ordinary start has shown what loading costs, and that it leaves the GPU alone."""

    def __init__(self, server: ForkServerHandle) -> None:
        run = server.spec.run
        switch = run.env.get(protocol.WARM_START, os.environ.get(protocol.WARM_START))
        self._server, self._enabled = server, switch != "0" and not run.reuse_process
        self._stocks: dict[Slot, _Stock] = {}
        self._cost: spares.LoadCost | None = None
        self._trial_seconds: float | None = None
        self.note = ""  # why trials wait for their code, if they do for long

    @property
    def wants_measure(self) -> bool:
        return self._enabled and self._cost is None

    def take(self, slot: Slot) -> TrialProcess | None:
        waiting = self._stock(slot).waiting
        return waiting.pop(0) if waiting else None

    def _stock(self, slot: Slot) -> _Stock:
        stock = self._stocks.setdefault(slot, _Stock())
        stock.waiting, stock.used = [spare for spare in stock.waiting if not spare.gone.is_set()], time.monotonic()
        return stock

    def refill(self, assignment: protocol.Assignment, gpus: list[str], in_use: int, trials_left: int) -> None:
        """Fork spares for the `in_use` slots that are like the assignment's. `gpus` are as for any fork."""
        if not (self._enabled and self._cost) or self._server.closing:
            return
        stock, cost = self._stock(Slot.of(assignment)), self._cost
        stock.slots = max(stock.slots, in_use)
        wanted = stock.slots * spares.for_each_slot(cost, self._trial_seconds, assignment.attempt.threads)
        while len(stock.waiting) > trials_left:
            stock.waiting.pop().kill()
        while len(stock.waiting) < min(wanted, trials_left) and self._has_ram(cost):
            spare = self._server.fork(gpus)
            spare.on_message = functools.partial(self.hear, spare)
            spare.assign(msgspec.structs.replace(assignment, ahead=True, measure=False))
            stock.waiting.append(spare)

    def _has_ram(self, cost: spares.LoadCost) -> bool:
        present = sum(len(stock.waiting) for stock in self._stocks.values())
        fits = cost.mib <= _SMALL_MIB or spares.fits_in_ram(cost, present, host.free_ram_mib())
        if not fits:
            self._say_why(f"there is too little RAM to keep another {cost.mib:,} MiB loaded ahead")
        return fits

    def hear(self, process: TrialProcess, message: protocol.Message) -> None:
        """What a process says before it has a trial, be it a spare or not."""
        match message:
            case protocol.Loading(what):
                process.loading = what
            case protocol.Loaded(cpu_seconds, mib):
                seconds, known = time.monotonic() - process.born, self._cost
                if not known or seconds < known.seconds:  # the first load may have read a cold disk
                    self._cost = spares.LoadCost(seconds, cpu_seconds, known.mib if known else mib)
            case protocol.NotAhead(reason):
                self._enabled = False
                self._say_why(reason)
                self.dismiss()

    def _say_why(self, reason: str) -> None:
        if self._cost and self._cost.seconds > _SLOW_SECONDS:
            worker, seconds = self._server.spec.worker, self._cost.seconds
            note = f"On {worker}, each trial waits about {seconds:.1f} s for its code to load, as {reason}."
            self.note = self.note or note

    def trial_ended(self, seconds: float, has_new_imports: bool) -> None:
        before = seconds if self._trial_seconds is None else self._trial_seconds
        self._trial_seconds = _NEWEST_WEIGHT * seconds + (1 - _NEWEST_WEIGHT) * before
        if has_new_imports and self._cost and self._cost.seconds < _SLOW_SECONDS:
            self.dismiss()  # their fork server is about to have more than they have

    def tidy(self, in_use: Collection[Slot]) -> None:
        for slot, stock in list(self._stocks.items()):
            if slot in in_use:
                stock.used = time.monotonic()
            elif time.monotonic() - stock.used > _KEEP_SECONDS:
                self._dismiss(slot)

    def dismiss(self) -> None:
        for slot in list(self._stocks):
            self._dismiss(slot)

    def _dismiss(self, slot: Slot) -> None:
        for spare in self._stocks.pop(slot).waiting:
            spare.kill()  # and not a clean exit, whose hooks would be seen
