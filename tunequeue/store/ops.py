"""The operations on runs, attempts and workers. The rules that they follow are in lua/."""

import contextlib
from typing import Literal

import msgspec

from tunequeue.errors import OptionError, Preempted, Released
from tunequeue.model import Attempt, Checkpoint, GpuRequest, History, PoolSnapshot, Record, RunRecord, Usage, Worker
from tunequeue.policy.gangs import RankInfo, weight
from tunequeue.policy.outcomes import Ending, Verdict
from tunequeue.schedulers.pbt.decisions import Fate, Regrouping
from tunequeue.store.client import Refused, Store, pieces

Action = Literal["acknowledge", "unshared", "note", "pause", "resume", "close", "stop", "interrupt"]
_LONGEST_ERROR = 8000


class Claim(Record):
    number: int
    tries: int
    seed: int
    old_code: str = ""  # what it last ran with, if that differs
    checkpoint: Checkpoint | None = None
    parent: int | None = None  # whose checkpoint that is, if not its own


class Meeting(Record):
    run: RunRecord
    fate: Fate | None
    leave: bool


class RunProgress(Record):
    run: RunRecord
    finished: list[int]


def snapshot(store: Store) -> PoolSnapshot:
    return store.call("snapshot").read(PoolSnapshot)


def submit(store: Store, run: RunRecord, package: bytes = b"") -> None:
    try:
        store.call("submit", pieces(package), run=run)
    except Refused:
        raise KeyError(f"The study {run.study_name!r} has been deleted. Create it again.") from None


def watch(store: Store, run: RunRecord, seen: int = 0) -> RunProgress | None:
    """The run, and the trials that it finished after the first `seen`. None if Redis has lost it."""
    try:
        return store.call("watch", study=run.study, run=run.id, seen=seen).read(RunProgress)
    except Refused as refusal:
        if refusal.why == "no_study":
            raise KeyError(f"The study {run.study_name!r} is gone: deleted, or lost with Redis's data.") from None
        return None


def current_record(store: Store, run: RunRecord) -> RunRecord:
    watched = watch(store, run, seen=2**31)
    return watched.run if watched else run


def latest_failure(store: Store, run: RunRecord) -> Ending:
    return msgspec.json.decode(store.call("run_error", study=run.study, run=run.id).raw[0], type=Ending)


def steer(store: Store, run_id: str, action: Action, **details: object) -> None:
    store.call("steer", run=run_id, action=action, **details)


def stop_trial(store: Store, study_id: int, number: int) -> None:
    try:
        store.call("stop_trial", study=study_id, number=number)
    except Refused as refusal:
        state = "has finished already" if refusal.why == "finished" and number >= 0 else "does not exist"
        raise OptionError(f"Trial {number} {state}. `tunequeue trials` lists them.") from None


def heartbeat(store: Store, worker: Worker, news: bool = False) -> PoolSnapshot:
    raw = [msgspec.json.encode(worker)]
    return store.call("heartbeat", raw, worker=worker.id, lost_after=worker.lost_after, news=news).read(PoolSnapshot)


def remove_worker(store: Store, worker_id: str, how: Literal["lost", "left"], if_lapsed: bool = False) -> bool:
    return bool(store.call("remove_worker", worker=worker_id, how=how, if_lapsed=if_lapsed).fields["removed"])


def acquire_dispatcher_lease(store: Store, worker_id: str, round_id: str) -> PoolSnapshot | None:
    """The snapshot for a round of dispatching, or None if another worker holds the lease."""
    try:
        return store.call("acquire_dispatcher_lease", worker=worker_id, round=round_id).read(PoolSnapshot)
    except Refused:
        return None


def dispatch(
    store: Store, round_id: str, starts: list[tuple[Attempt, GpuRequest | None]], preempt: dict[str, bool]
) -> list[Attempt]:
    """Returns the attempts that were made: none if the lease has moved since the snapshot."""
    items = [{"attempt": attempt} | ({} if gpus is None else {"gpus": gpus}) for attempt, gpus in starts]
    try:
        made = set(store.call("dispatch", round=round_id, starts=items, preempt=preempt).read(list[str]))
    except Refused:
        return []
    return [attempt for attempt, _ in starts if attempt.id in made]


def join_gang(store: Store, attempt: Attempt, own: RankInfo) -> list[RankInfo]:
    """The gang's roster by rank, or nothing while some have yet to come."""
    try:
        lines = store.call("join_gang", [msgspec.json.encode(own)], attempt=attempt.id).raw
    except Refused:
        raise Released from None
    return [msgspec.json.decode(line, type=RankInfo) for line in lines] if all(lines) else []


def claim(
    store: Store, attempt: Attempt, claim_id: str, host: str, may_create: bool = True, cards: list[str] | None = None
) -> Claim | None:
    """None if no trial is waiting and none may be made. `cards` are a whole gang's."""
    gpus = msgspec.json.encode(cards or attempt.cards).decode()  # as text, since Lua has no empty list
    try:
        reply = store.call("claim", attempt=attempt.id, claim=claim_id, host=host, gpus=gpus, may_create=may_create)
    except Refused as refusal:
        if refusal.why == "nothing_waiting":
            return None
        raise Preempted("the run no longer wants this attempt") from None
    return reply.read(Claim)


def arrive(store: Store, attempt: Attempt, round: int, value: str) -> Meeting:
    try:
        return store.call("arrive", attempt=attempt.id, number=attempt.number, round=round, value=value).read(Meeting)
    except Refused:
        raise Preempted("this attempt no longer owns its trial") from None


def regroup(store: Store, run: RunRecord, decided: Regrouping) -> None:
    store.call("regroup", run=run.id, meeting=run.meetings, **decided._asdict())


def history(store: Store, attempt_id: str) -> History:
    return msgspec.convert(store.call("history", attempt=attempt_id).fields, History)


def finish(store: Store, attempt: Attempt, ending: Ending, verdict: Verdict, usage: Usage | None = None) -> bool:
    """Free the attempt's slot and apply the verdict. Returns whether a finished trial has left a checkpoint."""
    usage = usage or Usage()
    attrs: dict[str, object] = {"peak_gpu_mib": usage.gpu_mib} if usage.gpu_mib else {}
    if verdict.explanation:
        ending = msgspec.structs.replace(ending, message=verdict.explanation)
        attrs["error"] = f"{ending.message[:_LONGEST_ERROR]}\n\n{ending.traceback[-_LONGEST_ERROR:]}".strip()
    telling = usage.warm or ending.kind in ("complete", "pruned")
    with contextlib.suppress(Refused):
        reply = store.call(
            "finish",
            [msgspec.json.encode(ending)],
            attempt=attempt.id,
            number=attempt.number,
            orphaned=attempt.orphaned,
            kind=ending.kind,
            weight=weight(ending, attempt.index),
            verdict=verdict,
            attrs=attrs,
            values=ending.values or None,
            infeasible=ending.infeasible,
            mark=ending.mark,
            gpu_mib=usage.gpu_mib if telling and usage.gpu_mib else None,
            ram_mib=usage.ram_mib if telling and usage.ram_mib else None,
        )
        return bool(reply.fields.get("collect"))
    return False
