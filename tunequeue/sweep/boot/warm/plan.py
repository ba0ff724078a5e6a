"""In a template: which of the steps that programs have reported it imports."""

from __future__ import annotations

import os
import sys

from . import STEPS, append, entries, library_settings
from .hazards import Hazard
from .recording import Recording
from .step import Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REFUSED = "refused"
_MOST_HAZARDS = 4  # each costs all the imports again


class Plan:
    def __init__(self, folder: str, settings: dict[str, Any], recording: Recording) -> None:
        self._folder, self._settings, self._recording = folder, settings, recording
        self._refused: dict[str, str] = dict(entries(folder, _REFUSED)[0])
        self._may_refuse = _MOST_HAZARDS - len(self._refused)
        self._left_out: dict[str, Any] = {}  # each with the variables that its program had set
        self._offset = 0
        self.reasons: dict[str, str] = {}  # why a library was left out, as far as that is not for another's sake

    def follow(self) -> bool:
        """Import what has been reported since the last call. False if the template must begin again."""
        reports, self._offset = entries(self._folder, STEPS, self._offset)
        for report in reports:
            name = report["name"]
            if name in sys.modules or name in self._left_out:
                continue
            reason = self._refused.get(name) or self._doubt(report)
            if reason is not None:
                self._left_out[name] = report["variables"]
                if reason and report["installed"]:
                    self.reasons[name] = reason
                continue
            try:
                self._import(report)
            except BaseException as error:
                what = str(error) if isinstance(error, Hazard) else f"ends with {error!r}"
                append(self._folder, _REFUSED, (name, f"its import {what}"))
                return False
        return True

    def _doubt(self, report: dict[str, Any]) -> str | None:
        """Why a step is not even tried, or None. The reason is empty if it follows from another's."""
        name = report["name"]
        if any(name.startswith(f"{other}.") for other in self._left_out):
            return ""
        if self._may_refuse <= 0 and not self._refused.keys() - self._left_out.keys():
            return ""
        # One that is left out would bring in modules of this step before the program has set its variables.
        if any(variables != report["variables"] for variables in self._left_out.values()):
            return ""
        ours = library_settings(name) if report["installed"] else {}
        for key, value in report["settings"].items():
            if ours.get(key, value) != value:
                return f"the program changes {key} first"
        if report["late"] and self._settings["sets_defaults"] and "torch's default dtype" in ours:
            return "the program may set torch's defaults first"
        return None

    def _import(self, report: dict[str, Any]) -> None:
        variables = report["variables"]
        earlier = self._recording.steps[-1].variables
        for name, value in variables.items():
            if name in earlier and earlier[name] == value:
                continue  # a library may have changed it since
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        added = [entry for step in self._recording.steps for entry in step.added[0][1]]
        sys.path[:] = [*report["path"], *(entry for entry in added if entry not in report["path"])]
        sys.argv[0] = report["script"]
        step = Step(report["name"], variables)
        self._recording.record(step, [*report["own"], *self._left_out], report["late"])
        if ours := step.read.intersection(self._settings["per_trial"]):
            raise Hazard(f"reads {min(ours)}, which each trial has its own of")
        # A line that set a variable in this trial, and before any could differ, does so in all.
        lines = self._settings["assignments"] if report["late"] else {}
        unsure = report["unsure"] | {name for name, count in lines.items() if count > (name in variables)}
        for name in sorted(unsure):
            if step.may_read(name):
                raise Hazard(f"may read {name}, which the program may set otherwise in each trial")
