"""A copy of tunequeue that takes writes from any attempt, to show that the checker notices."""

import shutil
from pathlib import Path

import tunequeue

_PATCHES = (
    (
        "trials.lua",
        "if attempt and not attempt.revoked and attempt.number == number then return attempt end",
        "return attempt or {}",
    ),
    (
        "outputs.lua",
        "local trial = open_trial(study, args.number)",
        "local trial = open_trial(study, args.number) or {}",
    ),
    (
        "outputs.lua",
        "local attempt = edit(KEY.attempts, args.attempt)",
        "local attempt = edit(KEY.attempts, args.attempt) or {id = ''}",
    ),
)


def make_copy(folder: Path) -> Path:
    """Returns the folder to put on PYTHONPATH."""
    package = folder / "unfenced" / "tunequeue"
    shutil.copytree(Path(tunequeue.__file__).parent, package)
    for name, fenced, unfenced in _PATCHES:
        path = package / "store" / "lua" / name
        source = path.read_text()
        if source.count(fenced) != 1:
            raise RuntimeError(f"{name} no longer holds {fenced!r} exactly once. Bring {__file__} up to date.")
        path.write_text(source.replace(fenced, unfenced))
    return package.parent
