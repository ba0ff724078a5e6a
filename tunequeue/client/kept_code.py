"""Keeping a run's package for `rerun`, and putting it together again.

It is cut into its source files, its large data and the rest, since runs mostly differ in only the last of these.
"""

import functools
import itertools
import mmap
import os
import re
from pathlib import Path
from typing import IO

import msgspec

from tunequeue.errors import ShippingError, TunequeueError
from tunequeue.model import Location, RunRecord
from tunequeue.shipping import package, settings
from tunequeue.shipping.package import Manifest
from tunequeue.shipping.rerun import Rerun
from tunequeue.store import artifacts, catalog, code
from tunequeue.store.client import Store
from tunequeue.store.code import Content, KeptCode
from tunequeue.util.text import size

_OWN_PART = 2**16  # a pickle or a buffer of this size is a part by itself
_LARGEST = 10**9
_MOST_CALLS = 100
_SECRET_NAME = re.compile("|".join([*settings.SECRET_WORDS, "PASS", "PW", "PIN", "CRED"]), re.IGNORECASE)
_PLAIN_VALUE = re.compile(r"[-+.,:\de]{0,10}|[a-zA-Z_]{1,16}|\.?/[\w./-]*")  # a number, a word or a path


def keep(store: Store, run: RunRecord, file: IO[bytes], way: Rerun | None) -> KeptCode:
    """Store the parts of the package in `file`. A failure is for `rerun` to tell, and holds up no run."""
    harmless = settings.library_variables()
    env = {name: value for name, value in run.env.items() if harmless.get(name) == value or _is_plain(name, value)}
    kept = KeptCode(python=run.python, code=run.code, processes=run.processes, scheduled=bool(run.scheduler), env=env)
    kept.withheld = sorted(run.env.keys() - env.keys())
    kept.way = msgspec.msgpack.encode(way) if way and len(way.calls) <= _MOST_CALLS else b""

    is_small = file.seek(0, os.SEEK_END) <= code.SMALL  # such a file may be in memory, with no descriptor
    file.seek(0)
    view = memoryview(file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    manifest, end = package.read_manifest(view)
    files, manifest.files = manifest.files, {}
    described: list[Content] = [msgspec.msgpack.encode(manifest), msgspec.msgpack.encode(files, order="sorted")]
    place = functools.partial(_place, run, catalog.by_id(store, run.study).folder)
    try:
        data = _cut(view[:end], manifest) if end <= _LARGEST else []
        kept.unkept = f"its objective holds {size(end)}, and up to 1 GB is kept" if end > _LARGEST else ""
        kept.manifest, kept.files, *kept.pickles = code.keep_parts(store, run.study, described + data, place)
    except Exception as error:  # any filesystem's errors
        kept.unkept = error.cause if isinstance(error, TunequeueError) else str(error)
    return kept


def _is_plain(name: str, value: str) -> bool:
    return bool(_PLAIN_VALUE.fullmatch(value)) and not _SECRET_NAME.search(name)


def _cut(pickles: memoryview, manifest: Manifest) -> list[Content]:
    spans = [span for spans in manifest.pickles.values() for span in spans if span[1] - span[0] >= _OWN_PART]
    cuts = sorted({0, len(pickles), *itertools.chain(*spans)})
    return [pickles[start:end] for start, end in itertools.pairwise(cuts)]


def _place(run: RunRecord, study_folder: str, digest: str, length: int) -> Location:
    name = code.part_name(study_folder, digest)
    others_need_it = not (run.artifacts or run.owner) and length <= artifacts.MOST_IN_REDIS
    return Location("redis", name) if length <= code.SMALL or others_need_it else artifacts.place_of(run, name)


def manifest_of(store: Store, study_id: int, kept: KeptCode) -> Manifest:
    described, files = (b"".join(code.read_part(store, study_id, digest)) for digest in (kept.manifest, kept.files))
    try:
        manifest = msgspec.msgpack.decode(described, type=Manifest)
        manifest.files = msgspec.msgpack.decode(files, type=dict[str, bytes])
    except ValueError as error:
        raise ShippingError(f"The kept code cannot be read ({error}). It may need a newer tunequeue.") from None
    return manifest


def write_package(store: Store, study_id: int, kept: KeptCode, manifest: Manifest, path: Path) -> None:
    with path.open("wb") as file:
        for digest in kept.pickles if manifest.pickles else ():
            file.writelines(code.read_part(store, study_id, digest))
        package.write_manifest(file, manifest)
