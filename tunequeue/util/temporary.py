"""Keeping what a running pool has among the temporary files from those who clean them."""

import contextlib
import fcntl
import os
import posix
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

_MOST_IN_MEMORY = 2**20  # a larger file is held open instead


class NameTaken(PermissionError):
    """Someone else has made a folder in place of one of ours that was deleted."""


def make_private(folder: Path) -> None:
    """Make it, or make it again. Once it has been deleted, anyone may have taken its name."""
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH or not stat.S_ISDIR(status.st_mode):
        raise NameTaken(f"{folder} is not private to this user")
    if status.st_mode & 0o077:  # a trial has made it again in passing, as the parent of a folder of its own
        folder.chmod(0o700)


def hold(folder: Path) -> int:
    """systemd's cleaner passes over a folder for as long as the descriptor that this returns is open."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every filesystem has locks
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


class Backup:
    """Some entries of a folder as they are now, to be put back if they are deleted. Forks can use it too."""

    def __init__(self, folder: Path, entries: Iterable[Path]) -> None:
        self._folder, self._marker = folder, folder / "restored"
        self._entries, self._directory = list(entries), os.getcwd()
        self._folders: dict[Path, int] = {}  # with the time of their last change, so that few files need a look
        self._files: dict[Path, tuple[int, str | bytes | IO[bytes]]] = {}
        for entry in self._entries:
            self._add(entry)
        self._restored = self._last_restored()

    def _add(self, path: Path) -> None:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            self._folders[path] = status.st_mtime_ns
            for inner in path.iterdir():
                self._add(inner)
        elif stat.S_ISLNK(status.st_mode):
            self._files[path] = status.st_mode, os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            self._files[path] = (
                status.st_mode,
                path.open("rb") if status.st_size > _MOST_IN_MEMORY else path.read_bytes(),
            )

    def _last_restored(self) -> int | None:
        return _changed_at(self._marker)

    def _missing(self) -> list[Path]:
        changed = {folder for folder, when in self._folders.items() if _changed_at(folder) != when}
        suspects = [path for path in (*self._folders, *self._files) if path.parent in changed] if changed else []
        return [path for path in dict.fromkeys([*self._entries, *suspects]) if not os.path.lexists(path)]

    def was_needed(self) -> bool:
        """Whether something has been missing since this process last called `restore`."""
        return bool(self._missing()) or self._last_restored() != self._restored

    def restore(self) -> None:
        make_private(self._folder.parent)
        if missing := self._missing():
            self._folder.mkdir(exist_ok=True)
            self._marker.touch()
            for path in sorted(missing):
                self._put_back(path)
        if (restored := self._last_restored()) != self._restored and not _has_directory():
            with contextlib.suppress(OSError):
                os.chdir(self._directory)
        self._restored = restored

    def _put_back(self, path: Path) -> None:
        if path in self._folders:
            path.mkdir(exist_ok=True)
            return
        mode, content = self._files[path]
        if isinstance(content, str):
            with contextlib.suppress(FileExistsError):
                path.symlink_to(content)
            return
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            if isinstance(content, bytes):
                draft.write(content)
            else:  # by position, since forks share the file's offset
                while block := os.pread(content.fileno(), _MOST_IN_MEMORY, draft.tell()):
                    draft.write(block)
        os.chmod(draft.name, stat.S_IMODE(mode))
        posix.replace(draft.name, path)  # a trial's `os.replace` would count this as its own change of a frozen file


def _changed_at(path: Path) -> int | None:
    try:
        return posix.stat(path).st_mtime_ns
    except OSError:
        return None


def _has_directory() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False
