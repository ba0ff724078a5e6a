"""A trial of `extend`: it is never pruned, and it must really go on from its parent's checkpoint."""

from collections.abc import Callable

from tunequeue.schedulers.hooks import TrialHooks, Unfit


class ExtensionHooks(TrialHooks):
    _resumed_at: int | None = None
    _loaded = _went_further = False

    def should_prune(self, ask_pruner: Callable[[], bool]) -> bool:
        return False

    def on_resume(self, step: int) -> None:
        self._resumed_at = step

    def on_load(self) -> None:
        self._loaded = True

    def before_report(self, step: int) -> None:
        self._check_loaded()
        self._went_further |= self._resumed_at is not None and step > self._resumed_at

    def after_return(self) -> None:
        self._check_loaded()
        if self.trial.tries == 1 and self._resumed_at not in (None, -1) and not self._went_further:
            self.note(
                "extend",
                f"Trial {self.trial.number} reported no step after {self._resumed_at}, where its parent ended. "
                "Give extend an objective that trains for longer, and that counts its steps on from the checkpoint's.",
            )

    def _check_loaded(self) -> None:
        if self._resumed_at is not None and not self._loaded:
            raise Unfit(
                "extend hands a model on through its checkpoint, and the objective began anew without it. "
                "Begin it with tunequeue.load_checkpoint()."
            )
