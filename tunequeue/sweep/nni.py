"""An NNI experiment's config file, in its first or its second form, as our own keys."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from tunequeue.sweep import schema
from tunequeue.sweep.document import Keys, Mistake

BATCH = "combine_params"  # the one parameter of a batch tuner's space
_METRIC = "default"
_PLACES: dict[str, list[Keys]] = {
    "command": [("trialCommand",), ("trial", "command")],
    "name": [("experimentName",)],
    "parameters": [("searchSpace",), ("searchSpaceFile",), ("searchSpacePath",)],
    "trials": [("maxTrialNumber",), ("maxTrialNum",)],
    "n_jobs": [("trialConcurrency",)],
    "gpus": [("trialGpuNumber",), ("trial", "gpuNum")],
    "timeout": [("maxExperimentDuration",), ("maxExecDuration",)],
    "trial_timeout": [("maxTrialDuration",)],
}
_FOLDER: list[Keys] = [("trialCodeDirectory",), ("trial", "codeDir")]
_ALGORITHMS = ("tuner", "advisor", "assessor")
_OF_NNIS_MANAGER = {
    *("authorName", "debug", "logLevel", "logDir", "logCollection", "nniManagerIp", "versionCheck", "multiThread"),
    *("multiPhase", "experimentWorkingDirectory", "experimentType", "tunerGpuIndices", "useAnnotation"),
}
_OF_MACHINES = re.compile(r"trainingService(Platform)?|machineList|sharedStorage|\w+Config")
_SAMPLERS = {"tpe": "tpe", "random": "random", "gridsearch": "grid", "batchtuner": "grid", "batch": "grid"}
_LIKE_TPE = {"anneal", "evolution", "smac", "metis", "metistuner", "gp", "gptuner", "dngo", "dngotuner"}
_WITH_BUDGETS = {"hyperband": ("R", 60), "bohb": ("max_budget", 3)}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def is_config(data: dict[str, Any]) -> bool:
    return "command" not in data and _find(data, _PLACES["command"]) is not None


def translate(data: dict[str, Any], path: Path, notes: list[Mistake]) -> tuple[dict[str, Any], dict[str, Keys]]:
    """Returns our keys, and for each where the file has it. A file may hold keys of ours too, which go first."""
    if data.get("useAnnotation"):
        raise Mistake(("useAnnotation",), "Annotations are not read. Call nni.get_next_parameter, with a search space.")
    origins = {key: place for key, places in _PLACES.items() if (place := _find(data, places))}
    own = {key: _at(data, place) for key, place in origins.items()}
    if "parameters" not in own | data:
        raise Mistake((), "The search space is missing. Add searchSpace or searchSpaceFile.")
    for key in own.keys() & {"timeout", "trial_timeout"}:
        own[key] = _seconds(own[key], origins[key])
    if own.get("gpus") == 0 and "CUDA_VISIBLE_DEVICES" in str(own["command"]):
        del own["gpus"]  # the command has chosen a GPU in NNI's place
    elif own.get("gpus") == 0 and "gpus" not in data:
        notes.append(Mistake(origins["gpus"], "Trials get no GPU. Remove this to give each one."))
    own["command"] = _command(own["command"], _folder(data, path), origins["command"], notes)
    own |= _strategy(data, notes)
    known = {place[0] for places in (*_PLACES.values(), _FOLDER) for place in places} | {*_ALGORITHMS}
    for key in data:
        if _OF_MACHINES.fullmatch(key):
            if data[key] not in ("local", {"platform": "local"}):
                notes.append(Mistake((key,), "This is not used. Trials run on tunequeue's workers, and on their GPUs."))
        elif key not in known | _OF_NNIS_MANAGER:
            own[key] = data[key]
            origins.pop(key, None)
    return own, origins


def _find(data: dict[str, Any], places: list[Keys]) -> Keys | None:
    return next((place for place in places if _at(data, place) is not None), None)


def _at(data: Any, place: Keys) -> Any:
    for key in place:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _seconds(given: object, keys: Keys) -> float:
    if not (found := re.fullmatch(r"(\d+\.?\d*)\s*([smhd]?)", str(given).strip().lower())):
        raise Mistake(keys, f"{given!r:.60} is no duration. Give a number with s, m, h or d, as in 90m.")
    return float(found[1]) * _SECONDS[found[2] or "s"]


def _folder(data: dict[str, Any], path: Path) -> str:
    """Where NNI would run the command, from here."""
    place = _find(data, _FOLDER)
    folder = (path.parent / os.path.expanduser(str(_at(data, place) if place else "."))).resolve()
    if not folder.is_dir():
        raise Mistake(place or (), f"There is no folder {folder}. Correct the path, which starts at this file.")
    if not folder.is_relative_to(Path.cwd().resolve()):
        again = f"cd {shlex.quote(str(folder))} && tunequeue run {shlex.quote(str(path.resolve()))}"
        raise Mistake(place or (), f"The trials' code lies outside the current folder. Run: {again}")
    return os.path.relpath(folder, Path.cwd().resolve())


def _command(line: object, folder: str, keys: Keys, notes: list[Mistake]) -> object:
    """NNI gives its command to a shell."""
    if not isinstance(line, str):
        raise Mistake(keys, "Give the command as one line of text.")
    line, removed = re.subn(r"(?:\bexport\s+)?\bCUDA_VISIBLE_DEVICES=\S*?(?:\s*(?:&&|;)\s*|\s+)", "", line)
    if removed:
        notes.append(Mistake(keys, "CUDA_VISIBLE_DEVICES is left out, since each trial is given its own GPUs."))
    if folder != ".":
        line = f"cd {shlex.quote(folder)} && {line}"
    return ["bash", "-c", line] if re.search(r"[|&;<>$`*~\n]|^\s*\w+=", line.strip()) else line


def _algorithm(data: dict[str, Any], key: str) -> tuple[str, dict[str, Any]]:
    entry = data.get(key) or {}
    arguments = _at(entry, ("classArgs",)) or {}
    if not isinstance(entry, dict) or not isinstance(arguments, dict):
        raise Mistake((key,), "Give a name, and classArgs with keys and values.")
    name = entry.get("name") or entry.get(f"builtin{key.title()}Name") or ("custom" if entry else "")
    return str(name).lower(), arguments


def _strategy(data: dict[str, Any], notes: list[Mistake]) -> dict[str, Any]:
    key = "advisor" if data.get("advisor") else "tuner"
    (tuner, arguments), (assessor, assessing) = _algorithm(data, key), _algorithm(data, "assessor")
    own: dict[str, Any] = {"sampler": _SAMPLERS.get(tuner, "tpe")}
    if tuner in _LIKE_TPE:
        notes.append(Mistake((key,), "Optuna's TPE stands in for this tuner."))
    elif tuner in _WITH_BUDGETS:
        own["pruner"] = {"name": "asha", "reduction_factor": arguments.get("eta", 3)}
        notes.append(Mistake((key,), "Each trial gets the whole TRIAL_BUDGET, and ASHA stops the poor ones early."))
    elif tuner and tuner not in _SAMPLERS and "sampler" not in data:
        raise Mistake((key,), "tunequeue has no such tuner. Name TPE, Random or GridSearch, or add the key sampler.")
    if isinstance(arguments.get("seed"), int):
        own["seed"] = arguments["seed"]
    if assessor:
        own["pruner"] = {"name": "median", "n_startup_trials": 1, "n_warmup_steps": assessing.get("start_step", 0)}
        notes.append(Mistake(("assessor",), "Optuna's median pruner stands in for this assessor."))
    direction = arguments.get("optimize_mode") or assessing.get("optimize_mode")
    if direction is None:
        # NNI's TPE has minimized by default since the second form of the file, and its other tuners maximize.
        direction = "minimize" if tuner == "tpe" and "trialCommand" in data else "maximize"
        if "metric" not in data:
            notes.append(Mistake((key,), f"With no optimize_mode under classArgs, the result is to be {direction}d."))
    elif direction not in schema.DIRECTIONS:
        raise Mistake((key, "classArgs", "optimize_mode"), "Give minimize or maximize.")
    return own | {"metric": {"name": _METRIC, "direction": direction}}


def adjusted_space(data: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
    """With the parameter that the tuner adds, if it adds one."""
    tuner, arguments = _algorithm(data, "advisor" if data.get("advisor") else "tuner")
    return entries | {"TRIAL_BUDGET": arguments.get(*_WITH_BUDGETS[tuner])} if tuner in _WITH_BUDGETS else entries
