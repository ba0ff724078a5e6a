"""Doing the harm, and keeping account of it."""

import re
import signal
import time
from typing import NamedTuple

import psutil

from chaos.arena import Arena, Service, send
from chaos.plan import Fault
from chaos.witness import Witness
from tunequeue.optuna_ext.entries import Op
from tunequeue.util import processes

_TAIL_SECONDS = 0.3  # the most that a cut takes back
_HEAD_START = 0.3  # for a lost host's trials over their worker, which would end them before they could write


class Blow(NamedTuple):
    """A fault that has landed."""

    action: str
    target: str
    start: float
    end: float
    pids: tuple[int, ...] = ()
    unsettled: frozenset[int] = frozenset()  # by a cut: the trials whose writes it may have taken back


def _as_processes(pids: set[int]) -> list[psutil.Process]:
    found = []
    for pid in sorted(pids):
        try:
            found.append(psutil.Process(pid))
        except psutil.NoSuchProcess:
            continue
    return found


def _children(parents: list[psutil.Process]) -> list[psutil.Process]:
    return _as_processes({pid for parent in parents for pid in processes.children(parent.pid)})


def _is_python(process: psutil.Process) -> bool:
    """As opposed to a trial's detached child, which a fork server or worker has adopted."""
    try:
        return any("tunequeue" in word for word in process.cmdline())
    except psutil.NoSuchProcess:
        return False


def _without_open_transaction(kept: bytes) -> int:
    """The length that `redis-check-aof --fix` would leave.

    Left to itself, Redis 7.0 keeps the first half of a torn script in its file, and applies that half at the
    restart after next. No client can guard against that, so it is a limit of the promise and not tested here.
    """
    begun = kept.rfind(b"*1\r\n$5\r\nMULTI\r\n")
    return begun if begun > kept.rfind(b"*1\r\n$4\r\nEXEC\r\n") else len(kept)


class Injector:
    def __init__(self, arena: Arena, witness: Witness) -> None:
        self._arena, self._witness = arena, witness
        self.blows: list[Blow] = []
        self.frozen: dict[psutil.Process, float] = {}  # until when

    def inject(self, fault: Fault) -> bool:
        """False if it has no victim just now."""
        action, target = fault.kind.action, fault.kind.target
        if target == "redis":
            self._strike_redis(fault)
            return True
        candidates = [process for process in self._candidates(target) if process not in self.frozen]
        if not candidates:
            return False
        victim, start = candidates[int(fault.pick * len(candidates))], time.time()
        which = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM}.get(action, signal.SIGSTOP)
        below = _as_processes(processes.tree(victim.pid) - {victim.pid}) if target == "host" else []
        services = self._services(target)  # before the blow, after which the victim is no longer among them
        if not send(victim, which):
            return False
        for process in below:
            send(process, which)
        if which == signal.SIGSTOP:
            self.frozen |= dict.fromkeys(below, start + fault.seconds - _HEAD_START) | {victim: start + fault.seconds}
        else:
            for service in services:
                service.struck |= service.process == victim
        self.blows.append(Blow(action, target, start, time.time() + fault.seconds, (victim.pid,)))
        return True

    def thaw(self) -> None:
        for process, until in list(self.frozen.items()):
            if time.time() >= until:
                send(process, signal.SIGCONT)
                del self.frozen[process]

    def _services(self, target: str) -> list[Service]:
        services = [self._arena.caller] if target == "caller" else self._arena.workers
        return [service for service in services if service.running and not service.struck]

    def _candidates(self, target: str) -> list[psutil.Process]:
        found = [service.process for service in self._services(target)]
        for _ in range({"fork server": 1, "trial": 2}.get(target, 0)):
            found = list(filter(_is_python, _children(found)))
        return found

    def _pass(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.thaw()
            time.sleep(0.01)

    def _strike_redis(self, fault: Fault) -> None:
        server, action, start = self._arena.redis, fault.kind.action, time.time()
        unsettled: frozenset[int] = frozenset()
        if action in ("freeze", "suspend"):
            send(server.process, signal.SIGSTOP)
            self._pass(fault.seconds)
            send(server.process, signal.SIGCONT)
        else:
            self._witness.look()
            if action == "cut":
                unsettled = self._kill_and_cut(fault.pick)
            else:
                self._kill_redis()
            self._pass(fault.seconds)
            server.start()
            self._arena.await_redis()
        self.blows.append(Blow(action, "redis", start, time.time(), unsettled=unsettled))

    def _kill_redis(self) -> None:
        self._arena.redis.popen.kill()
        self._arena.redis.popen.wait()

    def _kill_and_cut(self, where: float) -> frozenset[int]:
        """Cuts only what the witness has not seen, so all that it has seen must still survive."""
        file = self._arena.append_only_file
        seen = file.stat().st_size
        self._pass(_TAIL_SECONDS)
        self._kill_redis()
        written = file.read_bytes()
        with file.open("r+b") as opened:
            opened.truncate(_without_open_transaction(written[: seen + int(where * (len(written) - seen))]))
        created = len(re.findall(rb'\{"op_code":%d,' % Op.CREATE_TRIAL, written))
        return frozenset(range(created)) - self._witness.finished
