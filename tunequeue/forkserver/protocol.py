"""The messages between a worker, its fork servers and their trial processes."""

import signal
import socket
import struct
import threading

import msgspec

from tunequeue.model import Attempt, RunRecord
from tunequeue.policy.outcomes import Ending

STACK_SIGNAL = signal.SIGUSR2  # makes a trial process write its stack to `stack-PID` in the scratch folder
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_LENGTH = struct.Struct("<I")


class _Message(msgspec.Struct, tag=True):
    pass


class PrepareRun(_Message):
    """Worker to fork server: what to prepare. It goes by socket, since the URL may hold a password."""

    url: str
    run: RunRecord
    scratch: str
    host: str
    home: str  # the worker's own directory, for outputs where the script's is not seen
    gpus: list[str]  # visible while libraries are imported, as some decide then whether there is a GPU
    worker: str
    address: str  # at which other hosts' ranks reach this one, if the worker was told


class Assignment(_Message):
    """Worker to trial process."""

    spec: PrepareRun
    attempt: Attempt
    memory_fraction: float


class Ready(_Message):
    fresh_because: str = ""  # why trials cannot be forked


class Forked(_Message):
    pid: int


class Exited(_Message):
    """The trial process and all its descendants are gone."""

    pid: int
    code: int


class Claimed(_Message):
    number: int
    spent: float


class Reported(_Message):
    pass


class Waiting(_Message):
    """The trial waits for something that is not its own doing, or with no reason, has stopped waiting."""

    reason: str
    holds_run: bool = False


class Ended(_Message):
    ending: Ending
    stays: bool = False  # the process waits for another assignment


Message = PrepareRun | Assignment | Ready | Forked | Exited | Claimed | Reported | Waiting | Ended
_decode = msgspec.msgpack.Decoder(Message).decode


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, wait: bool = True) -> Message | None:
        """The next message, and no byte beyond it. None at the end; BlockingIOError if it has yet to come."""
        while (missing := self._missing()) > 0:
            try:
                data = self.socket.recv(missing, 0 if wait else socket.MSG_DONTWAIT)
            except ConnectionError:
                return None
            if not data:
                return None
            self._buffer += data
        message: Message = _decode(self._buffer[_LENGTH.size :])
        self._buffer.clear()
        return message

    def _missing(self) -> int:
        length: int = _LENGTH.unpack_from(self._buffer)[0] if len(self._buffer) >= _LENGTH.size else 0
        return _LENGTH.size + length - len(self._buffer)
