"""Listening to a child process from the event loop, without ever blocking on it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence

import msgspec

from tunequeue.forkserver import protocol

_READ_BYTES, _FLOOD_PAUSE = 2**16, 0.002


class OutputPipe:
    """A pipe that is read without blocking, and slowly enough that a flood cannot take the worker's time."""

    def __init__(self, reader: int, on_data: Callable[[bytes], None]) -> None:
        self._reader = reader
        os.set_blocking(self._reader, False)
        self._on_data, self._open = on_data, True
        self._listen()

    def _listen(self) -> None:
        if self._open:
            asyncio.get_running_loop().add_reader(self._reader, self._on_readable)

    def _read(self) -> bytes | None:
        try:
            data = os.read(self._reader, _READ_BYTES)
        except BlockingIOError:
            return None
        self._on_data(data)
        return data

    def _on_readable(self) -> None:
        if (data := self._read()) is not None:
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._reader)
            if data:
                loop.call_later(_FLOOD_PAUSE, self._listen)

    def drain(self) -> None:
        for _ in range(16 if self._open else 0):  # the most that a pipe can hold
            if not self._read():
                break

    def close(self) -> None:
        self.drain()
        self._open = False
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)


class AsyncChannel:
    def __init__(self, ours: socket.socket, on_message: Callable[[protocol.Message | None], None]) -> None:
        self._channel, self._on_message = protocol.Channel(ours), on_message
        asyncio.get_running_loop().add_reader(ours, self.drain)

    def send(self, message: protocol.Message, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # it has died, which we are about to hear
            self._channel.send(message, descriptors)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._channel.socket.fileno() >= 0:
                try:
                    message = self._channel.receive(wait=False)
                except msgspec.DecodeError:  # the user's code has written to a descriptor of ours
                    message = None
                if message is None:
                    self.close()
                self._on_message(message)

    def close(self) -> None:
        if self._channel.socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._channel.socket)
            self._channel.socket.close()
