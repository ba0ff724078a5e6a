"""Journal entries as bytes, in the format of Optuna's own journal."""

import enum
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, distribution_to_json, json_to_distribution

from tunequeue.errors import OptionError

_FORMS = "forms"  # an extra field, which Optuna ignores: where JSON has made lists of tuples, and text of keys
_DEEPEST = 100  # every reader must be able to copy and pickle it, wherever its stack stands
_LARGEST = 64 * 10**6
_SPLIT_LETTER = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")  # JSON would read these two as one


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


def _lost_forms(value: object, path: tuple[str | int, ...] = ()) -> Iterator[tuple[object, list[object] | None]]:
    """The paths of tuples, and of dicts with their keys if any is not text. Innermost first."""
    if len(path) > _DEEPEST:
        raise OptionError(f"A study holds nothing that is nested over {_DEEPEST} deep, or holds itself. Flatten it.")
    parts: Iterable[tuple[str | int, object]] = ()
    if isinstance(value, dict):
        parts = {key if isinstance(key, str) else json.dumps(key): item for key, item in value.items()}.items()
        if len(parts) < len(value):
            raise OptionError("A study holds no dict with two keys that read alike, such as 1 and '1'. Rename one.")
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    for key, item in parts:
        if isinstance(item, dict | list | tuple):
            yield from _lost_forms(item, (*path, key))
    if isinstance(value, tuple):
        yield path, None
    elif isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        yield path, list(value)


def _dumps(fields: dict[str, Any]) -> str:
    """JSON that `decode` turns into the same again. Raises for what it cannot hold."""
    forms = list(_lost_forms(fields))
    text = json.dumps(fields | {_FORMS: forms} if forms else fields, default=_simplify, separators=(",", ":"))
    if len(text) > _LARGEST:
        raise OptionError(
            f"This value takes {len(text) / 1e6:,.0f} MB, and a study holds none over {_LARGEST // 10**6} MB",
            step="Write it to a file in tunequeue.current().directory, or use save_checkpoint.",
        )
    if "\\ud" in text and _SPLIT_LETTER.search(json.dumps(fields, default=_simplify, ensure_ascii=False)):
        raise OptionError("A study holds no text with a letter that is split into two UTF-16 surrogates. Join them.")
    return text


def decode(text: bytes | str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(text)
    for (*path, last), keys in fields.get(_FORMS, ()):
        holder = functools.reduce(lambda inner, key: inner[key], path, fields)
        holder[last] = tuple(holder[last]) if keys is None else dict(zip(keys, holder[last].values(), strict=False))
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
    if _FORMS in fields:
        return CategoricalDistribution(fields["attributes"]["choices"])
    return json_to_distribution(text)


def encode_time(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).isoformat(timespec="microseconds") if moment else None


def decode_time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text).astimezone().replace(tzinfo=None) if text else None
