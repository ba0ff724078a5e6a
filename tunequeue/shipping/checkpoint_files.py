"""A checkpoint as one file: a pickle of an object, or a zip archive of a file or folder."""

import pickle
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from tunequeue.errors import ShippingError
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


def write_path(file: IO[bytes], path: Path) -> CheckpointKind:
    if not path.exists():
        raise FileNotFoundError(f"save_checkpoint was given path={str(path)!r}, which does not exist.")
    name = Path(path.resolve().name if path.name in ("", "..") else path.name)
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        for member in [path, *sorted(path.rglob("*"))]:
            archive.write(member, name / member.relative_to(path))
    return "folder" if path.is_dir() else "file"


def read(file: IO[bytes], kind: CheckpointKind, make_folder: Callable[[], Path]) -> Any:
    """The saved object, or the path of the file or folder, unpacked in a new folder."""
    if kind == "object":
        return pickle.load(file)
    folder = make_folder()
    with zipfile.ZipFile(file) as archive:  # extraction drops `..` and leading slashes, and makes no links
        extracted = [archive.extract(member, folder) for member in archive.infolist()]
    return Path(extracted[0])
