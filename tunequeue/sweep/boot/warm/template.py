"""A template: the program's command, held in `sitecustomize`. Its forks return from there, and Python runs the script.

Its standard input is the socket that it listens on, and its output is a pipe that only it reads. For each trial it
forks a guest, which forks the program, adopts its orphans, and tells the trial how it has ended.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import sys

from .. import renew
from . import MESSAGE_BYTES, RETIRED, SETTINGS, TEMPLATE, append, entries, hazards, leaving
from .plan import Plan
from .recording import Recording
from .renewal import Renewal
from .replay import Replay
from .step import Step, import_lists

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_LOOK_SECONDS = 0.1
_IDLE_SECONDS = 60
_PR_SET_CHILD_SUBREAPER = 36


def serve(base: list[str]) -> None:
    """Returns only in a program. `base` names the modules that a cold start has at this point."""
    folder = os.environ.pop(TEMPLATE)
    try:
        _Template(folder, base).serve()
    except BaseException as error:
        append(folder, RETIRED, f"the process that imports their libraries ahead has met {error!r}")
        raise


class _Template:
    def __init__(self, folder: str, base: list[str]) -> None:
        self._folder, self._lock = folder, os.open(folder, os.O_RDONLY)
        self._environment, self._lists = dict(os.environ), list(map(list, import_lists()))
        base += [name for name in sys.modules if name.startswith(f"{__package__}.")]
        self._base = {name: sys.modules[name] for name in base}
        self._argv, self._importers = list(sys.argv), dict(sys.path_importer_cache)
        self._output = os.open("/proc/self/fd/1", os.O_RDONLY | os.O_NONBLOCK)
        self._recording = recording = Recording(self._output, base)
        self._printed_at_start = recording.printed()
        needed = ("_socket", "select", "fcntl", "gc", "ctypes")
        for name in needed:  # as steps, so that programs find them no sooner than any other
            recording.record(Step(name, {}), [], late=False)
        self._socket, self._select, self._fcntl, self._gc, self._ctypes = (sys.modules[name] for name in needed)
        self._libc, self._listener = self._ctypes.CDLL(None), self._socket.socket(fileno=0)
        (settings,), _ = entries(folder, SETTINGS)
        self._plan, self._renewal = Plan(folder, settings, recording), Renewal(recording, self._gc)
        self._said: set[str] = set()

    def serve(self) -> None:
        poller, idle = self._select.poll(), 0.0
        poller.register(0, self._select.POLLIN)
        while idle < _IDLE_SECONDS:
            is_asked = poller.poll(1000 * _LOOK_SECONDS)
            if entries(self._folder, RETIRED)[0] or not os.fstat(self._lock).st_nlink:  # a cleaner may delete it
                os._exit(0)
            if not self._plan.follow():
                self._begin_again()
            self._renewal.survey()
            if is_asked and self._answer(self._socket.socket(fileno=self._listener._accept()[0])):
                return
            while _wait(os.WNOHANG)[0]:
                pass
            idle = 0 if self._is_in_use() else idle + _LOOK_SECONDS
        os.rename(self._folder, f"{self._folder}-{os.getpid()}")  # a later trial may then start another
        os._exit(0)

    def _is_in_use(self) -> bool:
        """Each trial that runs this command holds a shared lock on the folder."""
        try:
            self._fcntl.flock(self._lock, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        self._fcntl.flock(self._lock, self._fcntl.LOCK_UN)
        return False

    def _begin_again(self) -> NoReturn:
        """An import cannot be taken back."""
        self._recording.printed()
        argv, variables = (hazards.read(f"/proc/self/{name}").split("\0")[:-1] for name in ("cmdline", "environ"))
        os.execve(sys.executable, argv, dict(variable.split("=", 1) for variable in variables))

    def _answer(self, trial: Any) -> bool:
        """Tell the trial what is newly left out, and its guest if there is something to gain. True in the program."""
        reasons = {name: reason for name, reason in self._plan.reasons.items() if name not in self._said}
        self._said.update(reasons)
        if not any(module.is_installed for module in self._recording.modules.values()):
            _tell(trial, {"reasons": reasons})
        elif os.fork() == 0:
            self._be_guest(trial, reasons)
            return True
        trial.close()
        return False

    def _be_guest(self, trial: Any, reasons: dict[str, str]) -> None:
        """Returns only in the program."""
        for descriptor in (self._lock, self._output, self._listener.detach()):
            os.close(descriptor)
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # which becomes standard input
        self._libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _tell(trial, {"reasons": reasons, "guest": os.getpid()})
        path, passed, _, _ = trial.recvmsg(MESSAGE_BYTES, self._socket.CMSG_SPACE(4))
        if not passed:  # the trial has gone
            os._exit(0)
        output = int.from_bytes(passed[0][2][:4], sys.byteorder)
        if (program := os.fork()) == 0:
            os.setpgid(0, 0)
            _tell(trial, {"program": os.getpid()})
            trial.close()
            return self._be_program(os.fsdecode(path), output)
        os.close(output)
        _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)  # a batch system sends it to every process of a job
        while (ended := _wait(0))[0]:
            if ended[0] == program:
                _tell(trial, {"status": ended[1]})
        os._exit(0)

    def _be_program(self, order_path: str, output: int) -> None:
        for standard in (1, 2):
            os.dup2(output, standard)
        os.close(output)
        os.write(1, self._printed_at_start)
        (order,), _ = entries(*os.path.split(order_path))
        variables = {**self._environment, **order["variables"]}
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
        sys.argv[:] = self._argv + order["arguments"]
        getattr(sys, "orig_argv", []).extend(order["arguments"])
        sys.path_importer_cache.clear()  # it holds what was so at another time, such as that a folder is missing
        sys.path_importer_cache.update(self._importers)
        self._renewal.renew()
        leaving.install(self._recording, self._gc, self._ctypes, self._libc)
        Replay(self._recording, self._folder).install(self._base, self._lists)
        renew()


def _wait(options: int) -> tuple[int, int]:
    try:
        return os.waitpid(-1, options)
    except ChildProcessError:
        return 0, 0


def _tell(trial: Any, message: dict[str, Any]) -> None:
    try:
        trial.send(marshal.dumps(message, 4))
    except OSError:  # it has gone, and its fork server ends what it leaves
        return
