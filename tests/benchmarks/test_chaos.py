"""A short run of benchmarks/chaos, and proof that its checker can say no."""

import copy

import pytest
from chaos import checker, plan, scenarios, unfenced
from chaos.checker import Evidence
from chaos.witness import is_result

pytestmark = pytest.mark.slow


def rules(violations):
    return {violation.rule for violation in violations}


def test_a_search_survives_one_fault_of_each_kind(tmp_path):
    report = scenarios.random_faults(tmp_path, seed=1, trials=40, faults=len(plan.KINDS))

    assert report.violations == []
    assert set(report.figures["faults_by_kind"]) == {kind.name for kind in plan.KINDS}


@pytest.fixture(scope="module")
def takeover(tmp_path_factory):
    return scenarios.stale_writer(tmp_path_factory.mktemp("fenced"), fenced=True)


def test_with_fencing_a_stale_attempt_does_no_harm(takeover):
    assert takeover.violations == []
    assert (takeover.figures["attempts"], takeover.figures["resumed_from_a_checkpoint"]) == (2, 1)


def test_without_fencing_the_checker_reports_stale_writes(tmp_path):
    assert {"stale save", "stale report"} <= rules(scenarios.stale_writer(tmp_path, fenced=False).violations)


def test_a_patch_that_no_longer_applies_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(unfenced, "_PATCHES", [("trials.lua", "a line that has been rewritten", "")])
    with pytest.raises(RuntimeError, match="no longer holds"):
        unfenced.make_copy(tmp_path)


def result(evidence):
    return next(filter(is_result, evidence.journal))


def second_load(evidence):
    return next(event for event in evidence.events if (event["event"], event["attempt"]) == ("loaded", 2))


def first_report(evidence):
    return next(entry for entry in evidence.journal if "intermediate_value" in entry)


FORGERIES = {
    "count": lambda evidence: setattr(evidence, "total", 2),
    "stuck": lambda evidence: evidence.journal.remove(result(evidence)),
    "lost result": lambda evidence: evidence.journal.remove(result(evidence)),
    "doubled result": lambda evidence: evidence.journal.append(result(evidence)),
    "invented result": lambda evidence: result(evidence).update(values=[-1.0]),
    "unexplained failure": lambda evidence: result(evidence).update(state=3, values=None),
    "changed parameters": lambda evidence: second_load(evidence)["params"].update(x=-1.0),
    "lost checkpoint": lambda evidence: second_load(evidence).update(state=None),
    "foreign checkpoint": lambda evidence: second_load(evidence)["state"].update(curve=[-1.0]),
    "wrong reports": lambda evidence: evidence.journal.remove(first_report(evidence)),
}


@pytest.mark.parametrize("rule", FORGERIES)
def test_the_checker_notices(takeover, rule):
    real = takeover.evidence
    forged = Evidence(real.total, *map(copy.deepcopy, (real.journal, real.witnessed, real.events, real.blows)))
    FORGERIES[rule](forged)

    assert rule in rules(checker.check(forged))
