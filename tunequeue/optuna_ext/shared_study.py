"""An Optuna study and trial that use the study's shared sampler and pruner."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner, MedianPruner
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tunequeue.optuna_ext import private, traits
from tunequeue.optuna_ext.shared import SharedObject
from tunequeue.optuna_ext.storage import JournalsStorage

JUST_READ = 0.02  # seconds. The reply to a report, or to taking the lock, has brought the journal's tail


class SharedStudy(optuna.Study):
    _storage: JournalsStorage

    def __init__(self, study_name: str, storage: JournalsStorage) -> None:
        study_id = storage.get_study_id_from_name(study_name)
        private.adopt(self, study_name, storage, study_id)
        self._id, self._store, self._journal = study_id, storage._store, storage._journal(study_id)
        self._sampler = SharedObject("sampler", self._journal, self, TPESampler)
        self._pruner = SharedObject("pruner", self._journal, self, MedianPruner)
        self._shared = self._sampler, self._pruner

    @contextlib.contextmanager
    def _changing_strategy(self, run_id: str) -> Iterator[None]:
        """Within this, the caller has the sampler and pruner as they are now, and its changes reach the run."""
        for shared in self._shared:
            shared.catch_up()
            shared.run = run_id
        try:
            yield
            for shared in self._shared:
                shared.offer(only_if_changed=True)
        finally:
            for shared in self._shared:
                shared.run = None

    @property
    def sampler(self) -> BaseSampler:
        return self._sampler.value  # type: ignore[no-any-return]

    @sampler.setter
    def sampler(self, sampler: BaseSampler) -> None:
        self._sampler.replace(sampler)

    @property
    def pruner(self) -> BasePruner:
        return self._pruner.value  # type: ignore[no-any-return]

    @pruner.setter
    def pruner(self, pruner: BasePruner) -> None:
        self._pruner.replace(pruner)

    def ask(self, fixed_distributions: dict[str, BaseDistribution] | None = None) -> optuna.Trial:
        self._pruner.refresh()
        with self._sampler.locked():
            trial = super().ask(fixed_distributions)
        trial.__class__ = SharedTrial
        return trial

    def tell(
        self,
        trial: optuna.Trial | int,
        values: float | Sequence[float] | None = None,
        state: TrialState | None = None,
        skip_if_finished: bool = False,
    ) -> FrozenTrial:
        with self._lock_for_hooks(), self._journal.reading_once(JUST_READ):
            return super().tell(trial, values, state, skip_if_finished)

    def _lock_for_hooks(self) -> contextlib.AbstractContextManager[None]:
        """Held while a trial begins or ends, when Optuna calls the sampler's hooks."""
        return self._sampler.locked()


class SharedTrial(private.HookedTrial):
    """A suggestion is drawn and recorded under one hold of the lock, so that the next trial's sampler sees it."""

    study: SharedStudy

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        self.study._journal.replayed.check_unchanged(name, distribution)  # before a sampler trips on it in its own way
        try:
            return super()._suggest(name, distribution)
        except ValueError as error:
            if traits.of_sampler(self.study.sampler).enumerator:
                error.add_note(
                    "If the search space has changed, study.fork makes a study of the old trials in the new."
                )
            raise

    def _around_suggestion(self, draws: bool) -> contextlib.AbstractContextManager[object]:
        return self.study._sampler.locked() if draws else self.study._sampler.lock

    @property
    def relative_params(self) -> dict[str, Any]:
        with self._around_suggestion(not private.has_drawn(self)):
            return super().relative_params

    def should_prune(self) -> bool:
        shared = self.study._pruner
        if not traits.of_pruner(shared.value).may_change:
            return super().should_prune()
        with shared.locked():
            return super().should_prune()
