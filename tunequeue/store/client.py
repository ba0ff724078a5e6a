"""The connection to a pool's Redis: one script for all operations, and patience when it is away."""

import contextlib
import copy
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import redis
from redis.maint_notifications import MaintNotificationsConfig

from tunequeue.errors import OptionError, PoolError
from tunequeue.util.text import duration, without_login, without_password
from tunequeue.version import __version__

T = TypeVar("T")
log = logging.getLogger("tunequeue")

ACL_RULES = "~tunequeue:* ~rq:* &tunequeue:* +@all -@dangerous +info"
_OLDEST_REDIS = (6, 2)
_LUA_FILES = (
    "records",
    "trials",
    "studies",
    "shared",
    "population",
    "runs",
    "gangs",
    "attempts",
    "workers",
    "outputs",
    "main",
)
_PIECE_BYTES = 2**20  # each piece gets its own socket timeout, so a slow network can still carry a large value
_RETRY_SECONDS = 0.25


class Unavailable(PoolError):
    """Redis cannot take this now, and may later."""


class Refused(Exception):
    """The script declined an operation, for the reason named in `why`."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why = why


class Reply(NamedTuple):
    json: bytes
    raw: list[bytes]

    def read(self, kind: type[T]) -> T:
        return msgspec.json.decode(self.json, type=kind)

    @property
    def fields(self) -> dict[str, Any]:
        return msgspec.json.decode(self.json) or {}


def outage_seconds() -> float:
    setting = os.environ.get("TUNEQUEUE_OUTAGE_SECONDS") or "3600"
    try:
        return float(setting)
    except ValueError:
        raise OptionError(f"TUNEQUEUE_OUTAGE_SECONDS is {setting!r}. Give a number of seconds.") from None


def pieces(data: bytes) -> list[memoryview]:
    view = memoryview(data)
    return [view[start : start + _PIECE_BYTES] for start in range(0, len(view), _PIECE_BYTES)]


@functools.cache
def _lua() -> str:
    folder = resources.files("tunequeue.store") / "lua"
    return "\n".join((folder / f"{name}.lua").read_text() for name in _LUA_FILES)


def open_client(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url,
        socket_connect_timeout=3,
        socket_timeout=10,
        max_connections=2**16,
        # Each trial connects anew, and these would add round trips to every connection.
        driver_info=None,
        maint_notifications_config=MaintNotificationsConfig(enabled=False),
    )


class Store:
    """Every operation is safe to repeat, so a patient link repeats it until Redis answers."""

    def __init__(self, url: str, revive: Callable[[], None] | None = None, client: redis.Redis | None = None):
        self.url = url
        self.name = "the local pool's Redis" if revive else f"Redis at {without_login(url)}"
        self.client = client or open_client(url)
        self.retries = True
        self.on_trouble: Callable[[str], None] = _log_trouble  # gets "" when the trouble is over
        self._revive = revive
        self._script = self.client.register_script(_lua())

    @property
    def longest_block(self) -> float:
        """Seconds that a command may block for, well within the socket's timeout."""
        return min(float(self.client.connection_pool.connection_kwargs.get("socket_timeout") or 10), 10) / 2

    def no_retry(self) -> Self:
        """The same connection, raising `Unavailable` where this one would wait."""
        twin = copy.copy(self)
        twin.retries = False
        return twin

    def check(self) -> None:
        """Fail quickly, and with advice, if this Redis cannot serve."""
        try:
            version = self.no_retry().with_retry(lambda: str(self.client.info("server")["redis_version"]))
        except Unavailable as error:
            raise Unavailable(f"{error}. {_advice(self.url, str(error))}") from None
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_REDIS:
            raise PoolError(f"{self.name} is version {version}. Use Redis 6.2 or later, or Valkey.")
        self.call("ping")

    def call(self, op: str, raw: Sequence[bytes | memoryview] = (), /, **args: object) -> Reply:
        json = msgspec.json.encode({name: value for name, value in args.items() if value is not None})
        first, *rest = self.with_retry(lambda: self._script(args=[op, json, *raw]))
        reply = Reply(first, rest)
        if b'"refused"' in first[:80] and isinstance(reply.fields, dict) and (why := reply.fields.get("refused")):
            if why == "newer_format":
                raise PoolError(
                    f"{self.name} holds studies in format {reply.fields['stored']}, and tunequeue {__version__} "
                    f"reads up to format {reply.fields['known']}. Upgrade tunequeue here."
                )
            raise Refused(why)
        return reply

    def with_retry(self, action: Callable[[], T]) -> T:
        """Run something that uses `client`, with this link's patience and its messages."""
        began: float | None = None
        while True:
            try:
                result = action()
            except redis.RedisError as error:
                trouble = self._describe(error)
            else:
                if began is not None:
                    self.on_trouble("")
                return result
            if self._revive:
                self._revive()
            if not self.retries:
                raise Unavailable(trouble)
            if began is None:
                began = time.monotonic()
                self.on_trouble(trouble)
            if time.monotonic() - began > outage_seconds():
                raise Unavailable(
                    f"{trouble}, and {duration(outage_seconds())} of waiting did not mend it. "
                    "Once it is mended, run the script again: unfinished trials go on from their checkpoints."
                )
            time.sleep(_RETRY_SECONDS)

    def _describe(self, error: redis.RedisError) -> str:
        """Words for trouble that can pass. Other trouble is raised."""
        text = without_password(str(error))
        if isinstance(error, redis.AuthenticationError) or "NOAUTH" in text or "WRONGPASS" in text:
            raise PoolError(
                f"{self.name} wants a password, and none was given or it is wrong. "
                "Give it with --password-file or TUNEQUEUE_PASSWORD_FILE, and an ACL user's name as in redis://USER@HOST."
            ) from None
        if (
            isinstance(error, redis.exceptions.NoPermissionError)
            or "user executing the script" in text
            or "ACL failure" in text
        ):
            raise PoolError(
                f"{self.name} answered: {text.rstrip('.')}. Give this user the rights `{ACL_RULES}`."
            ) from None
        if isinstance(error, redis.exceptions.OutOfMemoryError) or "OOM command" in text:
            return f"{self.name} is full; raise its maxmemory, or free some with `tunequeue delete`"
        if "MISCONF" in text:
            return f"{self.name} cannot write to its disk, which may be full; make room there"
        passing = redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError
        if isinstance(error, passing) or any(word in text for word in ("BUSY ", "READONLY", "MASTERDOWN")):
            return f"{self.name} does not answer ({text.rstrip('.')})"
        raise PoolError(f"{self.name} answered: {text}. Check the URL, and that this user may run scripts.")

    def wake(self, channel: str, client: redis.Redis | None = None) -> None:
        (client or self.client).publish(f"tunequeue:wake:{channel}", "")

    @contextlib.contextmanager
    def listening(self, *channels: str) -> Iterator[Callable[[float], set[str]]]:
        """Yields a function that waits up to some seconds for a wake-up, and returns the channels woken."""
        listener = self.client.pubsub(ignore_subscribe_messages=True)

        def wait(seconds: float) -> set[str]:
            woken: set[str] = set()
            try:
                if not listener.subscribed:
                    listener.subscribe(*(f"tunequeue:wake:{channel}" for channel in channels))
                while message := listener.get_message(timeout=0 if woken else seconds):
                    woken.add(message["channel"].decode().removeprefix("tunequeue:wake:"))
            except redis.RedisError:
                listener.reset()
                time.sleep(min(seconds, _RETRY_SECONDS))
            return woken

        try:
            wait(0)
            yield wait
        finally:
            listener.close()


def _advice(url: str, trouble: str) -> str:
    """What to try when a first connection fails."""
    if "certificate verify failed" in trouble:
        return "Use the host name on its certificate, and name a private authority with ?ssl_ca_certs=FILE in the URL."
    if url.startswith("unix") or re.search("refused|resolution|not known", trouble):
        return "Check the address, and that Redis is running there (`tunequeue up` starts one)."
    if url.startswith("rediss"):
        return (
            "Check the address, and that this port speaks TLS. If Redis wants a certificate of its clients, "
            "add ssl_certfile=FILE and ssl_keyfile=FILE to the URL."
        )
    return "Check the address and any firewall. If this port speaks TLS, begin the URL with rediss://."


def _log_trouble(trouble: str) -> None:
    log.warning("tunequeue: %s", f"{trouble}. Waiting for it." if trouble else "Redis is back.")
