"""A dummy trial in the fork server, so that no fork has to do what libraries do on their first use."""

import sys

import msgspec
import optuna

from tunequeue.model import TrialRecord
from tunequeue.optuna_ext import entries
from tunequeue.optuna_ext.replay import ReplayedStudy
from tunequeue.shipping import strategy
from tunequeue.store import ops


def warm_up() -> None:
    storage = optuna.storages.InMemoryStorage()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(n_startup_trials=8))
    optuna.logging.set_verbosity(verbosity)
    replayed, code = ReplayedStudy(0), strategy.Code()
    for _ in range(10):  # Python specializes a function at its eighth call
        trial = study.ask()
        trial.report(trial.suggest_float("x", 0, 1), 0)
        trial.should_prune()
        study.tell(trial, 0)
        strategy.load_state(strategy.dump_state("sampler", (study.sampler, study.pruner), code, study), code, study)
        entries.decode_distribution(entries.encode_distribution(trial.distributions["x"]))
        replayed.apply(entries.decode(entries.encode(entries.Op.CREATE_TRIAL, datetime_start="2000-01-01T00:00Z")))
        msgspec.json.decode(msgspec.json.encode(ops.Claim(TrialRecord(number=0, state="running"))), type=ops.Claim)
    if validation := sys.modules.get("sklearn.utils.validation"):
        validation.check_array([[0.0]])  # the first call looks through every installed package for plug-ins
