"""The storage, the study and the trial as an objective sees them.

A `suggest_float` goes from `RunningTrial` through `HookedTrial._suggest` (private.py) to `SharedTrial`
(shared_study.py), which takes the sampler's lock (shared.py). Optuna then draws, and writes the value through
`JournalsStorage` (storage.py) to the journal (journal.py). That postpones the write and the lock's release for a
moment, in case another draw follows.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import TrialState

from tunequeue.model import RunRecord
from tunequeue.optuna_ext import exhaustion, private, traits
from tunequeue.optuna_ext.shared_study import JUST_READ, SharedStudy, SharedTrial
from tunequeue.optuna_ext.storage import JournalsStorage
from tunequeue.store import catalog, ops
from tunequeue.store.client import Store


class TrialStorage(JournalsStorage):
    """Keeps back the result of the running trial, which its worker commits once its processes are gone."""

    def __init__(self, store: Store, study: catalog.StudyEntry) -> None:
        super().__init__(store)
        self.trial_id = -1
        self._study = study
        self._own_directions = super().get_study_directions(study.id)
        if study.name != study.first_name:
            private.keep_brackets(study.name, study.first_name)

    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Sequence[float] | None = None) -> bool:
        return trial_id == self.trial_id or super().set_trial_state_values(trial_id, state, values)

    # Hyperband asks for these two at every step, and they never change.
    def get_study_id_from_name(self, study_name: str) -> int:
        return self._study.id if study_name == self._study.name else super().get_study_id_from_name(study_name)

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return self._own_directions if study_id == self._study.id else super().get_study_directions(study_id)


class TrialStudy(SharedStudy):
    def __init__(self, storage: TrialStorage, name: str, run_id: str) -> None:
        super().__init__(name, storage)
        self._run_id = run_id
        self._telling = False

    def _lock_for_hooks(self) -> contextlib.AbstractContextManager[None]:
        """A trial's beginning and end do not wait for another's slow draw, unless the sampler needs that."""
        return super()._lock_for_hooks() if traits.of_sampler(self.sampler).locks_hooks else contextlib.nullcontext()

    def _refresh(self, run: RunRecord) -> None:
        """Fetch the sampler and the pruner, unless those that this process has will do until it takes their locks."""
        if not self._sampler.is_from(run.sampler):
            self._sampler.refresh()
        if not self._pruner.is_from(run.pruner) or traits.of_pruner(self.pruner).may_change:
            self._pruner.refresh()

    def stop(self) -> None:
        # A sampler that enumerates asks to stop on seeing trials that have not chosen yet; `shortage` decides.
        if not (self._telling and traits.of_sampler(self.sampler).enumerator):
            ops.steer(self._store, self._run_id, "close", why="asked")

    def optimize(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")


class Overseer(Protocol):
    def reporting(self, step: int) -> None: ...
    def reported(self, step: int, value: float) -> None: ...
    def decide(self, ask_pruner: Callable[[], bool]) -> bool: ...


class RunningTrial(SharedTrial):
    """While Redis is away its reports are kept for later, and it is not pruned: training goes on."""

    def __init__(self, study: TrialStudy, trial_id: int, overseer: Overseer) -> None:
        private.avoid_tried_cell(study, trial_id)
        super().__init__(study, trial_id)
        self._overseer = overseer
        self._own_keys: set[str] = set()

    @property
    def relative_params(self) -> dict[str, Any]:
        return {} if exhaustion.lacks_search_space(self.study) else super().relative_params

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        if private.has_param(self, name):
            return super()._suggest(name, distribution)
        with self.study._sampler.lock, self.study._journal.postponing():
            return super()._suggest(name, distribution)

    def report(self, value: float, step: int) -> None:
        self._overseer.reporting(step)
        with self.study._journal.deferring():
            super().report(value, step)
        self._overseer.reported(step, float(value))

    def set_user_attr(self, key: str, value: Any) -> None:
        with self.study._journal.deferring():
            self._own_keys.add(key)
            super().set_user_attr(key, value)

    def offer_user_attr(self, key: str, value: Any) -> None:
        """Another rank's, which gives way to our own."""
        with self.study._journal.deferring():
            if key not in self._own_keys:
                super().set_user_attr(key, value)

    def should_prune(self) -> bool:
        return self._overseer.decide(self._ask_pruner)

    def _ask_pruner(self) -> bool:
        journal = self.study._journal
        with journal.deferring(), journal.reading_once(JUST_READ):
            if journal.offline:
                journal.sync()
            return not journal.offline and super().should_prune() and not journal.offline
