"""Stands in for the user's script in a process that multiprocessing spawns from a trial."""

import os
from pathlib import Path

from tunequeue.shipping.frozen import FrozenSource
from tunequeue.shipping.package import Package


def _restore(scratch: Path) -> None:
    package = Package(scratch / "package")
    FrozenSource(package.manifest, scratch / "source").activate(globals())
    for part in reversed(package.manifest.pickles):
        package.load(part, globals())


if __name__ == "__mp_main__":
    _restore(Path(os.environ["TUNEQUEUE_TRIAL_PACKAGE"]))
