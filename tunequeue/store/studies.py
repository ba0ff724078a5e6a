"""One typed function for each operation on a study's journal, and on its shared sampler and pruner."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, cast

from tunequeue.model import Record
from tunequeue.store.client import Store


class Fence(NamedTuple):
    """Writes that carry this are refused once the attempt no longer owns the trial."""

    attempt: str
    number: int


class Write(NamedTuple):
    entry: bytes
    note: Mapping[str, object]  # what the entry does, so that the script need not parse it


class Tail(Record):
    length: int  # of the whole journal
    rejected: str = ""  # why a write was not taken
    key: str = ""  # where to fetch the unread entries, if they are too many to come along
    entries: list[bytes] = []


class SharedName(NamedTuple):
    study: int
    what: Literal["sampler", "pruner"]
    origin: str | None = None  # None: the one last offered


class Acquired(Record):
    wait_on: str = ""  # the list that wakes a waiter, if another has the lock
    origin: str = ""
    version: str = ""
    code_id: str = ""
    state: bytes = b""  # these two only where they differ from what the caller has
    code: bytes = b""


def create(store: Store, name: str, signs: list[int], first_entry: bytes) -> int:
    return int(store.call("create_study", [first_entry], name=name, uid=os.urandom(4).hex(), signs=signs).fields["id"])


def rename(store: Store, study_id: int, name: str) -> None:
    store.call("rename_study", study=study_id, name=name)


def delete(store: Store, study_id: int) -> None:
    store.call("delete_study", study=study_id)


def exchange(store: Store, study_id: int, mark: tuple[int, str], writes: Sequence[Write], fence: Fence | None) -> Tail:
    """Append the writes that the journal lacks, and return what follows `mark`."""
    entries, notes = [write.entry for write in writes], [write.note for write in writes]
    owner = fence._asdict() if fence else {}
    reply = store.call("journal", entries, study=study_id, read=mark[0], digest=mark[1], notes=notes, **owner)
    return Tail(**reply.fields, entries=reply.raw)


def fetch_entries(store: Store, key: str, first: int, last: int) -> list[bytes]:
    return cast(list[bytes], store.with_retry(lambda: store.client.lrange(key, first, last)))


def offer(store: Store, name: SharedName, state: bytes, code: bytes, code_id: str, run: str | None) -> None:
    version = os.urandom(8).hex()
    store.call("offer_shared", [state, code], run=run, code_id=code_id, version=version, **name._asdict())


def origins(store: Store, name: SharedName) -> list[str]:
    """Those of the study's samplers, or of its pruners. The one last offered is last."""
    return [origin.decode() for origin in store.call("shared_origins", study=name.study, what=name.what).raw]


def acquire(
    store: Store, name: SharedName, holder: str | None, attempt: str | None, version: str, code_id: str
) -> Acquired:
    """Read the object, and with a `holder` take its lock."""
    reply = store.call(
        "acquire_shared", holder=holder, attempt=attempt, version=version, code_id=code_id, **name._asdict()
    )
    return Acquired(**reply.fields, **dict(zip(("state", "code"), reply.raw, strict=False)))


def wait_for_release(store: Store, wait_on: str, seconds: float) -> bool:
    return bool(store.with_retry(functools.partial(store.client.blpop, [wait_on], seconds)))


def release(store: Store, name: SharedName, holder: str, attempt: str | None, version: str, state: bytes = b"") -> None:
    """Give up the lock, and store the `state` if there is a new one."""
    raw = [state] if state else []
    store.call("release_shared", raw, holder=holder, attempt=attempt, version=version, **name._asdict())
