"""Every name of ours that a release may have put in a stored pickle can still be found, wherever its code has moved."""

import base64
import contextlib
import importlib
import io
import pickle
import pickletools
import re
import sys
import tarfile
from pathlib import Path

import pytest

import tunequeue

STORED = Path(__file__).parent / "stored"

# A public object is pickled by the module that it was defined in.
PUBLIC = {
    "errors": "OptionError PoolError ShippingError TrialError TunequeueError",
    "policy.population": "PBT",
    "run": "Run RunStatus",
    "steering": "drain undrain",
    "storage": "Storage",
    "study": "Study create_study delete_study load_study",
    "trial.context": "current load_checkpoint log save_checkpoint",
}
INNER = {
    # What every package, a sweep's, an exception and a pickled study are made of.
    "shipping.package": "script_globals",
    "sweep.command": "Command",
    "sweep.metric": "Metric",
    "sweep.objective": "Objective",
    "sweep.space": "Choice Fixed Group Range Shaped Weighted",
    "shipping.exceptions": "_rebuild",
    "store.link": "Refused",
    "storage": "_of_folder",
    "study": "_reopen",
    # What a script's study and storage become in its objective.
    "trial.process": "pool_storage study_named",
    # What `confirm`, `current` and `ask` return to a script.
    "search.confirmation": "Candidate Confirmation",
    "trial.context": "Current _spare_directory",
    "trial.shared_study": "SharedTrial",
}
# A method that a script keeps, as in `tell = study.tell`, is pickled by the class that defines it.
METHODS = {
    ("study", "Study"): "confirm load_checkpoint optimize retry runs stop submit",
    ("run", "Run"): "pause resume status stop wait",
    ("trial.shared_study", "SharedStudy"): "ask tell",
    ("trial.shared_study", "SharedTrial"): "should_prune",
    ("store.storage", "JournalsStorage"): """
        create_new_study create_new_trial delete_study get_all_studies get_all_trials get_study_directions
        get_study_id_from_name get_study_name_from_id get_study_system_attrs get_study_user_attrs get_trial
        get_trial_id_from_study_id_trial_number set_study_system_attr set_study_user_attr set_trial_intermediate_value
        set_trial_param set_trial_state_values set_trial_system_attr set_trial_user_attr
    """,
}
FRAMEWORKS = {
    "keras": "Callback",
    "lightning": "Callback",
    "transformers": "Callback",
    "frameworks": "Notes Reporter",  # within a callback
    "torch._datasets": "_Stream wrap_dataset",
    "torch._models": "wrap_model",
    "torch._optimizers": "wrap_optimizer",
    "torch._ranks": "all_reduce_mean",
    "torch._settings": "Settings",  # in the checkpoints of Lightning and transformers
}
# With a function that uses `tunequeue`, cloudpickle stores each loaded module below it whose name's parts are all
# among the function's names. So `trial.study` in an objective stores `tunequeue.study`. These need only import.
MODULES = """
    connection errors following local local.keeper local.pool local.server local.workers policy policy.demand
    policy.gangs policy.options policy.outcomes policy.packing policy.placement policy.population policy.records
    policy.retention policy.seats policy.waits processes progress run search search.advice search.confirmation
    search.lineage search.mutation shipping shipping.checkpoint_files shipping.exceptions shipping.imports
    shipping.module_state shipping.package shipping.packing shipping.pickling shipping.script shipping.settings
    shipping.snapshot shipping.source shipping.strategy status steering storage store store.artifacts store.catalog
    store.checkpoints store.entries store.journal store.ledger store.link store.optuna_private store.replica
    store.storage store.upkeep study submission text trial trial.attempt trial.context trial.endings trial.evolution
    trial.exhaustion trial.process trial.ranks trial.rendezvous trial.resources trial.saving trial.shared
    trial.shared_study trial.stage trial.views trial.wire version
"""
FRAMEWORK_MODULES = "frameworks keras lightning torch transformers"


def pairs(table):
    return {(f"tunequeue.{module}", name) for module, names in table.items() for name in names.split()}


def find(module, name):
    return pickle.loads(pickle.PROTO + b"\4" + pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP)


def missing(names, modules=""):
    lost = []
    for module, name in sorted(names):
        try:
            find(module, name)
        except (ImportError, AttributeError):
            lost.append(f"{module}:{name}")
    for module in modules.split():
        try:
            importlib.import_module(f"tunequeue.{module}")
        except ImportError:
            lost.append(f"tunequeue.{module}")
    return lost


def test_a_stored_public_name_is_the_public_object():
    for module, name in pairs(PUBLIC):
        assert find(module, name) is getattr(tunequeue, name)


def test_the_stored_inner_names_are_found():
    methods = {
        (f"tunequeue.{module}", f"{kind}.{name}") for (module, kind), names in METHODS.items() for name in names.split()
    }
    assert missing(pairs(INNER) | methods) == []


def test_the_modules_that_an_objective_may_name_by_chance_import():
    assert missing([], MODULES) == []


@pytest.mark.slow
def test_the_stored_names_of_the_frameworks_are_found(lab):
    """In a process of its own, since a script's frameworks and their settings travel with its later runs."""
    check = "from test_pickled_names import *; print('missing:', missing(pairs(FRAMEWORKS), FRAMEWORK_MODULES))"
    process = lab.start([sys.executable, "-c", check], env={"KERAS_BACKEND": "torch"}, cwd=STORED.parent)
    assert "missing: []" in process.succeeds(200)


def named_in(data):
    """What the pickles within `data` name of ours: (module, name), or (module, None) for a module itself."""
    data += b"".join(map(base64.b64decode, re.findall(rb'"(gA[SW]V[\w+/=]+)"', data)))  # exceptions lie within JSON
    stream = io.BytesIO(data)
    for start in re.finditer(rb"\x80[\4\5]\x95|\Actunequeue", data):
        stream.seek(start.start())
        memo, before, last = [], None, None
        with contextlib.suppress(ValueError, IndexError):  # bytes that only looked like a pickle
            for opcode, argument, _ in pickletools.genops(stream):
                if opcode.name == "MEMOIZE":
                    memo.append(last)
                elif opcode.name != "FRAME":
                    ours = [text for text in (before, last) if re.fullmatch(r"tunequeue(\.\w+)+", text or "")]
                    if opcode.name == "STACK_GLOBAL" and before in ours:
                        yield before, last
                    elif opcode.name == "GLOBAL" and argument.startswith("tunequeue."):
                        yield tuple(argument.split())
                    elif opcode.name == "TUPLE1" and last in ours:  # the argument of `import_module`
                        yield last, None
                    value = memo[argument] if opcode.name.endswith("BINGET") else argument
                    before, last = last, value if isinstance(value, str) else None


def test_these_lists_hold_all_that_the_archives_name():
    found = set()
    for path in STORED.rglob("*.tar.*"):
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                found.update(named_in(archive.extractfile(member).read()))
    modules = {(f"tunequeue.{module}", None) for module in f"{MODULES} {FRAMEWORK_MODULES}".split()}
    assert found - pairs(PUBLIC) - pairs(INNER) - pairs(FRAMEWORKS) - modules == set()
    assert pairs({"torch._settings": "Settings", "study": "_reopen", "shipping.exceptions": "_rebuild"}) < found
    assert ("tunequeue.study", None) in found
