"""Typed messages over a socket: how any two of our processes talk."""

import socket
import struct
import threading
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from tunequeue.util.descriptors import readable

M = TypeVar("M")
_LENGTH = struct.Struct("<I")
_MOST_DESCRIPTORS = 8
_READ_BYTES = 2**20  # a length that is garbage must not be allocated


class MessageChannel(Generic[M]):
    """A subclass names its messages in `decoder`."""

    decoder: "msgspec.msgpack.Decoder[M]"

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def send(self, message: M, descriptors: Sequence[int] = ()) -> None:
        data = msgspec.msgpack.encode(message)
        data = _LENGTH.pack(len(data)) + data
        with self._sending:
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self.socket.sendall(data[sent:])

    def receive(self, wait: bool = True, descriptors: list[int] | None = None) -> M | None:
        """The next message, and no byte beyond it. None at the end; BlockingIOError if it has yet to come.

        Descriptors that come with it are added to `descriptors`.
        """
        while (missing := min(self._missing(), _READ_BYTES)) > 0:
            try:
                if descriptors is None:
                    data = self.socket.recv(missing, 0 if wait else socket.MSG_DONTWAIT)
                else:
                    data, passed, _, _ = socket.recv_fds(self.socket, missing, _MOST_DESCRIPTORS)
                    descriptors += passed
            except ConnectionError:
                return None
            if not data:
                return None
            self._buffer += data
        message = self.decoder.decode(self._buffer[_LENGTH.size :])
        self._buffer.clear()
        return message

    def poll(self, seconds: float | None) -> bool:
        """Wait until there is something to receive, or the end. False if `seconds` pass first."""
        return bool(readable([self.socket.fileno()], seconds))

    def _missing(self) -> int:
        length: int = _LENGTH.unpack_from(self._buffer)[0] if len(self._buffer) >= _LENGTH.size else 0
        return _LENGTH.size + length - len(self._buffer)
