"""Redis connections whose timeout allows for the size of what they send."""

import functools
from typing import Any

_SLOWEST_LINK = 20_000  # bytes a second
# A send returns once its bytes are in some buffer, ours or a tunnel's, and so the wait for the reply includes theirs.
_MOST_BUFFERED = 2**24
_PIECE = 2**20  # each gets a timeout of its own


class _Patient:
    _sock: Any
    socket_timeout: float | None
    _extended = False

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        size = 0 if isinstance(command, str) else sum(map(len, command))
        if size > _SLOWEST_LINK and self.socket_timeout:
            self.connect()  # type: ignore[attr-defined]
            self._sock.settimeout(self.socket_timeout + min(size, _MOST_BUFFERED) / _SLOWEST_LINK)
            self._extended = True
            command = [memoryview(part)[at : at + _PIECE] for part in command for at in range(0, len(part), _PIECE)]
        elif self._extended and self._sock:
            self._sock.settimeout(self.socket_timeout)
            self._extended = False
        super().send_packed_command(command, check_health)  # type: ignore[misc]


@functools.cache
def patient(connection_class: type) -> type:
    return type(connection_class.__name__, (_Patient, connection_class), {})
