"""How a gang's ranks find each other: through Redis first, then directly. This comes before any trial is begun."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing import AuthenticationError, connection
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from tunequeue.errors import Released
from tunequeue.forkserver.protocol import Channel, Ended, Waiting
from tunequeue.model import Attempt, Rank
from tunequeue.policy.error_texts import classify_error, headline
from tunequeue.policy.gangs import LOOPBACK, RankInfo, meeting_address
from tunequeue.policy.outcomes import Ending
from tunequeue.store import ops
from tunequeue.trial import resources
from tunequeue.trial.gang.messages import RankChannel
from tunequeue.trial.runtime import RunRuntime
from tunequeue.util.outage import outage_seconds
from tunequeue.util.text import duration

_SECONDS = 60  # NCCL takes a good part of this to start on eight cards
_LEADER_WAITS_LONGER = 5  # so that the host which cannot get through is the one that is set aside
_EXCHANGE_SECONDS = 600
_END_NEWS_SECONDS = 2  # for a rank's end to reach Redis
_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.005, 0.2


class Gang(NamedTuple):
    roster: list[RankInfo]
    lines: list[RankChannel]  # rank 0's to all the others, or another's to rank 0


def meet(runtime: RunRuntime, channel: Channel, attempt: Attempt, rank: Rank) -> Gang:
    """Returns with torchrun's variables set, and the process group ready if the run uses torch."""
    spec = runtime.spec
    own = RankInfo(worker=spec.worker, host=spec.host, cards=attempt.cards, address=spec.address)
    own.route, own.redis = _way_to(spec.url)
    door = None
    if rank.index == 0:
        door = _listen(LOOPBACK if rank.nodes == 1 else "")
        own.port, own.torch_port, own.secret = door.getsockname()[1], _reserve_port(), secrets.token_hex(16)
    roster = _gather(runtime, channel, attempt, own)
    address, first = meeting_address(roster, rank.nodes), roster[0]
    hosts = ", ".join(dict.fromkeys(presence.worker for presence in roster))
    where = f"its ranks on {hosts} could not meet at {address}"

    def check_gang() -> None:
        ops.join_gang(runtime.store, attempt, own)

    with _or_decline(channel, rank, f"{where}, port {first.port}", check_gang):
        lines = _admit(door, len(roster) - 1, first.secret) if door else [_call(address, first)]
        _set_variables(rank, len(roster), address, first.torch_port, lines[0].socket.getsockname()[0])
    if "torch" in sys.modules:
        with _or_decline(channel, rank, f"{where}, port {first.torch_port}", check_gang):
            _start_torch(attempt, rank, len(roster), str(runtime.scratch))
    return Gang(roster, lines)


def meet_on_one_host(attempt: Attempt, rank: Rank, port: int, folder: str) -> None:
    """As `meet`, for ranks that share a `folder` and have nothing to say to each other."""
    _set_variables(rank, rank.local_size, LOOPBACK, port, LOOPBACK)
    if "torch" in sys.modules:
        _start_torch(attempt, rank, rank.local_size, folder)


def _start_torch(attempt: Attempt, rank: Rank, size: int, folder: str) -> None:
    torch = sys.modules["torch"]
    device = resources.device(attempt)
    if device != "cpu":
        torch.cuda.set_device(device)
    # On one host a file will do, and then nothing listens beyond loopback.
    store = f"file://{folder}/gang-{rank.gang}" if rank.nodes == 1 else "env://"
    backend, on_gpu = ("gloo", {}) if device == "cpu" else ("nccl", {"device_id": torch.device(device)})
    # The others wait in an exchange while rank 0 waits for Redis, a disk or its population.
    timeout = timedelta(seconds=outage_seconds() + _EXCHANGE_SECONDS)
    torch.distributed.init_process_group(backend, store, timeout, size, rank.index, **on_gpu)


def _way_to(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return "", ""
    with socket.create_connection((parts.hostname or "localhost", parts.port or 6379), _SECONDS) as probe:
        return probe.getsockname()[0], probe.getpeername()[0]


def _listen(address: str) -> socket.socket:
    both = not address and socket.has_dualstack_ipv6()
    return socket.create_server((address, 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)


def _reserve_port() -> int:
    """Bound and not listening, a port is given to nobody else, and torch can still listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


def _gather(runtime: RunRuntime, channel: Channel, attempt: Attempt, own: RankInfo) -> list[RankInfo]:
    """Another host's `setup` may take any time. Should a rank fail or be lost, Redis says so."""
    began, slow = time.monotonic(), False
    while not (roster := ops.join_gang(runtime.store, attempt, own)):
        if not slow and (slow := time.monotonic() - began > 1):
            channel.send(Waiting("waiting for its other ranks to start"))
        time.sleep(_SLOW_POLL_SECONDS if slow else _POLL_SECONDS)
    if slow:
        channel.send(Waiting(""))
    return roster


@contextlib.contextmanager
def _or_decline(channel: Channel, rank: Rank, where: str, check_gang: Callable[[], object]) -> Iterator[None]:
    """A timer keeps the deadline, as torch waits where no exception can reach it.

    `check_gang` raises `Released` if another rank has ended: then that has broken the connection, and not the network.
    """
    seconds = float(os.environ.get("TUNEQUEUE_RENDEZVOUS_SECONDS") or _SECONDS)

    def decline(cause: str) -> None:
        advice = "Open the ports between these hosts, or give each worker an --address that the others can reach"
        channel.send(Ended(Ending("declined", f"{where} ({cause}). {advice}")))
        os._exit(0)

    waited = seconds + _LEADER_WAITS_LONGER * (rank.index == 0)
    timer = threading.Timer(waited, decline, [f"no answer in {duration(seconds)}"])
    timer.start()
    try:
        yield
    except EOFError:
        raise Released from None
    except (OSError, RuntimeError, AuthenticationError) as error:
        if classify_error([str(error)], on_gpu=True) in ("gpu_fault", "incompatible", "starved"):
            raise
        time.sleep(_END_NEWS_SECONDS)
        check_gang()
        decline(headline(str(error)))
    finally:
        timer.cancel()


def _admit(door: socket.socket, count: int, secret: str) -> list[RankChannel]:
    lines: list[RankChannel] = []
    admitted = threading.Semaphore(0)

    def greet(connected: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError, AssertionError, AuthenticationError):
            lines.append(_authenticate(connected, secret, connection.deliver_challenge, connection.answer_challenge))
            admitted.release()

    def accept() -> None:
        with door, contextlib.suppress(OSError):
            while True:  # each in a thread, so that a stranger who says nothing holds up nobody
                connected = door.accept()[0]
                try:
                    threading.Thread(target=greet, args=(connected,), daemon=True).start()
                except RuntimeError:  # the host gives no further thread just now
                    greet(connected)

    threading.Thread(target=accept, daemon=True).start()
    for _ in range(count):
        admitted.acquire()
    with contextlib.suppress(OSError):
        door.shutdown(socket.SHUT_RDWR)
    return lines


def _call(address: str, first: RankInfo) -> RankChannel:
    connected = socket.create_connection((address, first.port))
    return _authenticate(connected, first.secret, connection.answer_challenge, connection.deliver_challenge)


def _authenticate(connected: socket.socket, secret: str, *steps: Callable[..., None]) -> RankChannel:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection.Connection(os.dup(connected.fileno())) as handshake:
        for step in steps:
            step(handshake, secret.encode())
    return RankChannel(connected)


def _set_variables(rank: Rank, size: int, address: str, port: int, own_address: str) -> None:
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank.index),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), rank.node),
        "LOCAL_RANK": rank.local,
        "LOCAL_WORLD_SIZE": rank.local_size,
        "GROUP_WORLD_SIZE": rank.nodes,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": rank.gang,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    # Left alone, gloo offers the address of the host's name, and NCCL may take a container bridge.
    own = own_address.removeprefix("::ffff:")
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
