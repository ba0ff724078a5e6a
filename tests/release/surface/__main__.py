"""Records the installed version's surface. Run it once for each release: `cd tests && python -m release.surface`."""

import contextlib
import json
import tempfile
from pathlib import Path

from lab import Lab
from release.surface import HERE, PARTS, describe

import tunequeue

surface = {}
for part in PARTS:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        surface[part] = describe(lab, part)
with (HERE / f"{tunequeue.__version__}.json").open("x") as file:  # a release's record is never rewritten
    print(json.dumps(surface, indent=1), file=file)
