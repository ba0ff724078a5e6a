"""The files in a trial's own folder."""

import itertools
import os
from pathlib import Path
from typing import IO, NamedTuple

from optuna.trial import FrozenTrial

from tunequeue.store import artifacts
from tunequeue.store.catalog import StudyEntry
from tunequeue.store.client import Store


class Listing(NamedTuple):
    sizes: dict[str, int]  # by path
    more: bool
    remark: str


def _folder(study: StudyEntry, trial: FrozenTrial) -> Path:
    return Path(artifacts.FOLDER_NAME, "outputs", study.folder, str(trial.number)).resolve()


def listing(store: Store, study: StudyEntry, trial: FrozenTrial, most: int) -> Listing:
    folder = _folder(study, trial)
    found = list(itertools.islice((p for p in folder.rglob("*") if p.is_file() and not p.is_symlink()), most + 1))
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in sorted(found[:most])}
    return Listing(sizes, len(found) > most, "" if sizes else "It has none in the folder that the dashboard runs in.")


def open_file(store: Store, study: StudyEntry, trial: FrozenTrial, path: str) -> IO[bytes]:
    folder = _folder(study, trial)
    if "\0" in path or not (file := (folder / path).resolve()).is_relative_to(folder) or not os.path.isfile(file):
        raise KeyError(f"Trial {trial.number} has no file {path!r}.")
    return file.open("rb")
