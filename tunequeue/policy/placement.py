"""Which trials start where, which give way, and why the rest wait.

The dispatcher acts on the plan, and `status` prints the same plan's reasons.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tunequeue.model import Gpus, Need, Pool, Run, Usage
from tunequeue.policy import fit, reasons
from tunequeue.policy.demand import demand, left_of_total, promised, serves
from tunequeue.policy.fit import Ask, Kind, Obstacle, Seat, Tenant
from tunequeue.policy.gangs import arrangements
from tunequeue.policy.packing import Evidence
from tunequeue.policy.reasons import Wait
from tunequeue.util.text import assignments

_MOST_STARTS = 32  # each looks at every seat, and a round must end well within the dispatcher's lease


class Start(NamedTuple):
    """One process. A gang's ranks follow each other."""

    run: str
    worker: str
    cards: list[str]
    share: float
    threads: int
    gpus: Gpus | None  # the run's request, with its default decided
    number: int | None
    need: Need
    rank: int = 0


@dataclass
class Plan:
    starts: list[Start] = field(default_factory=list)
    vacate: set[str] = field(default_factory=set)  # attempts that give up their slots at their next save
    waits: dict[str, Wait] = field(default_factory=dict)  # by run
    idle: dict[tuple[str, str], str] = field(default_factory=dict)  # by worker and card
    partial: bool = False  # more can start in the next round


class _Options(NamedTuple):
    obstacles: dict[Seat, Obstacle | None]
    roomy: list[Seat]


@dataclass(eq=False)
class _Line:
    """A run's trials that have yet to be placed."""

    run: Run
    template: Ask
    resumed: list[int] = field(default_factory=list)
    fresh: int = 0
    held: float = 0  # GPUs, or CPU slots
    served: float = 0
    options: _Options | None = None  # for `template`

    @property
    def place(self) -> tuple[int, bool, float, float]:
        """A trial that needs a card to itself goes before its equals, who would keep refilling the card."""
        alone = bool(self.resumed) and self.run.waiting[self.resumed[0]].alone
        return -self.run.priority, not alone, round(self.held, 6), self.served


class _Reservation(NamedTuple):
    line: _Line
    ask: Ask
    size: float


def plan(pool: Pool, explain: bool = True) -> Plan:
    return _Planner(pool).plan(explain)


def _free_slots(seat: Seat, ask: Ask) -> int:
    return fit.cpu_slots(seat.worker, ask.run) - len(seat.tenants)


class _Planner:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._plan = Plan()
        self._under_way = promised(pool)
        self._hosts = {
            worker.id: [
                Seat(worker, card, worker.name in pool.drained or f"{worker.name}:{label}" in pool.drained)
                for card, label in [(None, ""), *((card, card.label) for card in worker.cards)]
            ]
            for worker in pool.workers
            if worker.id not in pool.expired
        }
        self._seats = [seat for host in self._hosts.values() for seat in host]
        self._reserved: dict[Seat, _Reservation] = {}
        self._after_vacating: dict[Seat, list[Tenant]] = {}
        self._usage = {id: usage for worker in pool.workers for id, usage in worker.usage.items()}
        self._lines = {run.id: self._line(run) for run in pool.runs}
        self._seat_attempts()

    def _line(self, run: Run) -> _Line:
        running = [self._usage[a.id] for a in self._pool.attempts if a.run == run.id and a.id in self._usage]
        gpus = run.gpus
        if gpus is None and not run.gpu_memory_mib:
            sound = (s for s in self._seats if s.card and not s.card.fault and serves(s.worker, run))
            gpus = float(run.processes) if any(fit.has_labels(seat, run.where) for seat in sound) else 0.0
        wanted = demand(run, self._pool, self._under_way[run.study])
        self._plan.waits[run.id] = Wait(wanted.reason, wanted.notable)
        resumed = sorted(wanted.resumed, key=lambda number: not run.waiting[number].alone)
        return _Line(run, Ask(run, gpus, Evidence(run, running)), resumed, wanted.fresh, 0, run.served)

    def _seat_attempts(self) -> None:
        by_place = {(seat.worker.id, seat.card.uuid if seat.card else ""): seat for seat in self._seats}
        for attempt in self._pool.attempts:
            line, usage = self._lines[attempt.run], self._usage.get(attempt.id) or Usage()
            owner = attempt.rank.gang if attempt.rank else attempt.id  # only rank 0 saves, so only it can give way
            for card in attempt.cards or [""]:
                if seat := by_place.get((attempt.worker, card)):
                    measured = line.run.gpus == "auto" and not attempt.need.alone
                    share = line.template.share_of(seat.card, usage) if measured else attempt.share
                    seat.tenants.append(Tenant(line.run, share, owner, attempt.saves, usage))
                    line.held += share
                    if seat.drained or seat.worker.leaving or line.run.paused:
                        self._plan.vacate.add(owner)

    def plan(self, explain: bool) -> Plan:
        explained = set() if explain else set(self._lines)
        while lines := [line for line in self._lines.values() if line.resumed or self._has_fresh(line)]:
            if len(self._plan.starts) >= _MOST_STARTS:
                self._plan.waits |= {line.run.id: Wait("its trials are being started") for line in lines}
                self._plan.partial = True
                break
            line = min(lines, key=lambda line: line.place)
            if (ask := self._next_ask(line)) is line.template:
                line.options = self._options(ask, line.options)
            obstacles, roomy = line.options if line.options and ask is line.template else self._options(ask)
            usable = [seat for seat in roomy if not self._is_kept(seat, line)]
            if chosen := self._choose(usable, ask, tight=any(other.template.whole for other in lines)):
                self._start(line, ask, chosen)
                continue
            making_room = self._make_room(line, ask, [seat for seat, obstacle in obstacles.items() if not obstacle])
            if line.run.id not in explained:
                explained.add(line.run.id)
                self._plan.waits[line.run.id] = self._explain(line, ask, obstacles, making_room)
            if not making_room:
                if ask.number is None:
                    line.fresh = 0
                if explain or len(lines) > 1 or line.resumed or line.fresh:  # else nobody is left to hear of it
                    self._reserve(line, ask, obstacles)
        if explain:
            self._explain_idle()
        return self._plan

    def _has_fresh(self, line: _Line) -> bool:
        return line.fresh > 0 and left_of_total(line.run, self._under_way[line.run.study]) > 0

    def _next_ask(self, line: _Line) -> Ask:
        if not line.resumed:
            line.fresh -= 1
            return line.template
        number = line.resumed.pop(0)
        return Ask(line.run, line.template.gpus, line.template.evidence, line.run.waiting[number], number)

    def _options(self, ask: Ask, earlier: _Options | None = None) -> _Options:
        """Within a plan seats only fill up, so only those that had room for the same ask need another look."""
        obstacles = earlier.obstacles if earlier else self._obstacles(ask)
        candidates = earlier.roomy if earlier else [seat for seat, obstacle in obstacles.items() if not obstacle]
        return _Options(obstacles, [seat for seat in candidates if not self._fullness(seat, seat.tenants, ask)])

    def _obstacles(self, ask: Ask) -> dict[Seat, Obstacle | None]:
        """The seats of the right kind and labels, each with what stands in the way."""
        found = {
            seat: fit.standing_obstacle(seat, ask)
            for seat in self._seats
            if (seat.card is None) == (ask.cards == 0)
            and serves(seat.worker, ask.run)
            and fit.has_labels(seat, ask.run.where)
        }
        # What a trial has learnt narrows its choice only while the pool can meet it.
        wishes: list[Callable[[Seat], bool]] = []
        if ask.need.more_than_mib:
            wishes.append(lambda seat: not seat.card or seat.card.memory_mib > ask.need.more_than_mib)
        if ask.need.alone:
            wishes.append(lambda seat: not (seat.card and seat.card.neighbour))
        if ask.need.folder:
            wishes.append(lambda seat: ask.run.id not in seat.worker.blind_to)
        for wish in wishes:
            narrowed = {seat: obstacle for seat, obstacle in found.items() if wish(seat)}
            if arrangements(self._within_reach(narrowed), ask):
                found = narrowed
        return found

    @staticmethod
    def _within_reach(obstacles: dict[Seat, Obstacle | None]) -> list[Seat]:
        return [seat for seat, obstacle in obstacles.items() if not obstacle or obstacle.kind <= Kind.TURN]

    def _fullness(self, seat: Seat, tenants: list[Tenant], ask: Ask) -> Obstacle | None:
        packing = ask.gpus == "auto" and tenants
        others = [t for s in self._hosts[seat.worker.id] if s is not seat for t in s.tenants] if packing else []
        return fit.fullness(seat, tenants, ask, others + tenants)

    def _blocked(self, seat: Seat, line: _Line, ask: Ask) -> Obstacle | None:
        if full := self._fullness(seat, seat.tenants, ask):
            return full
        return Obstacle(Kind.FULL, self._kept_for(seat)) if self._is_kept(seat, line) else None

    def _is_kept(self, seat: Seat, line: _Line) -> bool:
        if not (kept := self._reserved.get(seat)):
            return False
        claimant = kept.line
        if claimant is line or claimant.run.priority != line.run.priority or kept.ask.need.alone:
            return True
        # The claimant has to wait for a trial that this run is starting there, so others may start with it.
        tenants = (tenant for place, other in self._reserved.items() if other is kept for tenant in place.tenants)
        if any(tenant.run is line.run and not tenant.attempt for tenant in tenants):
            return False
        # Draining a card is a waste when its claimant would then hold more than the run that gave way.
        return not claimant.held or claimant.held + kept.size <= line.held

    def _kept_for(self, seat: Seat) -> str:
        return f"{seat.name} is kept for a waiting trial of {self._reserved[seat].line.run.study_name!r}"

    def _choose(self, usable: list[Seat], ask: Ask, tight: bool) -> list[Seat]:
        """Spread out, unless a run of whole-GPU trials is waiting: then leave cards empty for it."""
        sign = -1 if tight and ask.cards else 1

        def preference(seat: Seat) -> tuple[bool, float, int]:
            card = seat.card
            return bool(card and card.neighbour), sign * seat.load, -card.memory_mib if card else 0

        return next(iter(arrangements(sorted(usable, key=preference), ask, lambda s: _free_slots(s, ask))), [])

    def _start(self, line: _Line, ask: Ask, chosen: list[Seat]) -> None:
        share, each = ask.share_of(chosen[0].card), len(chosen) // ask.processes
        chosen = sorted(chosen, key=lambda seat: ask.run.id in seat.worker.blind_to)  # rank 0 saves and loads
        for rank in range(ask.processes):
            own = chosen[rank * each : (rank + 1) * each]
            cards, threads = [seat.card.uuid for seat in own if seat.card], fit.threads(own[0], ask)
            self._plan.starts.append(
                Start(line.run.id, own[0].worker.id, cards, share, threads, ask.gpus, ask.number, ask.need, rank)
            )
        for seat in chosen:
            seat.tenants.append(Tenant(line.run, share))
        line.held += share * len(chosen)
        line.served = self._pool.now + len(self._plan.starts)
        self._under_way[line.run.study] += ask.number is None

    def _make_room(self, line: _Line, ask: Ask, open_seats: list[Seat]) -> bool:
        """Ask trials of lower priority to leave at their next save, if that would make room."""
        if all(other.run.priority >= ask.run.priority for other in self._lines.values()):
            return False
        options = {}
        for seat in open_seats:
            if seat not in self._reserved or seat in self._after_vacating:
                leaving = self._who_leaves(seat, ask)
                if leaving is not None:
                    options[seat] = leaving

        def cost(*chosen: Seat) -> tuple[int, float, int]:
            leaving = [tenant for seat in chosen for tenant in options[seat]]
            asked = [tenant for tenant in leaving if tenant.attempt not in self._plan.vacate]
            priority = max((tenant.run.priority for tenant in asked), default=-math.inf)
            return sum(not tenant.saves for tenant in leaving), priority, len(asked)

        def room(seat: Seat) -> int:
            staying = self._after_vacating.get(seat, seat.tenants)
            return fit.cpu_slots(seat.worker, ask.run) - sum(t.run.priority >= ask.run.priority for t in staying)

        def needs_room(seat: Seat, way: list[Seat]) -> bool:
            crowded = not seat.card and way.count(seat) > _free_slots(seat, ask)
            return bool(options[seat]) or seat in self._after_vacating or crowded

        ways = arrangements(sorted(options, key=cost), ask, room)
        ways = [way for way in ways if any(needs_room(seat, way) for seat in way)]
        if not ways:
            return False
        for seat in min(ways, key=lambda way: cost(*way)):
            leaving = self._who_leaves(seat, ask) or []  # anew, as a CPU may come more than once
            staying = [t for t in self._after_vacating.get(seat, seat.tenants) if t not in leaving]
            self._after_vacating[seat] = [*staying, Tenant(line.run, ask.share_of(seat.card))]
            self._plan.vacate.update(tenant.attempt for tenant in leaving)
            self._reserved[seat] = _Reservation(line, ask, math.inf)
            line.held += ask.share_of(seat.card)
        return True

    def _who_leaves(self, seat: Seat, ask: Ask) -> list[Tenant] | None:
        staying = list(self._after_vacating.get(seat, seat.tenants))
        lower = [tenant for tenant in staying if tenant.run.priority < ask.run.priority]
        lower.sort(key=lambda tenant: (not tenant.saves, tenant.run.priority, tenant.attempt))
        leaving: list[Tenant] = []
        while self._fullness(seat, staying, ask):
            if not lower:
                return None
            leaving.append(lower.pop(0))
            staying.remove(leaving[-1])
        return leaving

    def _reserve(self, line: _Line, ask: Ask, obstacles: dict[Seat, Obstacle | None]) -> None:
        """Keep the emptiest cards from filling up again, so that small trials cannot starve a large one."""
        free = [s for s in self._within_reach(obstacles) if (s.card or ask.processes > 1) and s not in self._reserved]
        ways = arrangements(sorted(free, key=lambda seat: seat.load), ask)
        if kept := min(ways, key=lambda way: sum(seat.load for seat in way), default=None):
            self._reserved |= dict.fromkeys(kept, _Reservation(line, ask, ask.share_of(kept[0].card) * len(kept)))

    def _explain(self, line: _Line, ask: Ask, found: dict[Seat, Obstacle | None], making_room: bool) -> Wait:
        workers = [host[0].worker for host in self._hosts.values() if serves(host[0].worker, line.run)]
        if wait := reasons.unmet(ask, workers, list(found)):
            return wait
        if making_room:
            return Wait("trials of lower priority will give way at their next save, or their end", notable=True)
        obstacles = {seat: obstacle or self._blocked(seat, line, ask) for seat, obstacle in found.items()}
        return reasons.blocked(ask, obstacles, starved=not line.held)

    def _explain_idle(self) -> None:
        for seat in self._seats:
            if seat.card and not seat.tenants:
                self._plan.idle[seat.worker.id, seat.card.uuid] = self._why_idle(seat)

    def _why_idle(self, seat: Seat) -> str:
        if seat.card and seat.card.fault:
            return f"set aside: {seat.card.fault}"
        if obstacle := fit.idle_obstacle(seat):
            return obstacle.reason
        if seat in self._reserved:
            return self._kept_for(seat)
        found = []
        for line in self._lines.values():
            if not serves(seat.worker, line.run):
                continue
            if not line.template.cards:
                reason = "runs on the CPU"
            elif not fit.has_labels(seat, line.run.where):
                reason = f"asks for {assignments(dict(line.run.where))}"
            else:
                obstacle = fit.standing_obstacle(seat, line.template)
                reason = (obstacle or self._plan.waits[line.run.id]).reason
            found.append(f"{line.run.study_name!r}: {reason}")
        return "; ".join(found[: reasons.REASONS_SHOWN]) or "no run needs it"
