"""A run's fork server: has its libraries imported and its journal read, and forks its trials."""

import contextlib
import gc
import os
import shutil
import signal
import socket
import sys
import time
from typing import NoReturn

from tunequeue.forkserver.outside import Outsiders
from tunequeue.forkserver.protocol import Channel, Ended, Exited, Fork, Forked, ForkFailed, Loading, PrepareRun, Ready
from tunequeue.forkserver.warm_up import warm_up
from tunequeue.shipping import source
from tunequeue.trial import context, endings, process, resources
from tunequeue.trial.runtime import RunRuntime
from tunequeue.util import processes
from tunequeue.util.descriptors import readable

_KILL_SECONDS = 10


class _ForkServer:
    def __init__(self, runtime: RunRuntime, channel: Channel) -> None:
        self._runtime, self._channel = runtime, channel
        self._trials: set[int] = set()
        self._residents = processes.children(os.getpid())  # started by `setup`
        self._outsiders = Outsiders()
        self._ended: list[Exited] = []
        self._ended_at = 0.0
        self._hazard = ""
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        with contextlib.suppress(Exception):  # `setup` may have made errors of warnings, say
            warm_up()
        self._settle()
        requests, signals = self._channel.socket.fileno(), self._signals.fileno()
        while True:
            ready = readable([requests, signals, self._outsiders.socket.fileno()], 0.002 if self._ended else None)
            if signals in ready:
                self._signals.recv(4096)
            self._reap()
            if requests in ready:
                descriptors: list[int] = []
                if not isinstance(request := self._channel.receive(descriptors=descriptors), Fork):
                    return
                self._catch_up(request)
                self._fork(*descriptors)

    def _settle(self) -> None:
        self._hazard = self._hazard or self._runtime.fork_hazard()
        resources.thread_pools.cache_clear()
        resources.thread_pools()
        source.is_library("")  # which finds the libraries' folders, once for all trials
        self._runtime.keep_finalizers()
        self._channel.send(Ready(self._hazard))

    def _catch_up(self, request: Fork) -> None:
        before = len(sys.modules), self._runtime.spec.gpus
        self._runtime.spec.gpus = request.gpus  # a library that has read other names is now a reason not to fork
        self._runtime.preload(request.late_imports)
        if (len(sys.modules), request.gpus) != before:
            self._settle()

    def _fork(self, descriptor: int, output: int) -> None:
        with self._runtime.journal.deferring(), contextlib.suppress(KeyError):
            self._runtime.journal.sync()
        with contextlib.suppress(OSError):  # the trial tries again, and says what is wrong
            self._runtime.backup.restore()
        gc.freeze()  # a collection in a child would touch, and so copy, every page of the fork server
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            self._channel.send(ForkFailed(os.strerror(error.errno or 0)))
        else:
            if pid == 0:
                self._become_trial(parent, descriptor, output)
            self._trials.add(pid)
            self._channel.send(Forked(pid))
        os.close(descriptor)
        os.close(output)

    def _become_trial(self, parent: int, descriptor: int, output: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for own in (self._channel.socket, self._signals, self._signal_writer, self._outsiders.socket):
                own.close()
            os.setsid()
            processes.adopt_orphans()
            processes.die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            os.set_inheritable(descriptor, bool(self._hazard))
            if self._hazard:
                start = "from tunequeue.trial.process import main; main()"
                os.execv(sys.executable, [sys.executable, "-P", "-u", "-c", start, str(descriptor)])
            process.serve(self._runtime, socket.socket(fileno=descriptor))
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._trials):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                self._trials.remove(pid)
                self._ended.append(Exited(pid, os.waitstatus_to_exitcode(status)))
                self._ended_at = time.monotonic()
        for guest in self._outsiders.hear():  # only now, so that all which the ended ones have sent is heard
            self._channel.send(guest)
        if not self._ended:
            return
        guests_gone = self._outsiders.end_guests(self._trials)
        # A live trial adopts its own orphans, so any other child of ours is left over from an ended one.
        if not (processes.kill_strays(spare=self._trials | self._residents | self._outsiders.pids()) and guests_gone):
            if time.monotonic() - self._ended_at < _KILL_SECONDS:
                return
            # Stuck in the kernel. If it holds a GPU, NVML shows it as a neighbour.
            self._residents = processes.children(os.getpid()) - self._trials
        while self._ended:
            self._channel.send(self._ended.pop())


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    channel.socket.set_inheritable(False)
    processes.adopt_orphans()
    # A batch system signals every process of a job. The worker decides when this one ends.
    signal.signal(signal.SIGTERM, lambda *_: None)
    context.in_trial_process = True
    spec, runtime = channel.receive(), None
    if not isinstance(spec, PrepareRun):
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus)
    if spec.run.gpu_ids == "index":
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"

    def serve() -> NoReturn:
        assert runtime
        try:
            processes.outlive_parent()  # from here on there are trials' trees to clear up
            with contextlib.suppress(ConnectionError):
                _ForkServer(runtime, channel).serve()
        except Exception as error:
            fail(error)
        finally:
            _leave(spec, runtime)

    def fail(error: BaseException) -> NoReturn:
        try:
            channel.send(Ended(endings.of_preparation(error, runtime)))
        finally:
            _leave(spec, runtime)

    try:
        processes.die_with_parent()  # nothing reads the channel while `setup` runs, which may take long
        runtime = RunRuntime(spec, lambda what: channel.send(Loading(what)))
        runtime.enter()
        gc.freeze()
        gc.enable()
        runtime.prepare(serve, fail, forks=True)
    except BaseException as error:
        fail(error)


def _leave(spec: PrepareRun, runtime: RunRuntime | None) -> NoReturn:
    processes.kill_descendants()
    if runtime:
        runtime.keep_finalizers()
    for hook in reversed(runtime.at_exit if runtime else []):
        with contextlib.suppress(Exception):
            hook()
    shutil.rmtree(spec.scratch, ignore_errors=True)
    os._exit(0)
