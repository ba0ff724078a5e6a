"""Processes that serve trials from outside their trees, and how a trial tells its fork server of them.

A resident is started by the fork server, and outlasts the trial that asked for it. A guest is a process that a resident
has forked for one trial. All below a guest counts as that trial's, and ends with it.
"""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence

import msgspec

from tunequeue.forkserver.protocol import Guest
from tunequeue.util import processes

_MOST_BYTES = 2**18  # more than a socket takes as one message
_MOST_DESCRIPTORS = 2

_to_server: socket.socket | None = None  # which all trials share, so each message is one packet


class _Resident(msgspec.Struct, tag=True):
    argv: list[bytes]
    environment: dict[bytes, bytes]
    folder: bytes


def has_server() -> bool:
    """False in a process that no fork server has forked."""
    return _to_server is not None


def start_resident(argv: Sequence[str], environment: dict[str, str], stdin: int, output: int) -> None:
    """From a trial: have the command started in this folder. If that fails, the descriptors are only closed."""
    variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
    _send(_Resident(list(map(os.fsencode, argv)), variables, os.getcwdb()), [stdin, output])


def add_guest(pid: int) -> None:
    """From a trial, before the guest begins its work. It must adopt its own orphans."""
    _send(Guest(os.getpid(), processes.identify(pid)))


def _send(message: _Resident | Guest, descriptors: Sequence[int] = ()) -> None:
    assert _to_server
    socket.send_fds(_to_server, [msgspec.msgpack.encode(message)], descriptors)


class Outsiders:
    """The fork server's side."""

    def __init__(self) -> None:
        global _to_server
        self.socket, _to_server = socket.socketpair(type=socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self._residents: list[subprocess.Popen[bytes]] = []
        self._guests: list[Guest] = []

    def hear(self) -> Iterator[Guest]:
        """Act on what trials have sent, and yield the new guests."""
        with contextlib.suppress(BlockingIOError):
            while True:
                data, descriptors, _, _ = socket.recv_fds(self.socket, _MOST_BYTES, _MOST_DESCRIPTORS)
                message = msgspec.msgpack.decode(data, type=_Resident | Guest)
                if isinstance(message, Guest):
                    self._guests.append(message)
                    yield message
                else:
                    self._start(message, descriptors)

    def _start(self, resident: _Resident, descriptors: list[int]) -> None:
        with contextlib.suppress(OSError, ValueError):
            stdin, output = descriptors
            process = subprocess.Popen(
                resident.argv,
                stdin=stdin,
                stdout=output,
                stderr=output,
                cwd=resident.folder,
                env=resident.environment,
                start_new_session=True,
            )
            self._residents.append(process)
        for descriptor in descriptors:
            os.close(descriptor)

    def end_guests(self, trials: set[int]) -> bool:
        """Kill the guests of all but these trials. True once they are gone, and their children are the server's."""
        self._guests = [guest for guest in self._guests if not processes.known_dead(guest.process)]
        doomed = [guest.process for guest in self._guests if guest.trial not in trials]
        for process in doomed:
            processes.send_signal(process.pid)
        return not doomed

    def pids(self) -> set[int]:
        """Those that are no strays. A guest becomes the server's child if its resident dies."""
        self._residents = [resident for resident in self._residents if resident.poll() is None]
        return {resident.pid for resident in self._residents} | {guest.process.pid for guest in self._guests}
