"""Mends to the script of the Optuna dashboard, made as it is served.

The script is minified, so the patterns leave its names open. They fit the version that pyproject.toml asks for.
"""

import re
from importlib import resources
from typing import NamedTuple

from tunequeue.web.templating import asset


class Mend(NamedTuple):
    fault: str
    pattern: str
    replacement: str


MENDS = (
    # It takes values from the complete trials, and their coordinates by the same index from all trials.
    Mend(
        "the contour plot is wrong once a trial was pruned or has failed",
        r'\.trials:\[\](?=,\w+=\w+\.filter\(\w+=>\{return"Complete")',
        '.trials.filter(trial=>trial.state==="Complete"&&trial.values):[]',
    ),
    Mend("plots take a parameter of 0 for none", r"\?\.param_internal_value\|\|null", "?.param_internal_value??null"),
    Mend(
        "the contour plot leaves out a parameter of 0",
        r"if\((\w+\.values\[\w+\])&&(\w+\.values\[\w+\])&&",
        r"if(\1!==null&&\2!==null&&",
    ),
    Mend(
        "the rank plot leaves out a parameter of 0",
        r"\];if\((\w+)&&(\w+)&&(\w+\.values)\)",
        r"];if(\1!==null&&\2!==null&&\3)",
    ),
    Mend("a quick click sends a name that is not yet whole", r"delay:500,textFieldProps", "delay:0,textFieldProps"),
    Mend(
        "a rename is said to copy the study",
        r"Please note that the study_id will be changed[^\"]*",
        "The study keeps its trials, logs, curves, checkpoints and files.",
    ),
    Mend("a rename is reported as a delete", r"(renameStudy:.{0,150}?`Success to) delete", r"\1 rename"),
    Mend(
        "a refusal has no reason",
        r"catch\((\w+)=>\{(\w+\(`Failed to (?:rename|delete) study \(id=\$\{\w+\}\))`",
        r"catch(\1=>{\2: ${\1.message}`",
    ),
    Mend(
        "a failed trial's error is hard to find",
        r'(" \(trial_id=",(\w+)\.trial_id,"\)"\]\}\),)(?=\(0,(\w+)\.jsxs\))',
        r"\1tunequeueTrial(\3.jsx,\2),",
    ),
    Mend(
        "a long attribute makes the page several screens wide",
        r'\{(children:\[\w+\.key," ",\w+\.value\])',
        r'{style:{whiteSpace:"pre-wrap",overflowWrap:"anywhere"},\1',
    ),
)


def mended() -> tuple[str, list[str]]:
    """The script with our own before it, and the faults that remain because this version differs."""
    script = (resources.files("optuna_dashboard") / "public" / "bundle.js").read_text(encoding="utf-8")
    remaining = []
    for mend in MENDS:
        script, found = re.subn(mend.pattern, mend.replacement, script)
        if not found:
            remaining.append(mend.fault)
    return asset("optuna.js") + script, remaining
