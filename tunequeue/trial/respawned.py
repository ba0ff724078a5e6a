"""Stands in for the user's script in a process that multiprocessing spawns from a trial."""

import os
from pathlib import Path

from tunequeue.shipping.frozen import FrozenSource
from tunequeue.shipping.package import Package, script_code
from tunequeue.trial.script_state import ScriptState


def _restore(scratch: Path) -> None:
    package = Package(scratch / "package")
    FrozenSource(package.manifest, scratch / "source").activate(globals())
    if package.manifest.rerun:  # as multiprocessing does with any script: all but its `__main__` block
        exec(script_code(package.manifest), globals())
        return
    ScriptState(package, lambda topic, text: None, globals()).restore()  # the trial has said what fails
    for part in ("setup", "objective"):
        if part in package.manifest.pickles:
            package.load(part, globals())


if __name__ == "__mp_main__":
    _restore(Path(os.environ["TUNEQUEUE_TRIAL_PACKAGE"]))
