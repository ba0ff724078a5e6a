"""Keras 3 in a trial, on any backend: `model.fit(..., callbacks=[tunequeue.keras.Callback(trial, "val_loss")])`."""

from pathlib import Path
from typing import Any

import optuna

from tunequeue.errors import OptionError
from tunequeue.trial import frameworks
from tunequeue.trial.context import current

with frameworks.extra("keras"):
    import keras

__all__ = ["Callback"]
_FILE = "keras.weights.h5"


class Callback(frameworks.Monitoring, keras.callbacks.Callback):  # type: ignore[misc]
    """Reports `monitor` after each epoch, prunes, logs the other metrics, and saves and resumes checkpoints.

    Put it last among the callbacks, so that it sees what the others log and change.
    """

    def __init__(self, trial: optuna.trial.BaseTrial, monitor: str) -> None:
        super().__init__()
        self._reporter = frameworks.Reporter(trial, monitor)
        self._awaits_validation = monitor.startswith("val_")
        self._resumed = False

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if current().world_size > 1 and keras.distribution.distribution() is None:
            raise OptionError(
                f"This trial's {current().world_size} processes would train apart. Leave out processes=, "
                "and use the trial's GPUs through the backend's own strategy, such as keras.distribution.DataParallel."
            )
        folder, notes = self._reporter.begin(), self._reporter.notes
        theirs, notes.settings = notes.settings, self._learning_rate()
        if folder:
            self._restore(folder)
            if (restored := self._learning_rate()) is not None and notes.settings is not None:
                # Of an optimizer's settings only this is saved. It keeps what other callbacks have done to it.
                self.model.optimizer.learning_rate = restored * (notes.settings / theirs) if theirs else notes.settings
        else:
            notes.history = {"epochs": [], "logs": {}}

    def _learning_rate(self) -> float | None:
        """None for a schedule, which is no part of a checkpoint."""
        rate = getattr(self.model.optimizer, "learning_rate", None)
        return float(rate.numpy()) if isinstance(rate, keras.Variable) else None

    def _restore(self, folder: Path) -> None:
        model, notes = self.model, self._reporter.notes
        if not model.built:
            model.build_from_config(notes.history["build"])
        if model.optimizer and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(folder / _FILE)
        model._initial_epoch = notes.step + 1  # as Keras's own BackupAndRestore tells `fit`
        self._resumed = True

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Finishes a resume, now that `fit` has read its first epoch and cleared its history."""
        if self._resumed:
            self._resumed, self.model._initial_epoch = False, None
            history, saved = self.model.history, self._reporter.notes.history
            history.epoch = list(saved["epochs"])
            history.history = {name: list(values) for name, values in saved["logs"].items()}

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs, history = logs or {}, self._reporter.notes.history
        validated = any(name.startswith("val_") for name in logs)
        self._reporter.report(epoch, logs, due=validated or not self._awaits_validation)
        if self._reporter.saves:
            history["build"] = self.model.get_build_config()
            history["epochs"].append(epoch)
            for name in logs.keys() & self._reporter.notes.metrics.keys():
                history["logs"].setdefault(name, []).append(self._reporter.notes.metrics[name])
            with self._reporter.saving() as folder:
                self.model.save_weights(folder / _FILE)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self.on_epoch_begin(0)  # for a resume that had no epoch left
        self._reporter.require_monitor()
