"""A checkpoint as one file: a pickle of an object, or a zip archive of a file or folder."""

import os
import pickle
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tunequeue.errors import ShippingError, TunequeueError
from tunequeue.model import CheckpointKind
from tunequeue.shipping.pickling import Pickler, is_script_code


class _StatePickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # By name, as torch.save does: the next attempt's code is then the one that runs.
        if is_script_code(obj) and vars(sys.modules["__main__"]).get(obj.__qualname__) is obj:
            return NotImplemented
        return super().reducer_override(obj)

    def reduce_tensor(self, tensor: Any) -> Any:
        if self._torch and tensor.device.type not in ("cpu", "meta"):
            on_cpu = tensor.detach().cpu()
            if isinstance(tensor, self._torch.nn.Parameter):
                on_cpu = self._torch.nn.Parameter(on_cpu, tensor.requires_grad)
            return on_cpu.requires_grad_(tensor.requires_grad).__reduce_ex__(5)
        return NotImplemented


def write_object(file: IO[bytes], state: object) -> CheckpointKind:
    try:
        _StatePickler(file).dump(state)
    except OSError:
        raise
    except Exception as error:
        raise ShippingError(
            f"The checkpoint cannot be pickled: {error}. "
            "Save plain values such as a state_dict, or write a file and give save_checkpoint(path=...)."
        ) from None
    return "object"


def write_path(file: IO[bytes], path: Path, stores: Iterable[Path] = ()) -> CheckpointKind:
    """All that can be read below `path`, through links too, or else an error. `stores` must not be among it."""
    if not os.path.lexists(path):
        raise FileNotFoundError(f"save_checkpoint was given path={str(path)!r}, which does not exist.")
    name = Path(path.resolve().name if path.name in ("", "..") else path.name)
    try:
        members = list(_members(path, [store.resolve() for store in stores if store.exists()], ()))
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            for member in members:
                archive.write(member, name / member.relative_to(path))
    except _Unfit as unfit:
        raise ShippingError(
            f"The checkpoint {str(path)!r} cannot be saved whole: {unfit.cause}", step=unfit.step
        ) from None
    return "folder" if path.is_dir() else "file"


class _Unfit(TunequeueError):
    pass


def _members(path: Path, stores: list[Path], above: tuple[Path, ...]) -> Iterator[Path]:
    shown, leave_out = repr(str(path)), "Remove it, or save a folder that holds only the checkpoint."
    if not path.exists():
        raise _Unfit(f"{shown} {'is a link to nothing' if path.is_symlink() else 'has just gone'}", step=leave_out)
    if not (path.is_file() or path.is_dir()):
        raise _Unfit(f"{shown} is a pipe, a socket or a device", step=leave_out)
    if not os.access(path, os.R_OK | (os.X_OK if path.is_dir() else 0)):
        raise _Unfit(f"{shown} cannot be read by this user", step=leave_out)
    if path.name != path.name.encode(errors="replace").decode():
        raise _Unfit(f"the name of {shown} is not UTF-8", step="Rename it.")
    yield path
    if path.is_dir():
        real = path.resolve()
        if any(folder.is_relative_to(real) for folder in above):
            raise _Unfit(f"{shown} is a link to a folder that holds it", step=leave_out)
        if any(store.is_relative_to(real) for store in stores):
            advice = "Save a folder that holds only the checkpoint, such as one in tunequeue.current().directory."
            raise _Unfit(f"{shown} holds the place where the pool keeps checkpoints or studies", step=advice)
        for inner in sorted(path.iterdir()):
            yield from _members(inner, stores, (*above, real))


def read(file: IO[bytes], kind: CheckpointKind, make_folder: Callable[[], Path]) -> Any:
    """The saved object, or the path of the file or folder, unpacked in a new folder. A failure removes that."""
    if kind == "object":
        return pickle.load(file)
    folder = make_folder()
    try:
        with zipfile.ZipFile(file) as archive:
            extracted = [_extract(archive, member, folder) for member in archive.infolist()]
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return extracted[0]


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, folder: Path) -> Path:
    path = Path(archive.extract(member, folder))  # which drops `..` and leading slashes, and makes no links
    if executable := (member.external_attr >> 16) & 0o111:
        path.chmod(path.stat().st_mode | executable)
    return path
