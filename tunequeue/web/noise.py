"""Whether the winner's lead is more than what a change of seed makes."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from optuna.trial import FrozenTrial, TrialState

from tunequeue.client.confirm import Candidate
from tunequeue.store import catalog
from tunequeue.web.results import Results


class Lead(NamedTuple):
    """How the winner did against the best of the others, when all were run again."""

    winner: Candidate
    rival: Candidate
    margin: float  # between their means; below zero if the rival did better
    deviation: float  # between seeds
    verdict: Literal["noise", "ahead", "behind"]


class Noise(NamedTuple):
    study_name: str  # of the repeats
    candidates: Sequence[Candidate]
    lead: Lead | None  # none, without two candidates that have two results each


def lead(candidates: Sequence[Candidate], sign: int) -> Lead | None:
    """The winner is the candidate that did best in the search.

    A margin is noise up to one standard deviation between seeds, or two standard errors if that is more.
    """
    measured = [candidate for candidate in candidates if math.isfinite(candidate.std)]
    winner = min(candidates, key=lambda candidate: sign * candidate.search_value, default=None)
    if winner is None or winner not in measured or len(measured) < 2:
        return None
    rival = min((other for other in measured if other is not winner), key=lambda other: sign * other.mean)
    margin = sign * (rival.mean - winner.mean)
    deviation = math.sqrt(statistics.fmean(candidate.std**2 for candidate in (winner, rival)))
    error = math.sqrt(sum(candidate.std**2 / len(candidate.values) for candidate in (winner, rival)))
    if abs(margin) <= max(deviation, 2 * error):
        return Lead(winner, rival, margin, deviation, "noise")
    return Lead(winner, rival, margin, deviation, "ahead" if margin > 0 else "behind")


def measured(results: Results) -> Noise | None:
    """What the study's latest `confirm` found."""
    storage, own = results.storage, results.study
    studies = catalog.all_studies(storage._store)
    names = {f"{name}-confirm-{n + 1}" for name in (own.name, own.first_name) for n in range(len(studies))}
    for study in reversed(studies):
        if study.first_name in names and study.id > own.id and study.complete and len(own.signs) == 1:
            found = _candidates(results, storage.get_all_trials(study.id, deepcopy=False))
            return Noise(study.name, found, lead(found, own.signs[0])) if found else None
    return None


def _candidates(results: Results, repeats: Sequence[FrozenTrial]) -> list[Candidate]:
    """The trials of the search that were run again, in the search's order."""
    found: list[Candidate] = []
    repeats = [repeat for repeat in repeats if repeat.state.is_finished()]
    for trial in results.ranked(results.objectives[0]):
        own = [repeat for repeat in repeats if repeat.system_attrs.get("fixed_params") == trial.params]
        if own and all(trial.params != other.params for other in found):
            values = [repeat.values[0] for repeat in own if repeat.state == TrialState.COMPLETE]
            found.append(Candidate(trial.number, trial.params, trial.values[0], values, len(own) - len(values)))
    return found
