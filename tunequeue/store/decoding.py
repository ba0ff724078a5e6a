"""Decoding records one by one, so that a bad or a newer one is set aside and holds up no other."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from tunequeue.model import PROTOCOL, Attempt, Location, PoolSnapshot, Process, Record, RunRecord, Worker
from tunequeue.store.client import Reply, from_lua

T = TypeVar("T")


class _RunHeader(Record):
    """The fields that a run has in every protocol."""

    study: int = 0
    study_name: str = "?"
    protocol: int = 1


def pairs(listed: Sequence[bytes]) -> Iterator[tuple[str, bytes]]:
    """The fields and values of a hash, as Redis lists them."""
    return ((field.decode(errors="replace"), value) for field, value in zip(listed[::2], listed[1::2], strict=True))


def each(records: Sequence[bytes], kind: type[T]) -> list[T]:
    """Those of the records that can be read."""
    found = []
    for record in records:
        with contextlib.suppress(ValueError):
            found.append(from_lua(record, kind))
    return found


def run(id: str, record: bytes) -> RunRecord:
    """The run, or one that stands in for it and says in `set_aside` why this process cannot work on it."""
    try:
        if (decoded := from_lua(record, RunRecord)).protocol <= PROTOCOL:
            return decoded
        reason = ""
    except ValueError as error:
        reason = f"its record cannot be read ({error}); stop it, or run `HDEL tunequeue:runs {id}` in Redis"
    header = next(iter(each([record], _RunHeader)), _RunHeader())
    if header.protocol > PROTOCOL:
        reason = f"it needs protocol {header.protocol}, and this tunequeue has {PROTOCOL}; upgrade tunequeue"
    unknown = dict.fromkeys(("python", "code", "seed"), "")
    nobody, nowhere = Process("", 0, "", -1), Location("redis", "")
    fields = {**msgspec.structs.asdict(header), **unknown, "package": nowhere, "caller": nobody}
    return RunRecord(id=id, set_aside=reason, **fields)


def pool(reply: Reply) -> PoolSnapshot:
    snapshot, (workers, attempts, runs) = reply.read(PoolSnapshot), reply.raw

    def readable(listed: Sequence[bytes], kind: type[T]) -> Iterator[T]:
        for id, record in pairs(listed):
            try:
                yield from_lua(record, kind)
            except ValueError as error:
                snapshot.set_aside.append(f"{kind.__name__} {id} is set aside, as its record cannot be read ({error}).")

    snapshot.runs = [run(id, record) for id, record in pairs(runs)]
    snapshot.workers = list(readable(workers, Worker))
    live = {run.id for run in snapshot.runs}
    snapshot.attempts = [attempt for attempt in readable(attempts, Attempt) if attempt.run in live]
    return snapshot
