"""What the tests of sweeps share: programs, sweep files, and a W&B that reaches no server."""

import json
import shutil

from lab import TESTS

from tunequeue import Storage
from tunequeue.store import ops
from tunequeue.sweep import definition, launch

PRELUDE = "import gates, os, signal, subprocess, sys, time\nboard = gates.Board({!r})\n"
WITNESS = """
import atexit, os, sys, witness_gates
run = []
sys.addaudithook(lambda event, args: event == "exec" and "-packages/" in repr(args) and run.append(os.getpid()))

@atexit.register
def post():
    if "WANDB_SWEEP_PARAM_PATH" in os.environ and "TUNEQUEUE_BOOT" in os.environ and os.getpgrp() == os.getpid():
        witness_gates.Board({!r}).post("libraries", count=run.count(os.getpid()))
"""
# A package that has the layout of NNI's, and that answers as a tuner would: with the values in a variable.
NNI_PACKAGE = {
    "nni/__init__.py": "from .trial import *\nINSTALLED = True",
    "nni/trial.py": """
        import json, os
        def get_next_parameter(): return json.loads(os.environ["TUNER_GIVES"])
        def get_trial_id(): return "alone"
        def report_intermediate_result(metric): pass
        def report_final_result(metric): pass
    """,
    "nni/utils.py": "def merge_parameter(base, values): vars(base).update(values); return base",
}


def wandb_variables(lab, mode="offline"):
    """No login of the developer's is found, and the server is a port on loopback where nothing listens."""
    home = lab.folder / "wandb-home"
    home.mkdir(exist_ok=True)
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(home))
    return folders | {
        "NETRC": str(home / "netrc"),
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": mode,
    }


def witness(lab):
    """Variables under which each program of a sweep posts `libraries`: how many installed modules it has run itself."""
    folder = lab.new_folder("witness")
    shutil.copy(TESTS / "gates.py", folder / "witness_gates.py")
    (folder / "sitecustomize.py").write_text(WITNESS.format(str(lab.board.folder)))
    return {"PYTHONPATH": str(folder)}


def was_warm(lab):
    """Whether the last program found nine tenths of the first one's libraries imported."""
    counts = [post["count"] for post in lab.board.read("libraries")]
    return bool(counts) and counts[-1] < counts[0] / 10


def program(lab, source, name="train.py"):
    shutil.copy(TESTS / "gates.py", lab.project)
    path = lab.write(name, source)
    path.write_text(PRELUDE.format(str(lab.board.folder)) + path.read_text())


def sweep(lab, **keys):
    """A key that is None is left out."""
    keys = {"name": lab.folder.name, "command": "python train.py {args}", "metric": "loss", **keys}
    return lab.write("sweep.yaml", json.dumps({key: value for key, value in keys.items() if value is not None}))


def submit_sweep(lab, read):
    """As `--detach` does, without the cost of another interpreter."""
    study = launch.open_study(read, Storage(lab.url))
    return study, study.submit(**launch.arguments(read))


def submit(lab, **keys):
    return submit_sweep(lab, definition.load(sweep(lab, **keys)))


def finish(lab, **keys):
    study, run = submit(lab, **keys)
    run.wait(120)
    return study


def run_and_hear(lab, **keys):
    """The study, and the notes of its run."""
    study, run = submit(lab, **keys)
    run.wait(120)
    return study, "\n".join(ops.watch(study._store, run._handle.record, 0).run.notes.values())
