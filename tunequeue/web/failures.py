"""Failed trials, grouped by their cause."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optuna.trial import FrozenTrial, TrialState

from tunequeue.util.text import short
from tunequeue.web.parameters import is_number

# What differs between two trials that failed for one reason: addresses, paths, and numbers with their units of size.
_PARTICULARS = re.compile(r"0x[0-9a-f]+|(?<!\w)/[^\s'\":,]+|-?\d[\d.,]*(e[-+]?\d+)?( ?([KMGT]i?B|bytes))?")
_FEWEST_FOR_A_PATTERN = 3


class Failure(NamedTuple):
    outcome: str
    headline: str
    error: str  # of the first of the trials
    numbers: list[int]
    pattern: list[str]  # what holds for all of these trials and for no complete one


def error_of(trial: FrozenTrial) -> str:
    """Its error, or nothing if it has not failed. One that ran out of memory is PRUNED, and has one too."""
    if error := trial.user_attrs.get("tunequeue:error"):
        return str(error).strip()
    if trial.state != TrialState.FAIL:
        return ""
    by_hand = trial.user_attrs.get("tunequeue:outcome") == "stopped"
    return "It was marked as failed by hand." if by_hand else "No error was recorded."


def failures(trials: Sequence[FrozenTrial]) -> list[Failure]:
    """The commonest cause first. An error is known by its first line and its last, where a program names its own."""
    groups: dict[tuple[str, str], list[FrozenTrial]] = {}
    for trial in trials:
        if lines := error_of(trial).splitlines():
            outcome = str(trial.user_attrs.get("tunequeue:outcome", "error"))
            groups.setdefault((outcome, _PARTICULARS.sub("#", f"{lines[0]}\n{lines[-1]}")), []).append(trial)
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    found = []
    for (outcome, _), failed in sorted(groups.items(), key=lambda group: -len(group[1])):
        error, numbers = error_of(failed[0]), [trial.number for trial in failed]
        found.append(Failure(outcome, _headline(error), error, numbers, list(_pattern(failed, complete))))
    return found


def _headline(error: str) -> str:
    lines = error.partition("\n\n")[0].splitlines()  # the message, without its traceback
    return lines[0] if len(lines) == 1 else f"{lines[0]} … {lines[-1].strip()}"


def _pattern(failed: Sequence[FrozenTrial], complete: Sequence[FrozenTrial]) -> Iterator[str]:
    if len(failed) < _FEWEST_FOR_A_PATTERN:
        return
    for name in failed[0].params:
        bad, good = ([trial.params[name] for trial in group if name in trial.params] for group in (failed, complete))
        if len(bad) < len(failed) or len(good) < _FEWEST_FOR_A_PATTERN:
            continue
        if all(value == bad[0] for value in bad) and bad[0] not in good:
            yield f"{name} = {short(bad[0])}"
        elif all(map(is_number, (*bad, *good))):
            if min(bad) > max(good):
                yield f"{name} ≥ {short(min(bad))}"
            elif max(bad) < min(good):
                yield f"{name} ≤ {short(max(bad))}"
