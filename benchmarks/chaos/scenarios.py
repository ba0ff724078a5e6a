"""Whole runs, from an empty folder to a report."""

import contextlib
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from chaos import checker, plan, record, unfenced
from chaos.arena import Arena, send
from chaos.checker import Evidence, Violation
from chaos.faults import Injector
from chaos.witness import Witness, read_journal

WORKERS, SLOTS = 3, 4
FEWEST_TRIALS = 2 * WORKERS * SLOTS
_STALL_SECONDS = 90


class Report(NamedTuple):
    figures: dict[str, object]
    violations: list[Violation]
    evidence: Evidence


class _Stalled(Exception):
    pass


class _Contest:
    def __init__(self, arena: Arena, trials: int) -> None:
        self.arena, self._trials = arena, trials
        self.record = record.Reader(arena.folder / "record")
        self.witness = Witness(arena.client)
        self.injector = Injector(arena, self.witness)
        self._began = time.monotonic()

    def tend_until(self, condition: Callable[[], object], what: str) -> None:
        progress, since = 0, time.monotonic()
        while True:
            self.injector.thaw()
            self.arena.restart_the_dead()
            self.witness.look()
            if condition():
                return
            if len(self.witness.finished) > progress:
                progress, since = len(self.witness.finished), time.monotonic()
            if time.monotonic() - since > _STALL_SECONDS:
                raise _Stalled(f"no trial finished in {_STALL_SECONDS} s, while waiting for {what}")
            time.sleep(0.03)

    def play(self, script: Callable[[], None]) -> Report:
        try:
            script()
            self.arena.release()
            self.tend_until(lambda: self.arena.search_is_over and not self.injector.frozen, "the search to end")
            violations = [Violation("process left", process) for process in self.arena.leftovers()]
        except _Stalled as stall:
            violations = [Violation("stuck", str(stall))]
        violations += [Violation("process ended by itself", surprise) for surprise in self.arena.surprises]
        journal = read_journal(self.arena.client)
        evidence = Evidence(self._trials, journal, self.witness.entries, self.record.events(), self.injector.blows)
        violations += checker.check(evidence)
        figures = _figures(evidence) | {"seconds": round(time.monotonic() - self._began), "violations": len(violations)}
        return Report(figures, violations, evidence)


@contextlib.contextmanager
def _contest(folder: Path, fenced: bool, workers: int, slots: int, trials: int, held: int) -> Iterator[_Contest]:
    with contextlib.closing(Arena(folder, None if fenced else unfenced.make_copy(folder))) as arena:
        arena.open(workers, slots, trials, held)
        yield _Contest(arena, trials)


def _figures(evidence: Evidence) -> dict[str, object]:
    events = Counter(event["event"] for event in evidence.events)
    return {
        "trials": len(evidence.trials),
        "states": dict(Counter(trial.state.name for trial in evidence.trials)),
        "attempts": events["began"],
        "resumed_from_a_checkpoint": sum(e["event"] == "loaded" and bool(e["state"]) for e in evidence.events),
        "acknowledged_saves": events["saved"],
        "trials_open_during_a_cut": len(evidence.unsettled),
        "faults": len(evidence.blows),
        "faults_by_kind": dict(Counter(f"{blow.action} {blow.target}" for blow in evidence.blows).most_common()),
    }


def random_faults(folder: Path, seed: int, trials: int, faults: int, fenced: bool = True) -> Report:
    """Faults are paced by the search's progress, so that a slow machine meets the same ones at the same points."""
    held = WORKERS * SLOTS
    pending = plan.draw(seed, faults, first_due=1, last_due=trials - held)

    def inject_those_due() -> bool:
        for fault in [fault for fault in pending if fault.due <= contest.witness.created]:
            if contest.injector.inject(fault):
                pending.remove(fault)
                break
        return not pending or contest.arena.search_is_over

    with _contest(folder, fenced, WORKERS, SLOTS, trials, held) as contest:
        return contest.play(lambda: contest.tend_until(inject_those_due, "a fault's victim"))


def stale_writer(folder: Path, fenced: bool) -> Report:
    """One trial. Its worker is frozen until a second attempt has taken over; then the first goes on writing."""

    def noted(event: str, attempt: int) -> list[dict]:
        return [e for e in contest.record.events() if (e["event"], e["attempt"]) == (event, attempt)]

    def script() -> None:
        contest.tend_until(lambda: noted("saved", 1), "the first attempt's save")
        first = psutil.Process(noted("saved", 1)[0]["pid"])
        worker = first.parent().parent()
        send(worker, signal.SIGSTOP)
        contest.tend_until(lambda: noted("loaded", 2), "the second attempt")
        contest.arena.release(attempt=1)
        contest.tend_until(lambda: not first.is_running(), "the first attempt's end")
        send(worker, signal.SIGCONT)

    with _contest(folder, fenced, workers=2, slots=1, trials=1, held=1) as contest:
        return contest.play(script)
