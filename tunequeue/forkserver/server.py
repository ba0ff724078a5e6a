"""A run's template process: has its libraries imported and its journal read, and forks its trials."""

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import sys
import time
from typing import NoReturn

from tunequeue.forkserver.protocol import Ended, Exited, Forked, Order, Ready, Wire
from tunequeue.forkserver.warm_up import rehearse
from tunequeue.trial import context, endings, process, resources
from tunequeue.trial.runtime import Stage
from tunequeue.util import processes

_KILL_SECONDS = 10


class _Template:
    def __init__(self, stage: Stage, wire: Wire) -> None:
        self._stage, self._wire = stage, wire
        self._trials: set[int] = set()
        self._residents = processes.children(os.getpid())  # started by `setup`
        self._ended: list[Exited] = []
        self._ended_at = 0.0
        self._hazard = ""
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        with contextlib.suppress(Exception):  # `setup` may have made errors of warnings, say
            rehearse()
        self._settle()
        while True:
            ready, _, _ = select.select([self._wire.socket, self._signals], [], [], 0.002 if self._ended else None)
            if self._signals in ready:
                self._signals.recv(4096)
            self._reap()
            if self._wire.socket in ready:
                request, descriptors, _, _ = socket.recv_fds(self._wire.socket, 1, 2)
                if not request:
                    return
                self._learn()
                self._fork(*descriptors)

    def _settle(self) -> None:
        self._hazard = self._hazard or resources.fork_hazard()
        resources.thread_pools.cache_clear()
        resources.thread_pools()
        self._stage.keep_finalizers()
        self._wire.send(Ready(self._hazard))

    def _learn(self) -> None:
        lesson = self._stage.scratch / "lesson"
        if lesson.exists():
            names, before = lesson.read_text().split(), len(sys.modules)
            lesson.unlink()
            self._stage.preload(names)
            if len(sys.modules) > before:
                self._settle()

    def _fork(self, channel: int, output: int) -> None:
        with self._stage.journal.deferring(), contextlib.suppress(KeyError):
            self._stage.journal.sync()
        gc.freeze()  # a collection in a child would touch, and so copy, every page of the template
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            self._become_trial(parent, channel, output)
        os.close(channel)
        os.close(output)
        self._trials.add(pid)
        self._wire.send(Forked(pid))

    def _become_trial(self, parent: int, channel: int, output: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for own in (self._wire.socket, self._signals, self._signal_writer):
                own.close()
            os.setsid()
            processes.adopt_orphans()
            processes.die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            os.set_inheritable(channel, bool(self._hazard))
            if self._hazard:
                start = "from tunequeue.trial.process import main; main()"
                os.execv(sys.executable, [sys.executable, "-P", "-u", "-c", start, str(channel)])
            process.serve(self._stage, socket.socket(fileno=channel))
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._trials):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                self._trials.remove(pid)
                self._ended.append(Exited(pid, os.waitstatus_to_exitcode(status)))
                self._ended_at = time.monotonic()
        if not self._ended:
            return
        # A live trial adopts its own orphans, so any other child of ours is left over from an ended one.
        if not processes.kill_strays(spare=self._trials | self._residents):
            if time.monotonic() - self._ended_at < _KILL_SECONDS:
                return
            # Stuck in the kernel. If it holds a GPU, NVML shows it as a neighbour.
            self._residents = processes.children(os.getpid()) - self._trials
        while self._ended:
            self._wire.send(self._ended.pop())


def main() -> None:
    wire = Wire(socket.socket(fileno=int(sys.argv[1])))
    wire.socket.set_inheritable(False)
    processes.adopt_orphans()
    # A batch system signals every process of a job. The worker decides when this one ends.
    signal.signal(signal.SIGTERM, lambda *_: None)
    context.in_trial_process = True
    order, stage = wire.receive(), None
    if not isinstance(order, Order):
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(order.gpus)
    try:
        processes.die_with_parent()  # nothing reads the wire while `setup` runs, which may take long
        try:
            stage = Stage(order)
            stage.enter()
            gc.freeze()
            gc.enable()
            if not resources.fork_hazard():
                stage.set_up()
        except BaseException as error:
            wire.send(Ended(endings.of_preparation(error, stage)))
            return
        processes.outlive_parent()  # from here on there are trials' trees to clear up
        with contextlib.suppress(ConnectionError):
            _Template(stage, wire).serve()
    finally:
        processes.kill_descendants()
        if stage:
            stage.keep_finalizers()
        for hook in reversed(stage.at_exit if stage else []):
            with contextlib.suppress(Exception):
                hook()
        shutil.rmtree(order.scratch, ignore_errors=True)
        os._exit(0)
