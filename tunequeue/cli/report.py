"""The command that writes a report."""

import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from tunequeue.cli.common import PasswordFile, StudyNames, Url, reach
from tunequeue.errors import OptionError, TunequeueError
from tunequeue.util.text import plain


def report(
    studies: StudyNames,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: STUDY-report.html.")
    ] = None,
    url: Url = None,
    password_file: PasswordFile = None,
) -> None:
    """Write one HTML file on a study, or on several side by side."""
    from tunequeue.optuna_ext.storage import JournalsStorage
    from tunequeue.store import catalog
    from tunequeue.web import report as reports
    from tunequeue.web.results import Results
    from tunequeue.web.templating import PLOTLY_ADVICE, has_plotly

    if not has_plotly():
        raise TunequeueError(PLOTLY_ADVICE)
    gc.disable()  # a large study is millions of objects, and none is garbage
    store = reach(url, password_file).store
    entries = [catalog.by_name(store, name) for name in dict.fromkeys(studies)]
    target = (output or Path(reports.file_name(entries))).expanduser()
    storage = JournalsStorage(store)
    try:
        _check_replaceable(target, reports.MARK)
        _write(target, reports.report([Results(storage, entry) for entry in entries]))
    except OSError as error:
        raise OptionError(f"Cannot write {str(target)!r}: {error.strerror}. Give another --output.") from None
    print(f"The report is in {plain(target)}.")


def _check_replaceable(target: Path, mark: str) -> None:
    if target.is_file():
        with target.open("rb") as file:
            beginning = file.read(1024)
        if not beginning or mark.encode() in beginning:
            return
    if target.exists():
        raise OptionError(f"{str(target)!r} exists already, and is not a report. Give a new file as --output.")


def _write(target: Path, page: str) -> None:
    """The file appears whole, or stays as it was."""
    target = target.resolve()
    draft = target.with_name(f".report-{os.urandom(4).hex()}")
    try:
        draft.write_text(page, encoding="utf-8")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
