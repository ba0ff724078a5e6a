"""Spare processes load a trial's code ahead, and nobody can tell."""

import textwrap

import pytest
from gates import eventually, is_running

from tunequeue.policy.spares import LoadCost, fits_in_ram, for_each_slot

# A trial does not end before the next one's process has loaded, or has given up.
SCRIPT = """
import os, psutil
import project

def others():
    return [p for p in psutil.Process().parent().children() if p.pid != os.getpid() and p.status() != "zombie"]

def objective(trial):
    trial.set_user_attr("seen", project.seen())
    trial.set_user_attr("ahead", [post["trial"] for post in board.read("spares") if os.getpid() in post["pids"]])
    if trial.number < WAITING:
        spares = gates.eventually(lambda: [p.pid for p in others()])
        board.post("spares", trial=trial.number, pids=spares)
        gates.eventually(lambda: all(not gates.is_running(pid) or waits(pid) for pid in spares))
    getattr(project, "end", lambda: None)()
    return 0

def waits(pid):
    try:
        return open(f"/proc/{pid}/comm").read().strip() == "loaded"
    except OSError:
        return True

study = tunequeue.create_study(study_name="s")
study.optimize(objective, n_trials=3, n_jobs=1)
"""
LOADED = "\nimport ctypes; ctypes.CDLL(None).prctl(15, b'loaded')\n"  # names the process, which a spare may do
SLOW = """import os, time, tunequeue.trial.context
IN_TRIAL = tunequeue.trial.context.in_trial_process
time.sleep(0.6 * IN_TRIAL)
"""


def tune(lab, project, waiting=2):
    lab.write("project.py", textwrap.dedent(project) + LOADED)
    output = lab.script(f"WAITING = {waiting}{SCRIPT}").succeeds()
    trials = lab.load("s").trials
    assert [trial.user_attrs["tunequeue:attempts"] for trial in trials] == [1, 1, 1]
    return output, [bool(trial.user_attrs["ahead"]) for trial in trials], [trial.user_attrs["seen"] for trial in trials]


@pytest.fixture
def own(pool):
    yield pool
    pool.cli("delete", "s", "--yes")


@pytest.mark.slow
def test_a_spare_gives_its_trial_what_an_ordinary_start_gives(own):
    project = """
        import atexit, os, random, sys, tunequeue
        os.environ["OMP_NUM_THREADS"] = "7"
        os.makedirs(".", exist_ok=True)
        print("imported")
        atexit.register(print, "left")
        def seen():
            same = os.environ["OMP_NUM_THREADS"], sys.argv, type(os.stat), open("/proc/self/oom_score_adj").read()
            return [str(same), random.random() == random.Random(tunequeue.current().seed).random()]
    """
    _, ahead, seen = tune(own, SLOW + textwrap.dedent(project))
    assert ahead == [False, True, True]
    assert len({same for same, _ in seen}) == 1 and "'7'" in seen[0][0] and all(seeded for _, seeded in seen)
    assert [own.cli("logs", "s", number).split() for number in range(3)] == [["imported", "left"]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("effect", "said"),
    [
        ("open('imports', 'a').write('.')", "line 4 of project.py writes to"),
        ("os.system('printf . >> imports')", "starts a process"),
    ],
)
def test_an_import_that_could_be_seen_waits_for_its_trial_and_the_run_says_why(own, effect, said):
    project = f"{SLOW}IN_TRIAL and {effect}\ndef seen(): return open('imports').read()\n"
    output, ahead, seen = tune(own, project, waiting=1)
    assert (ahead, seen) == ([False] * 3, [".", "..", "..."])
    assert said in output and "s for its code to load" in output


@pytest.mark.parametrize(
    "look",
    [
        "open('state').read()",
        pytest.param("os.path.exists('state.1')", marks=pytest.mark.slow),
        pytest.param("len(os.listdir('runs'))", marks=pytest.mark.slow),
    ],
)
def test_an_import_reads_what_the_trial_before_has_written(own, look):
    own.write("state", "")
    own.write("runs/first", "")
    project = f"""
        import os, sys
        def look(): return {look}
        sys.at_import = look()  # a global of the module would be given the script's value
        def seen(): return sys.at_import == look()
        def end():
            open('state', 'a').write('.')
            open('state.1', 'a').close()
            open(f'runs/{{os.getpid()}}', 'a').close()
    """
    assert tune(own, project, waiting=1)[1:] == ([False] * 3, [True] * 3)


def test_there_is_no_spare_when_they_are_switched_off(pool):
    def objective(trial):
        import psutil

        trial.report(0, 0)  # by its reply, the worker has long heard of the claim
        trial.report(0, 1)
        return len(psutil.Process().parent().children())

    study = pool.study()
    study.optimize(objective, n_trials=4, n_jobs=1, env={"TUNEQUEUE_WARM_START": "0"})
    assert [trial.value for trial in study.trials] == [1] * 4


@pytest.mark.slow
def test_an_unused_spare_runs_no_exit_hook_and_is_gone_with_its_run(own, board):
    own.write(
        "project.py",
        "import atexit, os, tunequeue.trial.context as c\n"
        "if c.in_trial_process: atexit.register(lambda: open('exits', 'a').write('.'))\n"
        f"def seen(): return 0{LOADED}",
    )
    script = "WAITING = 1" + SCRIPT.replace("    return 0\n", "    trial.study.stop()\n    return 0\n")
    own.script(script).succeeds()
    (pid,) = board.read("spares")[0]["pids"]
    eventually(lambda: not is_running(pid))
    assert (own.project / "exits").read_text() == "."


@pytest.mark.slow
def test_a_spare_has_loaded_for_the_gpu_that_its_trial_gets(lab):
    lab.worker(gpus=(gpus := lab.gpus(2)))
    lab.write("project.py", "import os\nVISIBLE = os.environ.get('CUDA_VISIBLE_DEVICES', '')\n")
    lab.script("""
        import project, psutil
        def objective(trial):
            trial.set_user_attr("seen", [project.VISIBLE, *tunequeue.current().gpus])
            if trial.number < 2:
                board.post("begun")
                board.wait("begun", 2)
                gates.eventually(lambda: board.read("spares") or len(psutil.Process().parent().children()) >= 4)
                board.post("spares")
            return 0
        tunequeue.create_study(study_name="s").optimize(objective, n_trials=8)
    """).succeeds()
    assert {tuple(trial.user_attrs["seen"]) for trial in lab.load("s").trials} == {(u, u) for u in gpus.uuids}


@pytest.mark.slow
def test_code_that_takes_the_gpu_on_import_gets_no_spare(lab):
    lab.worker(gpus=lab.gpus(1))
    lab.write(
        "project.py",
        f"""{SLOW}import sys, types
if IN_TRIAL:
    sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(backends_are_initialized=lambda: True)
""",
    )
    output = lab.script("""
        import project, psutil
        def objective(trial):
            trial.report(project.IN_TRIAL, 0)
            trial.report(0, 1)
            return len(psutil.Process().parent().children())
        tunequeue.create_study(study_name="s").optimize(objective, n_trials=2)
    """).succeeds()
    assert [trial.value for trial in lab.load("s").trials] == [1, 1]
    assert "starts to use the GPU on import" in output


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "trial_seconds", "cores", "spares"),
    [
        (2, 2, None, 8, 1),
        (2, 2, 600, 8, 1),
        (0.01, 0.01, 600, 8, 0),
        (0.01, 0.01, 0.001, 8, 1),
        (2, 2, 0.5, 8, 4),
        (2, 2, 0.5, 1, 1),
        (2, 0.1, 0.5, 1, 4),
        (60, 0.1, 0.5, 1, 8),
    ],
)
def test_a_slot_gets_the_spares_that_hide_a_load_and_that_its_cores_can_feed(
    seconds, cpu_seconds, trial_seconds, cores, spares
):
    assert for_each_slot(LoadCost(seconds, cpu_seconds, 10), trial_seconds, cores) == spares


def test_spares_take_at_most_a_quarter_of_the_free_ram():
    cost = LoadCost(2, 2, 1000)
    assert [fits_in_ram(cost, present, 8000 - 1000 * present) for present in range(3)] == [True, True, False]
