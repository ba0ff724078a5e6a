"""The table of outcomes, for what a trial does to itself. Its GPU rows are with the GPU tests."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import optuna
import pytest
from gates import eventually, is_running
from lab import outcomes, states

import tunequeue
from tunequeue.store import logs


def errors(study):
    return [trial.user_attrs.get("tunequeue:error", "") for trial in study.trials]


def test_returning_pruning_and_each_kind_of_error(pool):
    def objective(trial):
        trial.report(5, 0)
        match trial.number:
            case 0:
                return 1
            case 1:
                raise optuna.TrialPruned
            case 2:
                raise KeyError("my own \udcff")
            case 3:
                sys.exit(3)
            case 4:
                os._exit(4)
        return [float("nan"), None, "0.5", [1, 2], 2][trial.number - 5]

    study = pool.study()
    study.optimize(objective, n_trials=10, max_failures=8)

    assert outcomes(study) == ["complete", "pruned", *["error"] * 7, "complete"]
    assert states(study) == ["COMPLETE", "PRUNED", *["FAIL"] * 7, "COMPLETE"]
    assert study.trials[1].value == 5
    expected = ["raise KeyError(", "exit(3)", "status 4", "returned nan", "returned None", "'0.5'", "[1, 2]"]
    assert [part for part, error in zip(expected, errors(study)[2:9], strict=True) if part not in error] == []


@pytest.mark.slow
def test_failures_in_a_row_raise_the_objectives_own_exception(pool):
    class Diverged(Exception):
        def __init__(self, loss, step):
            super().__init__(f"loss {loss} at {step}")
            self.step = step

    def objective(trial):
        if trial.number not in (0, 2):
            raise Diverged(1e9, trial.number)
        return 0

    study = pool.study()
    with pytest.raises(Diverged, match="at 5") as raised:
        study.optimize(objective, n_trials=50, n_jobs=1, max_failures=3)
    assert raised.value.step == 5
    assert "raise Diverged(1e9, trial.number)" in str(raised.value.__cause__)
    assert len(study.trials) == 6

    with pytest.raises(Diverged):
        study.optimize(objective, n_trials=2)
    study.optimize(objective, n_trials=4, max_failures=2, catch=Diverged)
    assert len(study.trials) == 12


def test_quick_failures_between_slow_successes_are_not_in_a_row(pool, board):
    def objective(trial):
        assert trial.number % 2 == 0
        return board.wait("go") and 1

    study = pool.study()
    run = study.submit(objective, n_trials=6, max_failures=2)
    eventually(lambda: run.status().finished == 3)
    board.post("go")
    run.wait(60)
    assert states(study) == ["COMPLETE", "FAIL"] * 3


def test_a_submitted_run_pauses_after_failures_and_can_be_resumed(pool, board):
    study = pool.study()
    run = study.submit(lambda trial: 1 / len(board.read("mended")), n_trials=4, n_jobs=1, max_failures=2)
    with pytest.raises(ZeroDivisionError):
        run.wait(60)
    assert (run.status().state, run.status().finished) == ("paused", 2)
    assert "too many failures" in run.status().reason

    board.post("mended")
    run.resume()
    run.wait(60)
    assert states(study) == ["FAIL", "FAIL", "COMPLETE", "COMPLETE"]


def test_a_crash_gets_one_retry_with_the_same_parameters(pool, board):
    def objective(trial):
        board.post(f"trial-{trial.number}", x=trial.suggest_float("x", 0, 1))
        if trial.number == 0:
            ctypes.string_at(0)
        if tunequeue.current().attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    study = pool.study()
    study.optimize(objective, n_trials=2)

    assert outcomes(study) == ["crashed", "complete"]
    assert "SIGSEGV" in errors(study)[0]
    assert "ctypes" in pool.cli("logs", study.study_name, 0)  # where it crashed
    for trial in study.trials:
        assert [post["x"] for post in board.read(f"trial-{trial.number}")] == [trial.params["x"]] * 2
        assert trial.user_attrs["tunequeue:attempts"] == 2


def test_a_run_of_crashes_raises_an_error_that_names_the_signal(pool):
    with pytest.raises(tunequeue.TrialError, match="SIGABRT"):
        pool.study().optimize(lambda trial: os.abort(), n_trials=1)


@pytest.mark.slow
def test_time_limits_fail_a_trial_with_the_stack_where_it_hung(pool):
    def hangs_holding_the_interpreter(trial):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return sum(range(10**15))

    def reports_for_ever(trial):
        for step in range(10**9):
            trial.report(0, step)
            time.sleep(0.1)

    study = pool.study()
    run = study.submit(
        lambda trial: [hangs_holding_the_interpreter, reports_for_ever, lambda trial: 0][trial.number](trial),
        n_trials=3,
        stall_timeout=3,
        trial_timeout=6,
    )
    run.wait(100)
    assert outcomes(study) == ["timeout", "timeout", "complete"]
    stalled, endless, _ = errors(study)
    assert "stall_timeout" in stalled and "in hangs_holding_the_interpreter" in stalled
    assert "trial_timeout" in endless and "in reports_for_ever" in endless


@pytest.mark.slow
def test_a_flood_of_output_keeps_its_head_and_tail(pool):
    def objective(trial):
        print("first words")
        for _ in range(200):
            os.write(1, b"\xff" + b"x" * 100_000)
        print("last words", file=sys.stderr)
        return 0

    study = pool.study()
    study.optimize(objective, n_trials=1)
    kept = pool.cli("logs", study.study_name, 0)
    assert kept.startswith("first words\n") and kept.endswith("last words\n")
    assert f"{20_000_200 + 23 - logs.HEAD_BYTES - logs.TAIL_BYTES:,} bytes of output left out" in kept


def test_detached_children_end_with_their_own_trial_and_no_other(pool, board):
    def objective(trial):
        daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True, env={})
        board.post(f"child-{trial.number}", child=int(daemon.stdout))
        board.wait(f"child-{1 - trial.number}")
        if trial.number == 1:
            board.wait("go")
        return 0

    study = pool.study()
    run = study.submit(objective, n_trials=2)
    eventually(lambda: run.status().finished == 1)
    first, second = (board.read(f"child-{number}")[0]["child"] for number in range(2))
    assert (is_running(first), is_running(second)) == (False, True)
    board.post("go")
    run.wait(60)
    assert not is_running(second)


@pytest.mark.slow
def test_exit_hooks_and_threads_finish_and_a_forked_child_gives_no_result(pool, board):
    def objective(trial):
        atexit.register(print, "hook")
        threading.Timer(0.2, print, ["thread"]).start()
        if (child := os.fork()) == 0:
            return 666
        os.waitpid(child, 0)
        return 1

    study = pool.study()
    study.optimize(objective, n_trials=1)
    assert study.best_value == 1
    assert pool.cli("logs", study.study_name, 0) == "thread\nhook\n"


@pytest.mark.slow
def test_a_trial_that_takes_down_three_workers_fails(lab, board):
    def objective(trial):
        if trial.number == 0:
            board.post("started")
            board.wait("never", seconds=600)
        return 0

    study = lab.study()
    run = study.submit(objective, n_trials=2, n_jobs=1)
    for losses in range(1, 4):
        worker = lab.worker()
        board.wait("started", losses)
        worker.kill()
    lab.worker()
    run.wait(60)
    assert outcomes(study) == ["crashed", "complete"]
    assert "3 workers" in errors(study)[0]


def test_code_that_dies_on_import_spends_no_trial(pool):
    pool.write(
        "fragile.py", "import os\ndef objective(trial): return 0\nif 'CUDA_VISIBLE_DEVICES' in os.environ: os.abort()"
    )
    script = pool.script("import fragile; tunequeue.create_study(study_name='fragile').optimize(fragile.objective)")
    assert script.wait() == 1
    assert "before any trial" in script.output and "SIGABRT" in script.output
    assert pool.load("fragile").trials == []
