"""One typed function for each operation on a study's journal, and on its shared sampler and pruner."""

import functools
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from tunequeue.model import Record, Release, Write
from tunequeue.store.client import Rider, Store


class Fence(NamedTuple):
    """Writes that carry this are refused once the attempt no longer owns the trial."""

    attempt: str
    number: int


class Appended(Record):
    length: int  # of the whole journal
    rejected: str = ""  # why a write was not taken


class SharedName(NamedTuple):
    study: int
    what: Literal["sampler", "pruner"]
    origin: str | None = None  # None: the one last offered


class Acquired(Record):
    wait_on: str = ""  # if another has the lock: the list that wakes this waiter when it is handed the lock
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


def exchange(
    store: Store,
    study_id: int,
    mark: tuple[int, str],
    writes: Sequence[Write],
    fence: Fence | None,
    release: Release | None = None,
) -> Appended:
    """Append the writes that the journal lacks after `mark`, and give up a lock."""
    raw, notes = [write.entry for write in writes], [write.note for write in writes]
    args: dict[str, object] = fence._asdict() if fence else {}
    if release:
        raw.append(release.state)
        fields = msgspec.structs.asdict(release) | {"study": study_id, "state": None}
        args["release"] = {name: value for name, value in fields.items() if value is not None}
    reply = store.call("journal", raw, study=study_id, read=mark[0], digest=mark[1], notes=notes, **args)
    return reply.read(Appended)


def entries_rider(study_id: int, first: int, count: int) -> Rider:
    """Reads entries outside the Lua script, since Redis hashes every byte that passes through that."""
    return Rider(lambda pipeline: pipeline.lrange(f"tunequeue:study:{study_id}:journal", first, first + count - 1))


def offer(store: Store, name: SharedName, state: bytes, code: bytes, code_id: str, run: str | None) -> None:
    version = os.urandom(8).hex()
    store.call("offer_shared", [state, code], run=run, code_id=code_id, version=version, **name._asdict())


def origins(store: Store, name: SharedName) -> list[str]:
    """Those of the study's samplers, or of its pruners. The one last offered is last."""
    return [origin.decode() for origin in store.call("shared_origins", study=name.study, what=name.what).raw]


def acquire(
    store: Store, name: SharedName, holder: str | None, attempt: str | None, version: str, code_id: str
) -> Acquired:
    """Read the object, and with a `holder` take its lock or join the queue for it."""
    known = {"version": version, "code_id": code_id, "round_trip": store.round_trip}
    reply = store.call("acquire_shared", holder=holder, attempt=attempt, **known, **name._asdict())
    return Acquired(**reply.fields, **dict(zip(("state", "code"), reply.raw, strict=False)))


def wait_for_lock(store: Store, wait_on: str, seconds: float) -> bool:
    return bool(store.with_retry(functools.partial(store.client.blpop, [wait_on], seconds)))


def give_up_lock(store: Store, name: SharedName, holder: str, attempt: str | None) -> None:
    """Leave the lock or the queue for it, and store nothing."""
    store.call("release_shared", holder=holder, attempt=attempt, **name._asdict())
