"""The top-level keys of a W&B sweep file, as our own."""

from typing import Any

from tunequeue.sweep import schema
from tunequeue.sweep.document import Keys, Mistake

_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "tpe"}


def is_sweep(data: dict[str, Any]) -> bool:
    return bool(data.keys() & {"method", "program"})


def without_unknown(data: dict[str, Any], notes: list[Mistake]) -> dict[str, Any]:
    """W&B goes on past keys that it does not know, and past empty ones."""
    unknown = list(filter(schema.is_foreign, data))
    notes += [Mistake((key,), "This is no key of W&B's or of tunequeue's, and is not used.") for key in unknown]
    return {key: value for key, value in data.items() if key not in unknown and value is not None}


def translate(data: dict[str, Any], notes: list[Mistake]) -> dict[str, Any]:
    """A file may mix W&B's keys with ours. `notes` gets each key that is not honoured as W&B would.

    The result's `metric` holds each objective's keys, by its place in the file.
    """
    given = data.get("metric", [])
    places: list[Keys] = [("metric", n) for n in range(len(given))] if isinstance(given, list) else [("metric",)]
    metrics = [{"name": e} if isinstance(e, str) else dict(e) for e in (given if isinstance(given, list) else [given])]
    own = {**data, "metric": dict(zip(places, metrics, strict=True))}

    def adopt(into: dict[str, Any], key: str, value: Any, origin: Keys) -> None:
        if key in into:
            raise Mistake(origin, f"This says what {key!r} says too. Keep one of them.")
        into[key] = value

    unused: list[Keys] = []
    for keys, metric in own["metric"].items():
        if "goal" in metric:
            adopt(metric, "direction", metric["goal"], (*keys, "goal"))
        if "target" in metric:
            adopt(own, "target", metric["target"], (*keys, "target"))
        unused += [(*keys, key) for key in metric if key.startswith("impute")]
    if "run_cap" in data:
        adopt(own, "trials", data["run_cap"], ("run_cap",))
    if "method" in data:
        adopt(own, "sampler", _SAMPLERS[data["method"]], ("method",))
    if "early_terminate" in data:
        adopt(own, "pruner", _pruner(data["early_terminate"], notes), ("early_terminate",))
    if "program" in data:
        own.setdefault("command", ["${interpreter}", "${program}", "${args}"])
    if data.get("method") == "bayes":
        notes.append(Mistake(("method",), "Optuna's TPE stands in for W&B's Gaussian process. See also sampler: gp."))
    for key in sorted(data.keys() & {"project", "entity"}):
        variable = f"WANDB_{key.upper()}"
        own["env"] = {variable: data[key], **(own.get("env") or {})}
        notes.append(Mistake((key,), f"No sweep is made in W&B. The program gets this as {variable}."))
    unused += [("controller",)] if "controller" in data else []
    unused += [("early_terminate", "strict")] if data.get("early_terminate", {}).get("strict") else []
    notes += [Mistake(keys, "tunequeue has nothing like this, and goes on without it.") for keys in unused]
    return own


def _pruner(entry: dict[str, Any], notes: list[Mistake]) -> dict[str, Any]:
    """What W&B calls Hyperband has one bracket, in which all runs are compared at each band. That is ASHA."""
    eta, given = max(round(entry.get("eta", 3)), 2), entry.keys() & {"min_iter", "max_iter", "s"}
    if eta != entry.get("eta", eta):
        notes.append(Mistake(("early_terminate", "eta"), f"Optuna takes a whole number, so this is {eta}."))
    if "min_iter" in given:
        first = entry["min_iter"]
        for key in sorted(given - {"min_iter"}):
            notes.append(Mistake(("early_terminate", key), "This is not used, since min_iter gives the bands."))
    elif given == {"max_iter", "s"}:
        bands = [entry["max_iter"] // eta**n for n in range(1, min(int(entry["s"]), 32) + 1)]
        first = min(filter(None, bands), default=1)
    else:
        raise Mistake(("early_terminate",), "Give either min_iter, or max_iter with s.")
    return {"name": "bands", "min_resource": first, "reduction_factor": eta}
