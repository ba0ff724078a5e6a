"""A trial's side of warm starts: which template its program has, starting that, and having it fork the program."""

import contextlib
import fcntl
import hashlib
import marshal
import os
import re
import signal
import socket
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tunequeue.forkserver import outside
from tunequeue.forkserver.protocol import WARM_START
from tunequeue.shipping import frozen
from tunequeue.sweep import boot, shell
from tunequeue.sweep.boot import gpus, warm
from tunequeue.trial import context, process
from tunequeue.util import processes
from tunequeue.util.descriptors import readable

_ALL_COLD = "Each trial imports its libraries anew, since"
_ANSWER_SECONDS = 120  # for a template that is still importing
_PIPE_BYTES = 2**20  # for what libraries print as they are imported
_FLAG = re.compile(r"-[bBOPqsu]+|-[WX].+")
_SETS_VARIABLE = re.compile(
    rb"""(?:environ\.(?:setdefault|pop)\(|putenv\(|del\s+[\w.]*environ\[|environ\[(?=[^]]*]\s*\+?=[^=]))\s*["'](\w+)"""
)
_SETS_VARIABLES = re.compile(rb"environ\.update\(([^)]*)")
_SETS_DEFAULTS = re.compile(rb"set_default_(dtype|tensor_type|device)")


def python_command(argv: list[str]) -> list[str] | None:
    """The start of a command, up to its script or module, if it runs Python and nothing else."""
    place = int(os.path.basename(argv[0]) == "env")  # as W&B's files have it
    if not (argv[place:] and shell.is_python(argv[place])):
        return None
    words = iter(enumerate(argv[place + 1 :], place + 2))
    for end, word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif not word.startswith("-") or re.fullmatch(r"-[bBOPqsu]*m.+", word):
            return argv[:end]
        elif not (_FLAG.fullmatch(word) or re.fullmatch(r"-[bBOPqsu]*m", word)):
            break
    return None


def _sources(files: Mapping[str, bytes], command: list[str]) -> list[bytes]:
    """The project's code, but for its other scripts: those that neither the command nor an import names."""
    code = {Path(path): text for path, text in files.items() if path.endswith(".py")}
    lines = [line for text in code.values() for line in re.findall(rb"(?m)^\s*(?:from|import) .*", text)]
    named = {"__init__", "__main__", *re.findall(r"[\w-]+", " ".join([*command, *map(os.fsdecode, lines)]))}
    return [text for path, text in code.items() if b"__main__" not in text or path.stem.partition(".")[0] in named]


def assignments(sources: Iterable[bytes]) -> dict[str, int]:
    """For each variable that the project's code sets by name, in how many places it does."""
    names: list[bytes] = []
    for text in sources:
        names += _SETS_VARIABLE.findall(text)
        names += re.findall(rb"""(\w+)["']?\s*[:=]""", b" ".join(_SETS_VARIABLES.findall(text)))
    # A trial is held to its own GPUs, whatever it sets.
    return dict(Counter(name.decode() for name in names if name.decode() != gpus.VISIBLE))


class ForkedProgram:
    """As much of `Popen` as `Child` needs, for a program that is a guest's child."""

    def __init__(self, guest: socket.socket, pid: int) -> None:
        self.guest, self.pid = guest, pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        has_ended = self.returncode is not None or readable([self.guest.fileno()], 0)
        return self.wait() if has_ended else None

    def wait(self) -> int:
        if self.returncode is None:
            status = _hear(self.guest).get("status")  # a guest that says nothing has been killed
            self.returncode = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            processes.send_signal(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        if self.poll() is None:
            processes.send_signal(self.pid)


class Template:
    """One run of a command. All runs with the same start, environment and folder on this worker share a template."""

    def __init__(self, argv: list[str], environment: dict[str, str], per_trial: Collection[str]) -> None:
        """`per_trial` names the variables whose values are this trial's own."""
        self.hooks: dict[str, object] = {}  # to add to the program's
        self._argv, self._command = argv, python_command(argv) or []
        self._per_trial = {*per_trial, boot.VARIABLE, boot.WRITTEN}
        self._folder: Path | None = None
        self._is_missing = False
        self._held = contextlib.ExitStack()
        if environment.get(WARM_START) == "0" or not outside.has_server():
            return
        if not self._command:
            advice = "A command of the form `python SCRIPT ...` or `python -m MODULE ...` has them imported ahead."
            self._stay_cold(f"the command is not plain Python. {advice}")
        elif context.current().world_size > 1:
            self._stay_cold("a trial has several processes.")
        else:
            shared = sorted(item for item in environment.items() if item[0] not in self._per_trial)
            key = hashlib.sha256(ascii([self._command, os.getcwd(), shared]).encode()).hexdigest()[:16]
            with contextlib.suppress(OSError):  # the program may do without the temporary folder
                self._enter(process.current_runtime().scratch / f"template-{key}")

    def _stay_cold(self, reason: str) -> None:
        """The program says why, if it imports a library that takes long."""
        self.hooks["warm"] = {"why_cold": f"{_ALL_COLD} {reason}"}

    def _enter(self, folder: Path) -> None:
        (folder / warm.SEEN).mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        self._held.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        self._address = f"/proc/self/fd/{lock}/socket"  # its own path may be too long for a socket
        if reasons := warm.entries(str(folder), warm.RETIRED)[0]:
            context.note("cold", f"{_ALL_COLD} {reasons[0]}.")
        else:
            self._folder = folder
            self.hooks["warm"] = {"folder": str(folder), "parent": os.getpid()}

    def close(self) -> None:
        self._held.close()

    def fork(self, environment: dict[str, str], output: int) -> ForkedProgram | None:
        """The program, unless it must start cold. `environment` is what it would then get."""
        self._environment = environment
        if not self._folder:
            return None
        guest = self._held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        try:
            guest.connect(self._address)
        except FileNotFoundError:
            self._is_missing = True
            return None
        except OSError:
            warm.append(str(self._folder), warm.RETIRED, "the process that imported them ahead was killed")
            return None
        if not readable([guest.fileno()], _ANSWER_SECONDS):
            warm.append(str(self._folder), warm.RETIRED, "importing them ahead has hung")
            return None
        answer = _hear(guest)
        for name, reason in answer.get("reasons", {}).items():
            context.note(f"cold {name}", f"Each trial imports {name} anew, which takes time, since {reason}.")
        if "guest" not in answer:
            return None
        outside.add_guest(answer["guest"])
        variables = {name: environment[name] for name in self._per_trial if name in environment}
        folder = context.temporary_folder()
        warm.append(str(folder), "order", {"arguments": self._argv[len(self._command) :], "variables": variables})
        with contextlib.suppress(ConnectionError):
            socket.send_fds(guest, [bytes(folder / "order")], [output])
        pid = _hear(guest).get("program")  # the program says it before it does anything
        return ForkedProgram(guest, pid) if pid else None

    def has_failed(self, pid: int) -> bool:
        """Whether that program has found that its libraries would not be as after a cold start, and has given up."""
        return bool(self._folder) and pid in warm.entries(str(self._folder), warm.GAVE_UP)[0]

    def start_if_wanted(self, hooks: Mapping[str, object]) -> None:
        """Once a program has reported a library. That also shows that the command stops in our `sitecustomize`."""
        if not (self._folder and self._is_missing and (self._folder / warm.STEPS).exists()):
            return
        self._is_missing = False
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self._address)  # which fails if another trial was first
            listener.listen()
            self._start(self._folder, hooks, listener.fileno())

    def _start(self, folder: Path, hooks: Mapping[str, object], listener: int) -> None:
        files = frozen.active.manifest.files if frozen.active else {}
        sources = _sources(files, self._command)
        settings = {
            "per_trial": self._per_trial - {boot.VARIABLE, boot.WRITTEN},  # which only our hooks read
            "assignments": assignments(sources),
            "sets_defaults": any(map(_SETS_DEFAULTS.search, sources)),
        }
        warm.append(str(folder), warm.SETTINGS, settings)
        environment = boot.environment(hooks, str(folder / "boot"), self._environment)
        environment |= {warm.TEMPLATE: str(folder), boot.WRITTEN: str(folder / "written")}
        reader, writer = os.pipe()
        with open(reader, "rb"), open(writer, "wb"), open(f"/proc/self/fd/{writer}", "r+b", 0) as both_ends:
            with contextlib.suppress(OSError):
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            outside.start_resident(self._command, environment, listener, both_ends.fileno())


def _hear(guest: socket.socket) -> dict[str, Any]:
    """The next message, which is empty at the end."""
    try:
        return dict(marshal.loads(guest.recv(warm.MESSAGE_BYTES)))
    except (ConnectionError, EOFError):
        return {}
