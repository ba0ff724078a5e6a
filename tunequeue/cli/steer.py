"""Commands that steer: pause, resume, stop, retry, drain and undrain."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tunequeue.cli.common import PasswordFile, StudyName, TrialNumber, Url, completions, open_study, reach
from tunequeue.errors import TunequeueError
from tunequeue.util.text import count


def _targets(context: typer.Context) -> list[str]:
    from tunequeue.store import ops

    return completions(context, lambda store: (worker.name for worker in ops.snapshot(store).workers))


Target = Annotated[str, typer.Argument(metavar="WORKER[:GPU]", show_default=False, autocompletion=_targets)]


def _steer(study: str, action: Literal["pause", "resume", "stop"], url: str | None, password_file: Path | None) -> None:
    from tunequeue.store import catalog, ops
    from tunequeue.store.reconcile import reconcile

    store = reach(url, password_file).store
    study_id = catalog.by_name(store, study).id
    runs = [run for run in reconcile(store).runs if run.study == study_id]
    if not runs:
        raise TunequeueError(f"{study!r} is not running, so there is nothing to {action}. Its script starts it.")
    for run in runs:
        ops.steer(store, run.id, action)


def pause(study: StudyName, url: Url = None, password_file: PasswordFile = None) -> None:
    """Pause a study: running trials leave at their next save."""
    _steer(study, "pause", url, password_file)
    print(f"Paused {study!r}. Running trials leave at their next save, or finish.")


def resume(study: StudyName, url: Url = None, password_file: PasswordFile = None) -> None:
    """Go on with a paused study."""
    _steer(study, "resume", url, password_file)
    print(f"Resumed {study!r}.")


def stop(study: StudyName, trial: TrialNumber = None, url: Url = None, password_file: PasswordFile = None) -> None:
    """End a study's run now, or one trial. Stopped trials become PRUNED."""
    from tunequeue.store import catalog, ops

    if trial is None:
        _steer(study, "stop", url, password_file)
        print(f"Stopped {study!r}.")
    else:
        store = reach(url, password_file).store
        ops.stop_trial(store, catalog.by_name(store, study).id, trial)
        print(f"Stopped trial {trial} of {study!r}.")


def retry(study: StudyName, trial: TrialNumber = None, url: Url = None, password_file: PasswordFile = None) -> None:
    """Queue the failed trials' parameters, or one trial's, for the next run."""
    if numbers := open_study(study, url, password_file).retry(trial):
        print(f"Queued {count(len(numbers), 'trial')} again: {', '.join(map(str, numbers))}. The next run takes them.")
    else:
        print(f"{study!r} has no failed trial to retry.")


def drain(target: Target, url: Url = None, password_file: PasswordFile = None) -> None:
    """Take a worker, or one of its GPUs, out of use."""
    from tunequeue.client.drain import set_drained

    set_drained(reach(url, password_file).store, target, True)
    print(f"Drained {target!r}. Its trials leave at their next save, or finish.")


def undrain(target: Target, url: Url = None, password_file: PasswordFile = None) -> None:
    """Bring a drained worker or GPU back."""
    from tunequeue.client.drain import set_drained

    set_drained(reach(url, password_file).store, target, False)
    print(f"{target!r} is back in use.")
