"""Looking at results from the command line."""

import contextlib
import csv
import io
import os
import re
import subprocess
import sys
import termios

import optuna
import pytest

import tunequeue

NAME = "a b/[red]\x1b[2J{c}*"


@pytest.mark.slow
def test_results_as_tables_json_and_csv_with_users_text_kept_as_text(pool):
    def objective(trial):
        trial.suggest_categorical("value", ["=cmd()"])
        trial.suggest_int("n", -2, -2)
        print("\x1b[31mred\x1b[0m \x1b]0;title\x07 é")
        for step in range(2):
            trial.report(step / 3, step)
            tunequeue.log(step, loss=float("nan"))
        tunequeue.log(1, speed=7)
        if trial.number == 0:
            raise optuna.TrialPruned
        return 0.1 + 0.2

    pool.study(NAME).optimize(objective, n_trials=2)

    for command in ("studies", "trials", "best", "logs"):
        shown = pool.cli(command, *([] if command == "studies" else [NAME]))
        assert "\x1b" not in shown and "\x07" not in shown
        assert {"studies": "a b/[red]\\x1b[2J{c}*", "logs": "==> trial 1 <==\nred "}.get(command, "=cmd()") in shown

    best = pool.cli_json("best", NAME)
    assert (best["number"], best["values"], best["params"]) == (1, [0.1 + 0.2], {"value": "=cmd()", "n": -2})
    rows = list(csv.DictReader(io.StringIO(pool.cli("trials", NAME, "--csv"))))
    assert [(row["state"], row["value"], row["params.value"], row["n"]) for row in rows] == [
        ("PRUNED", str(1 / 3), "'=cmd()", "-2"),
        ("COMPLETE", str(0.1 + 0.2), "'=cmd()", "-2"),
    ]
    history = pool.cli("trials", NAME, "--history", "--csv").splitlines()
    assert history[:3] == ["number,step,value,loss,speed", "0,0,0.0,nan,", f"0,1,{1 / 3},nan,7.0"]
    assert pool.cli_json("trials", NAME, "--history")[0]["metrics"] == {"loss": "NaN"}

    assert "no trial 9" in pool.cli("logs", NAME, 9, status=1)
    assert "Nothing was deleted" in pool.cli("delete", NAME, status=1)
    assert "2 trials" in pool.cli("delete", NAME, stdin="y\n")
    assert "no study named" in pool.cli("trials", NAME, status=1)


def test_best_shows_the_front_of_several_objectives_or_says_that_there_is_none(lab):
    study = lab.study("pair", directions=["minimize", "maximize"])
    assert "no complete" in lab.cli("best", "pair", status=1)
    for values in ([1, 1], [2, 2], [3, 0]):
        study.tell(study.ask(), values)
    assert [trial["number"] for trial in lab.cli_json("best", "pair")] == [0, 1]
    assert "value_1" in lab.cli("trials", "pair")


def test_logs_follow_a_running_trial_to_its_end(pool, board):
    def objective(trial):
        os.write(1, "early é".encode()[:-1])
        board.wait("go")
        os.write(1, "é late".encode()[1:])
        return 0

    study = pool.study()
    study.submit(objective, n_trials=1)
    follower = pool.start([sys.executable, "-m", "tunequeue", "logs", study.study_name, 0, "-f", "--url", pool.url])
    follower.says("early")
    board.post("go")
    assert follower.succeeds() == "early é late"


def test_status_and_top_say_why_a_run_waits(lab):
    script = lab.script("tunequeue.create_study(study_name='lonely').optimize(lambda trial: 0, n_trials=1)")
    script.says("Waiting: no worker has joined")
    assert "no worker has joined" in lab.cli("status")

    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "tunequeue", "top", "--url", lab.url]
    lab.start(command, env={"TERM": "xterm", "COLUMNS": "120"}, stdout=terminal)

    def shows(text):
        shown = b""
        while text not in shown:
            shown += os.read(reader, 4096)

    shows(b"no worker has joined")
    lab.worker(env={"TUNEQUEUE_NAME": "newcomer", "TUNEQUEUE_LABEL": "site=lab,rack=2", "TUNEQUEUE_CPU_SLOTS": "7"})
    shows(b"Worker newcomer")
    script.succeeds()
    (worker,) = lab.cli_json("status")["workers"]
    assert (worker["labels"], worker["cpu_slots"]) == ({"site": "lab", "rack": "2"}, 7)


@pytest.mark.slow
def test_a_closed_pipe_ends_a_command_quietly(lab):
    study = lab.study("long")
    study.add_trials([optuna.create_trial(value=1, user_attrs={"pad": "x" * 10_000})] * 50)
    reader, writer = os.pipe()
    os.close(reader)
    # One fails as it prints, one within Rich, and one only when its few lines are flushed.
    for words in (["trials", "long", "--json"], ["status"], ["status", "--json"]):
        command = [sys.executable, "-m", "tunequeue", *words, "--url", lab.url]
        lister = lab.start(command, env={"PYTHONUNBUFFERED": ""}, stdout=writer)
        assert (lister.wait(), lister.output) == (141, "")
    os.close(writer)


def in_terminal(lab, columns, *words, **env):
    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    env = {"TERM": "xterm", "COLUMNS": "", "NO_COLOR": "", "TUNEQUEUE_URL": lab.url, **env}
    lab.start([sys.executable, "-m", "tunequeue", *words], env=env, stdout=terminal).succeeds()
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # a terminal's end is an error
        while True:
            shown += screen.read(4096)
    return shown.decode()


@pytest.mark.slow
def test_a_narrow_terminal_loses_nothing_and_no_color_is_obeyed(pool):
    study = pool.study()
    params = {f"parameter_{n}": 0.123456 + n for n in range(8)}
    spaces = dict.fromkeys(params, optuna.distributions.FloatDistribution(0, 9))
    study.add_trial(optuna.create_trial(value=1, params=params, distributions=spaces))
    trials, status = (in_terminal(pool, 30, *words) for words in (["trials", study.study_name], ["status"]))
    assert all(f"{name}={value:.6g}" in trials for name, value in params.items())
    assert "4 slots" in status
    assert max(map(len, re.sub(r"\x1b\[\d*m", "", trials + status).splitlines())) <= 30

    colour = re.compile(r"\x1b\[(\d+;)*[349]\d")
    assert colour.search(in_terminal(pool, 80, "doctor"))
    assert not colour.search(in_terminal(pool, 80, "doctor", NO_COLOR="1"))


@pytest.mark.slow
def test_bash_completes_commands_flags_and_the_names_that_are_safe_to_insert(pool):
    for name in ("complete-me", "complete;me", "complete $(me)"):
        pool.study(name)
    script = """
        source <(_TUNEQUEUE_COMPLETE=source_bash tunequeue)
        function=$(complete -p tunequeue | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for line in "dra" "trials --hi" "best comp" "drain sh"; do
            COMP_WORDS=(tunequeue $line) COMP_CWORD=$(wc -w <<< $line)
            $function tunequeue
            echo "${COMPREPLY[@]}"
        done
    """
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "TUNEQUEUE_URL": pool.url}
    assert pool.start(["bash", "-c", script], env=env).succeeds() == "drain\n--history\ncomplete-me\nshared\n"


def test_json_keeps_its_fields_and_a_running_study_is_not_deleted(pool, board):
    def objective(trial):
        board.post("running")
        board.wait("never")

    pool.study("resnet-50").submit(objective, n_trials=1)
    board.wait("running")
    status = pool.cli_json("status")
    (worker,) = status["workers"]
    # Fields may be added, and none may go.
    for record, fields in (
        (worker, "name host pid state python labels problem declined cpu_slots cpu_trials gpus"),
        (worker["cpu_trials"][0], "study run number seconds doing"),
        (status["runs"][0], "id study state gpus request priority finished goal running waiting reason notes"),
        (pool.cli_json("studies")[-1], "name directions trials finished best_value running"),
        (pool.cli_json("trials", "resnet-50")[0], "number state outcome values params seconds user_attrs"),
    ):
        assert record.keys() >= set(fields.split())

    assert "is running. End it first" in pool.cli("delete", "resnet-50", status=1)
    assert "Did you mean 'resnet-50'" in pool.cli("pause", "resnet50", status=1)
    assert "See `tunequeue stop --help`" in pool.cli("stop", "resnet-50", "first", status=2)


def test_the_command_line_and_the_package_import_nothing_heavy():
    check = "import sys, tunequeue.cli; assert not {'optuna', 'torch', 'redis'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
