"""Holds the study against the trials' own record. Pure: evidence in, violations out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import optuna
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from chaos.faults import Blow
from chaos.witness import is_result
from tunequeue.optuna_ext.entries import Op

_CRASHES_TO_FAIL, _LOSSES_TO_FAIL = 2, 3  # from the table of outcomes, and so not taken from the code under test
_DYING_SECONDS = 2  # a killed worker's trials may still claim for a moment


class Violation(NamedTuple):
    rule: str
    detail: str


class _Entries(BaseJournalBackend):
    def __init__(self, entries: list[dict]) -> None:
        self._entries = entries

    def read_logs(self, log_number_from: int) -> list[dict]:
        return self._entries[log_number_from:]

    def append_logs(self, logs: list[dict]) -> None:
        raise NotImplementedError("the evidence is only read")


class Evidence:
    def __init__(self, total: int, journal: list[dict], witnessed: list[dict], events: list[dict], blows: list[Blow]):
        self.total, self.journal, self.witnessed, self.events, self.blows = total, journal, witnessed, events, blows

    @cached_property
    def trials(self) -> list[FrozenTrial]:
        """As Optuna's own reader sees them."""
        if not self.journal:
            return []
        return optuna.load_study(study_name="chaos", storage=JournalStorage(_Entries(self.journal))).trials

    @cached_property
    def unsettled(self) -> frozenset[int]:
        return frozenset().union(*(blow.unsettled for blow in self.blows))


def check(evidence: Evidence) -> list[Violation]:
    found = [*_count(evidence), *_lost_results(evidence), *_late_entries(evidence)]
    by_trial = defaultdict(list)
    for event in evidence.events:
        by_trial[event["trial"]].append(event)
    for trial in evidence.trials:
        events = by_trial[trial.number]
        own = [*_result(trial, events, evidence), *_foreign_checkpoints(events)]
        if trial.number not in evidence.unsettled:  # a cut may take back parameters, saves and a change of owner
            own += [*_parameters(trial, events), *_resumptions(events), *_late_saves(events), *_reports(trial, events)]
        found += [Violation(rule, f"trial {trial.number}: {detail}") for rule, detail in own]
    return found


def _only(kind: str, events: list[dict]) -> list[dict]:
    return [event for event in events if event["event"] == kind]


def _count(evidence: Evidence) -> Iterator[Violation]:
    if len(evidence.trials) != evidence.total:
        yield Violation("count", f"the study has {len(evidence.trials)} trials, not {evidence.total}")
    results = Counter(entry["trial_id"] for entry in evidence.journal if is_result(entry))
    for trial in evidence.trials:
        if not trial.state.is_finished():
            yield Violation("stuck", f"trial {trial.number} is {trial.state.name}")
        elif results[trial.number] != 1:
            yield Violation("doubled result", f"trial {trial.number} has {results[trial.number]} results")


def _lost_results(evidence: Evidence) -> Iterator[Violation]:
    final = {entry["trial_id"]: entry for entry in evidence.journal if is_result(entry)}
    for entry in filter(is_result, evidence.witnessed):
        if final.get(entry["trial_id"]) != entry:
            yield Violation("lost result", f"{entry} was seen, and is now {final.get(entry['trial_id'])}")


def _restorable(evidence: Evidence) -> set[float]:
    """After a cut, the next attempt repeats the last report of a save that was made before it began."""
    latest: dict[int, int] = defaultdict(int)
    values = set()
    for event in evidence.events:
        latest[event["trial"]] = max(latest[event["trial"]], event["attempt"])
        in_time = event["attempt"] == latest[event["trial"]]
        if event["event"] == "saving" and in_time and event["trial"] in evidence.unsettled:
            values.add(event["state"]["curve"][-1])
    return values


def _late_entries(evidence: Evidence) -> Iterator[Violation]:
    """The whole part of a reported value is the attempt that reported it."""
    owners: dict[int, int] = defaultdict(int)
    restorable = _restorable(evidence)
    for entry in evidence.journal:
        if entry.get("intermediate_value") in restorable:
            continue
        if entry["op_code"] == Op.TRIAL_USER_ATTR and "tunequeue:attempts" in entry["user_attr"]:
            owners[entry["trial_id"]] = entry["user_attr"]["tunequeue:attempts"]
        elif entry["op_code"] == Op.REPORT and int(entry["intermediate_value"]) < owners[entry["trial_id"]]:
            yield Violation("stale report", f"{entry} came after attempt {owners[entry['trial_id']]} took the trial")


def _result(trial: FrozenTrial, events: list[dict], evidence: Evidence) -> Iterator[Violation]:
    if trial.state == TrialState.FAIL:
        if not _is_explained(trial, events, evidence):
            yield Violation("unexplained failure", trial.user_attrs.get("tunequeue:error", ""))
    elif trial.state.is_finished() and not _producers(trial, events):
        yield Violation("invented result", f"no attempt produced {trial.state.name} {trial.value} at {trial.params}")


def _producers(trial: FrozenTrial, events: list[dict]) -> list[dict]:
    stored = [trial.state.name, trial.value], trial.params
    return [event for event in _only("produced", events) if (event["result"], event["params"]) == stored]


def _is_explained(trial: FrozenTrial, events: list[dict], evidence: Evidence) -> bool:
    if trial.user_attrs.get("tunequeue:outcome") != "crashed":
        return False
    creations = [entry for entry in evidence.journal if entry["op_code"] == Op.CREATE_TRIAL]
    born = datetime.fromisoformat(creations[trial.number]["datetime_start"]).timestamp()
    died = trial.datetime_complete.timestamp()
    if "went down under it" in trial.user_attrs["tunequeue:error"]:
        meanwhile = [blow for blow in evidence.blows if blow.start <= died and born <= blow.end + _DYING_SECONDS]
        losses = [
            b for b in meanwhile if b.action in ("kill", "lose") and b.target in ("fork server", "worker", "host")
        ]
        return len(losses) >= _LOSSES_TO_FAIL
    # A process that was killed before it could write to the record may have been this trial's.
    others = {event["pid"] for event in evidence.events} - {event["pid"] for event in events}
    kills = [blow for blow in evidence.blows if (blow.action, blow.target) == ("kill", "trial")]
    return sum(b.start <= died and born <= b.end and b.pids[0] not in others for b in kills) >= _CRASHES_TO_FAIL


def _parameters(trial: FrozenTrial, events: list[dict]) -> Iterator[Violation]:
    for event in _only("loaded", events):
        if event["params"] != trial.params:
            yield Violation("changed parameters", f"attempt {event['attempt']}: {event['params']}, not {trial.params}")


def _foreign_checkpoints(events: list[dict]) -> Iterator[Violation]:
    offered = [event["state"] for event in _only("saving", events)]
    for event in _only("loaded", events):
        if (state := event["state"]) and (state not in offered or state["params"] != event["params"]):
            yield Violation("foreign checkpoint", f"attempt {event['attempt']} at {event['params']} loaded {state}")


def _age(state: dict | None) -> tuple[int, int]:
    return (state["attempt"], len(state["curve"])) if state else (0, 0)


def _resumptions(events: list[dict]) -> Iterator[Violation]:
    """A later save than the last acknowledged one will do too: its attempt died before it heard back."""
    for event in _only("loaded", events):
        earlier = [saved["state"] for saved in _only("saved", events) if saved["attempt"] < event["attempt"]]
        last = max(earlier, key=_age, default=None)
        if _age(event["state"]) < _age(last):
            yield Violation("lost checkpoint", f"attempt {event['attempt']} loaded {event['state']}, not {last}")


def _late_saves(events: list[dict]) -> Iterator[Violation]:
    owner, owner_when_sent = 0, {}
    for event in events:
        if event["event"] == "began":
            owner = max(owner, event["attempt"])
        elif event["event"] == "saving":
            owner_when_sent[event["pid"]] = owner
        elif event["event"] == "saved" and owner_when_sent[event["pid"]] > event["attempt"]:
            yield Violation("stale save", f"attempt {event['attempt']} saved after attempt {owner} had begun")


def _reports(trial: FrozenTrial, events: list[dict]) -> Iterator[Violation]:
    curves = [dict(enumerate(event["curve"])) for event in _producers(trial, events)]
    if curves and trial.intermediate_values not in curves:
        yield Violation("wrong reports", f"the study has {trial.intermediate_values}, and its result {curves[-1]}")
