"""The study and the trial as an objective sees them."""

from collections.abc import Callable
from typing import Any, Protocol

from tunequeue.optuna_ext import exhaustion
from tunequeue.optuna_ext.shared_study import SharedStudy, SharedTrial
from tunequeue.store import ops
from tunequeue.trial.runtime import RunRuntime

_JUST_REPORTED = 0.001  # seconds. A report's reply has brought all that the pruner needs


class TrialStudy(SharedStudy):
    def __init__(self, runtime: RunRuntime, name: str) -> None:
        super().__init__(name, runtime.storage)
        self._run_id = runtime.run.id
        self._telling = False

    def stop(self) -> None:
        # A sampler that enumerates asks to stop on seeing trials that have not chosen yet; `shortage` decides.
        if not (self._telling and exhaustion.enumerates(self.sampler)):
            ops.steer(self._store, self._run_id, "close", why="asked")

    def optimize(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")


class Overseer(Protocol):
    def reporting(self, step: int) -> None: ...
    def decide(self, ask_pruner: Callable[[], bool]) -> bool: ...


class RunningTrial(SharedTrial):
    """While Redis is away its reports are kept for later, and it is not pruned: training goes on."""

    def __init__(self, study: TrialStudy, trial_id: int, overseer: Overseer) -> None:
        super().__init__(study, trial_id)
        self._overseer = overseer
        self._own_keys: set[str] = set()

    @property
    def relative_params(self) -> dict[str, Any]:
        return {} if exhaustion.lacks_search_space(self.study) else super().relative_params

    def report(self, value: float, step: int) -> None:
        self._overseer.reporting(step)
        with self.study._journal.deferring():
            super().report(value, step)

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
        with journal.deferring(), journal.reading_once(_JUST_REPORTED):
            if journal.offline:
                journal.sync()
            return not journal.offline and super().should_prune() and not journal.offline
