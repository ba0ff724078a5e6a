"""Committing, finding and deleting checkpoints. An attempt writes its own file, then moves a fenced pointer."""

import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Literal

from tunequeue.errors import Preempted, ShippingError
from tunequeue.model import Attempt, Checkpoint, Location, Record, RunRecord
from tunequeue.policy.retention import surplus
from tunequeue.store import artifacts, catalog
from tunequeue.store.client import Refused, Store, log, pieces


class _Leftovers(Record):
    checkpoints: dict[int, Checkpoint]
    keep: int
    lent: set[int]  # parents whose children have yet to copy their checkpoints
    litter: list[Location]


def _leftovers(store: Store, study_id: int) -> _Leftovers:
    return store.call("leftovers", study=study_id).read(_Leftovers)


def all_checkpoints(store: Store, study_id: int) -> dict[int, Checkpoint]:
    return _leftovers(store, study_id).checkpoints


def commit(
    store: Store,
    run: RunRecord,
    attempt: Attempt,
    checkpoint: Checkpoint,
    file: Path,
    previous: Checkpoint | None,
    mark: tuple[int, str] | None = None,  # how far the journal must reach for the checkpoint to stand
) -> bool:
    """Store `file` as the trial's checkpoint. Returns whether the attempt is asked to give up its slot."""
    location = checkpoint.location
    # Listed while we still own the trial, so that nothing here can be a later owner's.
    superseded = artifacts.siblings(location)
    if previous and posixpath.dirname(previous.location.path) + previous.location.place != (
        posixpath.dirname(location.path) + location.place
    ):
        superseded += artifacts.siblings(previous.location)
    if location.place != "redis":
        artifacts.put(location, file)
    try:
        reply = store.call(
            "save",
            pieces(file.read_bytes()) if location.place == "redis" else [],
            study=run.study,
            attempt=attempt.id,
            number=attempt.number,
            checkpoint=checkpoint,
            mark=mark,
            most_bytes=artifacts.MOST_IN_REDIS_PER_STUDY,
        )
    except Refused as refusal:
        artifacts.delete(location)
        if refusal.why == "fenced":
            raise Preempted("this attempt no longer owns its trial") from None
        if refusal.why == "rewound":
            raise Preempted("Redis has lost writes that this checkpoint rests on") from None
        raise ShippingError(
            "This study's checkpoints would take more than 1 GB of Redis. "
            "Give artifacts= a place that all hosts reach, or lower keep_checkpoints."
        ) from None
    _delete(superseded)
    return bool(reply.fields["preempt"])


def locate(checkpoint: Checkpoint) -> Location | None:
    """Where its bytes are, if this host can reach them.

    If Redis has lost its latest writes, it points at a file that a later save has replaced. That one serves.
    """
    pointed = checkpoint.location
    if artifacts.exists(pointed):
        return pointed
    writer = posixpath.basename(pointed.path).partition("-")[0]
    later = [
        location
        for location in artifacts.siblings(pointed)
        if posixpath.basename(location.path).startswith(writer)
        and location.path > pointed.path
        and not location.path.endswith(artifacts.PARTIAL)
    ]
    return later[-1] if later else None


def fetch(store: Store, study_id: int, number: int) -> tuple[Literal["object", "file", "folder"], IO[bytes]]:
    """A trial's checkpoint, open for reading."""
    kept = all_checkpoints(store, study_id)
    if number not in kept:
        others = (
            f"These trials have one: {', '.join(map(str, sorted(kept)))}." if kept else "No trial of the study has."
        )
        raise KeyError(
            f"Trial {number} has no checkpoint: it saved none, or is not among the keep_checkpoints best. {others}"
        )
    location = locate(kept[number]) or kept[number].location
    try:
        return kept[number].kind, artifacts.open_bytes(store, study_id, location)
    except FileNotFoundError as error:
        raise ShippingError(
            f"Trial {number}'s checkpoint cannot be read here: {error}. Try where the script ran."
        ) from None


def _delete(locations: Iterable[Location]) -> bool:
    try:
        return all([artifacts.delete(location) for location in locations])  # noqa: C419 (each must be tried)
    except Exception as error:  # any filesystem's errors; what stays is tried again the next time
        log.warning("tunequeue could not delete a file that is no longer needed: %s", error)
        return False


def _with_siblings(location: Location) -> Iterable[Location]:
    yield from artifacts.siblings(location) or [location]


def _remove(store: Store, study_id: int, leftovers: _Leftovers, numbers: Iterable[int]) -> None:
    gone = [n for n in numbers if _delete(_with_siblings(leftovers.checkpoints[n].location))]
    litter = {location.path: True for location in leftovers.litter if _delete([location])}
    if gone or litter:
        store.call("forget", study=study_id, checkpoints=gone, litter=litter)


def collect(store: Store, study_id: int) -> None:
    """Delete ended runs' packages, and the checkpoints of finished trials that are not among the best."""
    leftovers = _leftovers(store, study_id)
    numbers = []
    if leftovers.checkpoints:
        numbers = surplus(leftovers.checkpoints, catalog.by_id(store, study_id).signs, leftovers.keep)
    _remove(store, study_id, leftovers, [number for number in numbers if number not in leftovers.lent])


def delete_all(store: Store, study_id: int) -> None:
    leftovers = _leftovers(store, study_id)
    _remove(store, study_id, leftovers, leftovers.checkpoints)
