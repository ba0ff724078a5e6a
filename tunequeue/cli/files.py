"""Commands that move files: fetch, export and import."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tunequeue.cli.common import PasswordFile, StudyName, TrialNumber, Url, open_study, reach
from tunequeue.errors import OptionError, TunequeueError
from tunequeue.util.text import count, plain, size


def fetch(
    study: StudyName,
    trial: TrialNumber = None,
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to put its files. Default: STUDY-TRIAL.")
    ] = None,
    url: Url = None,
    password_file: PasswordFile = None,
) -> None:
    """Copy the best trial's own folder, or another's, to this machine."""
    from tunequeue.client.fetch import fetch

    number, path, files = fetch(open_study(study, url, password_file), trial, to)
    sizes = [file.size for file in files if file.kind == "file"]
    print(f"Fetched {count(len(sizes), 'file')} ({size(sum(sizes))}) of trial {number} to {plain(path)}")


def export(
    study: StudyName,
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    url: Url = None,
    password_file: PasswordFile = None,
) -> None:
    """Write a whole study to one file."""
    from tunequeue.client.export import export_study

    opened = open_study(study, url, password_file)
    source = export_study(opened._storage, opened._id, file)
    for sentence in source.missing:
        print(f"Note: The file lacks this. {plain(sentence)}", file=sys.stderr)
    written = f"{plain(file)} ({size(file.stat().st_size)})"
    print(f"Exported {study!r} and its {count(source.entry.trials, 'trial')} to {written}.")


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Default: the one that it had.")] = None,
    url: Url = None,
    password_file: PasswordFile = None,
) -> None:
    """Make a study of a file that `export` has written."""
    from optuna.exceptions import DuplicatedStudyError

    from tunequeue.client.export import check_file, import_study
    from tunequeue.client.storage import Storage

    if name is not None and not name.strip():
        raise OptionError("--name is empty. Give some text.")
    check_file(file)
    try:
        entry = import_study(Storage._over(reach(url, password_file, create=True)), file, name)
    except DuplicatedStudyError as error:
        raise TunequeueError(f"{error} Nothing was imported. Give the new one another name with --name.") from None
    print(f"Imported {entry.name!r} and its {count(entry.trials, 'trial')}.")


import_.__name__ = "import"  # the command's name
