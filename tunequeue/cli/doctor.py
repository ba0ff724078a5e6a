"""The command that checks a set-up."""

import sys
from typing import Annotated

import typer

from tunequeue.cli.common import Json, PasswordFile, Url, console, print_json
from tunequeue.util.text import count, plain, without_password
from tunequeue.version import library_versions

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red", "skipped": "dim"}


def doctor(
    url: Url = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
    full: Annotated[bool, typer.Option("--full", help="Also try the idle GPUs with real trials.")] = False,
) -> None:
    """Check Redis, the driver, the GPUs and versions, and say how to mend what is wrong.

    The exit status is 1 if there is a problem, and 0 if there are at most warnings.
    """
    import logging
    import platform

    from rich.table import Column, Table
    from rich.text import Text

    from tunequeue.cli.checks import Finding, examine

    logging.getLogger("tunequeue").setLevel(logging.ERROR)  # the findings say it all
    findings = list(examine(url, password_file))
    if full and not any(finding.check == "redis" and finding.level == "problem" for finding in findings):
        from tunequeue.cli.proof import prove

        print("Trying the pool with real trials. This takes about a minute.", file=sys.stderr)
        versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
        findings += [Finding("versions", "ok", f"{versions}, on {platform.platform()}."), *prove(url, password_file)]
        findings = [finding._replace(found=without_password(finding.found)) for finding in findings]
    problems, warnings = (sum(finding.level == level for finding in findings) for level in ("problem", "warning"))
    if as_json:
        print_json({"ok": not problems, "findings": [finding._asdict() for finding in findings]})
    else:
        grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for check, level, found, mend in findings:
            said = Text.assemble((f"{plain(check)}: ", "bold"), plain(found))
            grid.add_row(Text(level, _COLOURS[level]), said + (f"\nTo mend it: {plain(mend)}" if mend else ""))
        console().print(grid)
        print(f"\n{count(problems, 'problem')}, {count(warnings, 'warning')}.")
    raise typer.Exit(1 if problems else 0)
