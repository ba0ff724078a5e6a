"""The operations on runs, attempts and workers. The rules that they follow are in lua/."""

import contextlib
from typing import Literal

import msgspec

from tunequeue.errors import OptionError, Released, Vacate
from tunequeue.model import Attempt, Checkpoint, Gpus, History, Pool, Record, Run, Usage, Worker
from tunequeue.policy.gangs import Presence, weight
from tunequeue.policy.outcomes import Ending, Verdict
from tunequeue.schedulers.pbt.decisions import Fate, Regrouping
from tunequeue.store.client import Link, Refused, pieces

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
    run: Run
    fate: Fate | None
    leave: bool


class Progress(Record):
    run: Run
    finished: list[int]


def snapshot(link: Link) -> Pool:
    return link.call("snapshot").read(Pool)


def submit(link: Link, run: Run, package: bytes = b"") -> None:
    try:
        link.call("submit", pieces(package), run=run)
    except Refused:
        raise KeyError(f"The study {run.study_name!r} has been deleted. Create it again.") from None


def watch(link: Link, run: Run, seen: int = 0) -> Progress | None:
    """The run, and the trials that it finished after the first `seen`. None if Redis has lost it."""
    try:
        return link.call("watch", study=run.study, run=run.id, seen=seen).read(Progress)
    except Refused as refusal:
        if refusal.why == "no_study":
            raise KeyError(f"The study {run.study_name!r} is gone: deleted, or lost with Redis's data.") from None
        return None


def current_record(link: Link, run: Run) -> Run:
    watched = watch(link, run, seen=2**31)
    return watched.run if watched else run


def latest_failure(link: Link, run: Run) -> Ending:
    return msgspec.json.decode(link.call("run_error", study=run.study, run=run.id).raw[0], type=Ending)


def steer(link: Link, run_id: str, action: Action, **details: object) -> None:
    link.call("steer", run=run_id, action=action, **details)


def stop_trial(link: Link, study_id: int, number: int) -> None:
    try:
        link.call("stop_trial", study=study_id, number=number)
    except Refused as refusal:
        state = "has finished already" if refusal.why == "finished" and number >= 0 else "does not exist"
        raise OptionError(f"Trial {number} {state}. `tunequeue trials` lists them.") from None


def beat(link: Link, worker: Worker, news: bool = False) -> Pool:
    raw = [msgspec.json.encode(worker)]
    return link.call("beat", raw, worker=worker.id, lost_after=worker.lost_after, news=news).read(Pool)


def remove_worker(link: Link, worker_id: str, how: Literal["lost", "left"], if_lapsed: bool = False) -> bool:
    return bool(link.call("remove_worker", worker=worker_id, how=how, if_lapsed=if_lapsed).fields["removed"])


def lead(link: Link, worker_id: str, round_id: str) -> Pool | None:
    """The snapshot for a round of dispatching, or None if another worker holds the lease."""
    try:
        return link.call("lead", worker=worker_id, round=round_id).read(Pool)
    except Refused:
        return None


def dispatch(
    link: Link, round_id: str, starts: list[tuple[Attempt, Gpus | None]], vacate: dict[str, bool]
) -> list[Attempt]:
    """Returns the attempts that were made: none if the lease has moved since the snapshot."""
    items = [{"attempt": attempt} | ({} if gpus is None else {"gpus": gpus}) for attempt, gpus in starts]
    try:
        made = set(link.call("dispatch", round=round_id, starts=items, vacate=vacate).read(list[str]))
    except Refused:
        return []
    return [attempt for attempt, _ in starts if attempt.id in made]


def meet(link: Link, attempt: Attempt, own: Presence) -> list[Presence]:
    """The gang's roster by rank, or nothing while some have yet to come."""
    try:
        lines = link.call("meet", [msgspec.json.encode(own)], attempt=attempt.id).raw
    except Refused:
        raise Released from None
    return [msgspec.json.decode(line, type=Presence) for line in lines] if all(lines) else []


def claim(
    link: Link, attempt: Attempt, claim_id: str, host: str, may_create: bool = True, cards: list[str] | None = None
) -> Claim | None:
    """None if no trial is waiting and none may be made. `cards` are a whole gang's."""
    gpus = msgspec.json.encode(cards or attempt.cards).decode()  # as text, since Lua has no empty list
    try:
        reply = link.call("claim", attempt=attempt.id, claim=claim_id, host=host, gpus=gpus, may_create=may_create)
    except Refused as refusal:
        if refusal.why == "nothing_waiting":
            return None
        raise Vacate("the run no longer wants this attempt") from None
    return reply.read(Claim)


def arrive(link: Link, attempt: Attempt, round: int, value: str) -> Meeting:
    try:
        return link.call("arrive", attempt=attempt.id, number=attempt.number, round=round, value=value).read(Meeting)
    except Refused:
        raise Vacate("this attempt no longer owns its trial") from None


def regroup(link: Link, run: Run, decided: Regrouping) -> None:
    link.call("regroup", run=run.id, meeting=run.meetings, **decided._asdict())


def history(link: Link, attempt_id: str) -> History:
    return msgspec.convert(link.call("history", attempt=attempt_id).fields, History)


def finish(link: Link, attempt: Attempt, ending: Ending, verdict: Verdict, usage: Usage | None = None) -> bool:
    """Free the attempt's slot and apply the verdict. Returns whether a finished trial has left a checkpoint."""
    usage = usage or Usage()
    attrs: dict[str, object] = {"peak_gpu_mib": usage.gpu_mib} if usage.gpu_mib else {}
    if verdict.explanation:
        ending = msgspec.structs.replace(ending, message=verdict.explanation)
        attrs["error"] = f"{ending.message[:_LONGEST_ERROR]}\n\n{ending.traceback[-_LONGEST_ERROR:]}".strip()
    telling = usage.warm or ending.kind in ("complete", "pruned")
    with contextlib.suppress(Refused):
        reply = link.call(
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
