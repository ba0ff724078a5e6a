"""A link to Redis that can be harmed: a proxy on loopback."""

import contextlib
import socket
import threading
import time

_SLOW_SECONDS, _SLOW_BYTES_A_SECOND = 0.03, 200_000


class Link:
    """`harm` is what is wrong with it just now.

    slow:   everything is late.
    cut:    its connections are closed, and so is each new one.
    deafen: requests arrive, and each connection is closed in place of its reply.
    lose:   nothing moves and nobody is told, until it all arrives late.
    """

    def __init__(self, redis_port: int) -> None:
        self._redis_port = redis_port
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._harm = ""
        self._flowing = threading.Event()
        self._flowing.set()
        self._open: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def set_harm(self, harm: str) -> None:
        self._harm = harm
        if harm == "lose":
            self._flowing.clear()
        else:
            self._flowing.set()
        if harm == "cut":
            _hang_up(*self._open.copy())

    def close(self) -> None:
        self.set_harm("cut")
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self._redis_port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open.add(near)
            replies = threading.Thread(target=self._carry, args=(far, near, ("cut", "deafen")), daemon=True)
            replies.start()
            self._carry(near, far, ("cut",))
            replies.join()
        self._open.discard(near)

    def _carry(self, source: socket.socket, target: socket.socket, fatal_harms: tuple[str, ...]) -> None:
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and self._flowing.wait() and self._harm not in fatal_harms:
                if self._harm == "slow":
                    time.sleep(_SLOW_SECONDS + len(data) / _SLOW_BYTES_A_SECOND)
                target.sendall(data)
        _hang_up(source, target)


def _hang_up(*ends: socket.socket) -> None:
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
