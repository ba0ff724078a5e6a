"""Journal entries as bytes, in the format of Optuna's own journal."""

import enum
import functools
import json
import os
from datetime import UTC, datetime
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, distribution_to_json, json_to_distribution

_TUPLES = "tuples"  # an extra field, which Optuna ignores: where JSON has turned tuples into lists


class Op(enum.IntEnum):
    CREATE_STUDY = 0
    STUDY_USER_ATTR = 2
    STUDY_SYSTEM_ATTR = 3
    CREATE_TRIAL = 4
    PARAM = 5
    STATE = 6
    REPORT = 7
    TRIAL_USER_ATTR = 8
    TRIAL_SYSTEM_ATTR = 9


def _simplify(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    raise TypeError(
        f"A {type(value).__name__} cannot be stored in a study, which holds numbers, text, and lists and dicts "
        "of them. For a choice, suggest a name and look the object up; for a model, use save_checkpoint."
    )


def _tuple_paths(value: object, path: tuple[str | int, ...] = ()) -> list[tuple[str | int, ...]]:
    """Innermost first, the order in which they can be restored."""
    if isinstance(value, dict):
        parts = [(key, item) for key, item in value.items() if isinstance(key, str)]
    elif isinstance(value, list | tuple):
        parts = list(enumerate(value))  # type: ignore[arg-type]
    else:
        return []
    inner = [
        p for key, item in parts if isinstance(item, dict | list | tuple) for p in _tuple_paths(item, (*path, key))
    ]
    return [*inner, path] if isinstance(value, tuple) else inner


def _dumps(fields: dict[str, Any]) -> str:
    paths = _tuple_paths(fields)
    return json.dumps(fields | {_TUPLES: paths} if paths else fields, default=_simplify, separators=(",", ":"))


def decode(text: bytes | str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(text)
    for *path, last in fields.get(_TUPLES, ()):
        holder = functools.reduce(lambda inner, key: inner[key], path, fields)
        holder[last] = tuple(holder[last])
    return fields


def encode(op: Op, **fields: object) -> bytes:
    # Optuna names the writer here. A name for each entry lets a repeated write be recognised.
    return _dumps({"op_code": op, "worker_id": os.urandom(8).hex(), **fields}).encode()


def encode_distribution(distribution: BaseDistribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return _dumps({"name": "CategoricalDistribution", "attributes": {"choices": list(distribution.choices)}})
    return distribution_to_json(distribution)


@functools.lru_cache(maxsize=4096)
def decode_distribution(text: str) -> BaseDistribution:
    fields = decode(text)
    if _TUPLES in fields:
        return CategoricalDistribution(fields["attributes"]["choices"])
    return json_to_distribution(text)


def encode_time(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).isoformat(timespec="microseconds") if moment else None


def decode_time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text).astimezone().replace(tzinfo=None) if text else None
