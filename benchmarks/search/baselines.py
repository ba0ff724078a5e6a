"""The searches that Auto is compared with, each by its own library's code. None plans for the budget's end."""

import datetime
import itertools
import logging
import math

import numpy
import optuna
from optuna.distributions import IntDistribution
from optuna.pruners import HyperbandPruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState


def _with_optuna(sampler, make_pruner):
    def search(training, slots, seed):
        pruner = make_pruner(training.task.max_steps)
        study = optuna.create_study(study_name=f"seed-{seed}", sampler=sampler(seed=seed), pruner=pruner)

        def slot():
            while True:
                trial = study.ask(training.task.space)
                model = training.start(trial.params)
                while True:
                    trial.report(loss := training.step(model), model.steps)
                    pruned = math.isnan(loss) or (not model.ended and trial.should_prune())
                    if pruned or model.ended:
                        break
                    yield
                study.tell(trial, None if pruned else loss, TrialState.PRUNED if pruned else TrialState.COMPLETE)
                yield

        training.take_turns([slot() for _ in range(slots)])

    return search


class _Finite:
    """Gives a diverged training the worst loss so far, for libraries that would learn nothing from NaN."""

    worst = 1.0

    def __call__(self, loss):
        if math.isnan(loss):
            return self.worst
        self.worst = max(self.worst, loss)
        return loss


def asha_cqr(training, slots, seed):
    from syne_tune import config_space
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    def domain(span):
        if isinstance(span, IntDistribution):
            return (config_space.lograndint if span.log else config_space.randint)(span.low, span.high)
        return (config_space.loguniform if span.log else config_space.uniform)(span.low, span.high)

    numpy.random.seed(seed)
    space = {name: domain(span) for name, span in training.task.space.items()}
    scheduler = ASHACQR(space, metric="loss", time_attr="step", max_t=training.task.max_steps, random_seed=seed)
    scheduler.searcher.update_frequency = slots  # a fit before every draw, the default, takes minutes for each search
    numbers, finite = itertools.count(), _Finite()

    def slot():
        while True:
            trial = Trial(next(numbers), scheduler.suggest().config, datetime.datetime.now())
            scheduler.on_trial_add(trial)
            model, decision = training.start(trial.config), "CONTINUE"
            while decision == "CONTINUE" and not model.ended:
                loss = finite(training.step(model))
                decision = scheduler.on_trial_result(trial, {"loss": loss, "step": model.steps})
                yield

    training.take_turns([slot() for _ in range(slots)])


def priorband(training, slots, seed):
    """With no prior, as no other search is told where to look. A promoted model goes on from where it stood."""
    import neps
    import torch

    def domain(span):
        return (neps.HPOInteger if isinstance(span, IntDistribution) else neps.HPOFloat)(
            span.low, span.high, log=span.log
        )

    logging.getLogger("neps").setLevel(logging.ERROR)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    space = {name: domain(span) for name, span in training.task.space.items()}
    space["steps"] = neps.HPOInteger(1, training.task.max_steps, is_fidelity=True)
    optimizer = neps.AskAndTell(neps.algorithms.priorband(neps.SearchSpace(space)))
    models, finite = {}, _Finite()

    def slot():
        while True:
            trial = optimizer.ask()
            model = models.get(trial.metadata.previous_trial_id) or training.start(trial.config)
            models[trial.id] = model
            while model.steps < trial.config["steps"] and not model.ended:
                training.step(model)
                yield
            optimizer.tell(trial, finite(model.loss))

    training.take_turns([slot() for _ in range(slots)])


BASELINES = {
    "Random search": _with_optuna(RandomSampler, lambda steps: NopPruner()),
    "Optuna's default": _with_optuna(TPESampler, lambda steps: MedianPruner()),
    "BOHB": _with_optuna(TPESampler, lambda steps: HyperbandPruner(3, steps, 3)),
    "ASHA from step 3": _with_optuna(RandomSampler, lambda steps: SuccessiveHalvingPruner(3, 3)),
    "ASHA from step 1": _with_optuna(RandomSampler, lambda steps: SuccessiveHalvingPruner(1, 3)),
    "ASHA-CQR": asha_cqr,
    "PriorBand": priorband,
}
