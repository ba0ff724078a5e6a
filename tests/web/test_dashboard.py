"""`tunequeue dashboard`, through a browser and through the API that its pages call."""

import json
import re
import signal
import socket
import sys
import urllib.error
import urllib.request

import pytest
from browser import chromium
from gates import eventually, is_running
from lab import Lab, can, need, states

pytestmark = pytest.mark.slow

NAMES = ["two words", "a/b:{c}*?", "日本語 ✓", "<b id=injected>bold</b><img src=x onerror=alert(1)>"]
COMMAND = [sys.executable, "-m", "tunequeue", "dashboard", "--port", "0"]


class Dashboard:
    def __init__(self, lab, *flags):
        self.process = lab.start([*COMMAND, *flags], "dashboard")
        self.process.says("/\n")
        self.address = re.search(r"http://\S+(?=/)", self.process.output)[0]

    def api(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{self.address}/api/{path}", data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return json.loads(reply.read() or "{}")

    def studies(self):
        return {study["study_name"]: study["study_id"] for study in self.api("studies")["study_summaries"]}

    def trials(self, name):
        return self.api(f"studies/{self.studies()[name]}")["trials"]


@pytest.fixture(scope="module")
def dashboard(shared_lab, tmp_path_factory):
    """It starts before the studies are made, so every test also shows that it follows the pool."""
    lab = Lab(tmp_path_factory.mktemp("dashboard"))
    yield Dashboard(lab, "--url", shared_lab.url)
    lab.close()


@pytest.fixture(scope="module")
def page():
    with chromium() as driver:
        yield driver


def shows(page, *texts):
    def text():
        return page.execute_script("return document.body.textContent")

    eventually(lambda: all(part in text() for part in texts), describe=text)


def quadratic(trial):
    return trial.suggest_float("x", -1, 1) ** 2


def test_every_study_is_listed_and_markup_in_a_name_stays_text(pool, dashboard, page):
    for name in NAMES:
        pool.study(name)
    page.get(dashboard.address)
    shows(page, *NAMES)
    page.find_element("partial link text", "bold").click()
    eventually(lambda: page.current_url.endswith(f"/studies/{dashboard.studies()[NAMES[-1]]}"))
    shows(page, "History", NAMES[-1])
    assert not page.find_elements("css selector", "#injected, img[src=x]")


def test_trials_are_shown_and_a_new_one_appears_without_a_reload(pool, dashboard, page):
    study = pool.study()
    study.optimize(lambda trial: trial.suggest_float("learning_rate", 0, 1) * 0 + 0.123456, n_trials=2)
    page.get(f"{dashboard.address}/dashboard/studies/{dashboard.studies()[study.study_name]}/trials")
    shows(page, "Trial 0", "Trial 1", "learning_rate", "0.123456", "tunequeue:host")
    study.optimize(quadratic, n_trials=1)
    shows(page, "Trial 2")


def test_failing_a_running_trial_ends_its_process_and_the_run_goes_on(pool, dashboard, board):
    def objective(trial):
        if trial.number == 1:
            board.post("stuck")
            board.wait("never", seconds=200)
        return quadratic(trial)

    study = pool.study()
    run = study.submit(objective, n_trials=4, n_jobs=1)
    [stuck] = board.wait("stuck")
    trial = dashboard.trials(study.study_name)[1]
    assert trial["state"] == "Running"
    with pytest.raises(urllib.error.HTTPError, match="400"):
        dashboard.api(f"studies/{dashboard.studies()[study.study_name]}/rename", study_name="too soon")
    assert "too soon" not in dashboard.studies()
    dashboard.api(f"trials/{trial['trial_id']}/tell", state="Fail")
    eventually(lambda: not is_running(stuck["pid"]), 20)
    run.wait(60)
    assert states(study) == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_added_trials_take_their_results_from_the_dashboard_and_count(pool, dashboard):
    dashboard.api("studies", study_name="by hand", directions=["maximize"])
    study = pool.load("by hand")
    study.ask().suggest_float("x", -1, 1)
    study.enqueue_trial({"x": 0.5})
    asked, queued = dashboard.trials("by hand")
    assert (asked["state"], queued["state"]) == ("Running", "Waiting")
    dashboard.api(f"trials/{asked['trial_id']}/tell", state="Complete", values=[7])
    study.optimize(quadratic, total_trials=2)
    assert [trial.value for trial in study.trials] == [7, 0.25]


def test_a_renamed_study_keeps_its_trials_and_can_go_on(pool, dashboard):
    study = pool.study("old name")
    study.set_user_attr("owner", "lab")
    study.optimize(quadratic, n_trials=3)
    before = [(trial.params, trial.value, trial.user_attrs) for trial in study.trials]
    dashboard.api(f"studies/{dashboard.studies()['old name']}/rename", study_name="new/name")
    assert "old name" not in dashboard.studies()
    renamed = pool.load("new/name")
    assert [(trial.params, trial.value, trial.user_attrs) for trial in renamed.trials] == before
    assert renamed.user_attrs == {"owner": "lab"}
    renamed.optimize(quadratic, total_trials=4)
    assert states(renamed) == ["COMPLETE"] * 4


def test_it_serves_the_local_pool_on_loopback_until_ctrl_c(lab):
    dashboard = Dashboard(lab)
    assert dashboard.address.startswith("http://127.0.0.1:")
    assert dashboard.studies() == {}
    dashboard.process.signal(signal.SIGINT)
    assert dashboard.process.succeeds() == f"The dashboard is at {dashboard.address}/\n"
    eventually(lambda: not lab.local_processes())


def test_it_warns_when_it_leaves_loopback(lab):
    can("unshare", "-n", "true")  # so that it is in fact open to nobody
    process = lab.start([need("unshare"), "-n", *COMMAND, "--host", "0.0.0.0"])
    process.says("The dashboard is at")
    assert "Warning: the dashboard has no login" in process.output


def test_a_port_in_use_is_named(pool):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = pool.cli("dashboard", "--port", port, status=2)
    assert f"port {port}" in message
    assert "--port" in message
