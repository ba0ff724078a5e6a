"""Looking at results from the command line."""

import csv
import io
import os
import subprocess
import sys

import optuna
from gates import eventually

import tunequeue

NAME = "a b/[red]\x1b[2J{c}*"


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


def test_a_closed_pipe_gives_no_traceback(lab):
    study = lab.study("long")
    study.add_trials([optuna.create_trial(value=1, user_attrs={"pad": "x" * 10_000})] * 50)
    lister = lab.start(
        [sys.executable, "-m", "tunequeue", "trials", "long", "--json", "--url", lab.url], stdout=subprocess.PIPE
    )
    lister.popen.stdout.close()
    eventually(lambda: lister.popen.poll() is not None)
    assert lister.output == ""


def test_the_command_line_and_the_package_import_nothing_heavy():
    check = "import sys, tunequeue.cli; assert not {'optuna', 'torch', 'redis'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
