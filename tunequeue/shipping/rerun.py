"""What a worker needs to run a script again up to one of its calls, and to tell whether it came out the same."""

import contextlib
import hashlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import msgspec
import numpy

_MOST_ITEMS = 10**6


class Call(msgspec.Struct):
    """One run that a script has started."""

    study: str
    trials: int  # that had begun before it


class Rerun(msgspec.Struct):
    calls: list[Call]  # the last is this run's
    unnamed: list[str]  # the names that its studies got which it made without one
    line: int  # of the script's top level. What follows that statement is not run, even if the call is missed
    directory: str
    argv: list[str]
    digests: dict[str, bytes] = {}  # of the plain data among the globals that the objective uses


def digests(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, bytes]:
    """For those of the names that hold numbers, text, arrays or tables."""
    found = {}
    for name in names:
        digest = hashlib.sha256()
        with contextlib.suppress(KeyError, TypeError, ValueError, RuntimeError):
            _feed(digest, namespace[name])
            found[name] = digest.digest()
    return found


def _feed(digest: Any, value: Any) -> None:
    kind, torch, pandas = type(value), sys.modules.get("torch"), sys.modules.get("pandas")
    if value is None or issubclass(kind, int | float | str | bytes | PurePath | numpy.generic):
        digest.update(repr(value).encode())
    elif issubclass(kind, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        for item in value.items() if issubclass(kind, dict) else value:
            _feed(digest, item)
    elif kind is numpy.ndarray and not value.dtype.hasobject:
        digest.update(numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8))
    elif torch and kind is torch.Tensor:
        _feed(digest, value.detach().cpu().numpy())
    elif torch and kind is torch.utils.data.Subset:
        _feed(digest, value.indices)
    elif torch and kind is torch.utils.data.DataLoader:
        _feed(digest, value.dataset)
    elif pandas and kind in (pandas.DataFrame, pandas.Series):
        _feed(digest, pandas.util.hash_pandas_object(value).to_numpy())
    else:
        raise TypeError(kind)
