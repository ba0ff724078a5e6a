"""Disks that can be filled, and groups of processes whose forks can be made to fail. Both need root, on Linux."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

_DISK_BYTES = 2**27


class Unsupported(Exception):
    """This machine, or this user, cannot have it."""


class Disk:
    """A small tmpfs, mounted on a folder of the arena."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        mount = ["mount", "-t", "tmpfs", "-o", f"size={_DISK_BYTES},mode=700", "chaos", folder]
        if subprocess.run(mount, capture_output=True, check=False).returncode:
            raise Unsupported("a tmpfs cannot be mounted")
        self._ballast = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115 (it has no name, so no cleaner finds it)

    def fill(self) -> None:
        """What is deleted from now on is free again, as on any full disk."""
        self._resize(shutil.disk_usage(self.folder).used + 2**19)  # so that little needs to be written
        with contextlib.suppress(OSError):
            while self._ballast.write(bytes(2**16)):
                pass

    def empty(self) -> None:
        self._ballast.truncate(self._ballast.seek(0))
        self._resize(_DISK_BYTES)

    def _resize(self, size: int) -> None:
        subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], capture_output=True, check=False)

    def close(self) -> None:
        """Its files stay, in the folder that it covered."""
        self._ballast.close()
        kept = self.folder.with_name(f"{self.folder.name}.kept")
        subprocess.run(["cp", "-a", self.folder, kept], check=False)
        subprocess.run(["umount", "--lazy", self.folder], check=True)
        kept.replace(self.folder)


class ProcessGroup:
    """A new cgroup below our own, so that its limit binds only what we put there. `ulimit -u` does not bind root."""

    def __init__(self) -> None:
        try:
            own = re.findall(r"^\d+:pids:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)[0]
            self._folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=Path("/sys/fs/cgroup/pids", own)))
        except (OSError, IndexError):
            raise Unsupported("a cgroup (version 1) cannot be made for pids") from None

    def add(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            (self._folder / "cgroup.procs").write_text(str(pid))

    def limit(self, room: int) -> None:
        """Leave room for this many more processes and threads. Below 0, some must end first."""
        (self._folder / "pids.max").write_text(str(max(int((self._folder / "pids.current").read_text()) + room, 0)))

    def lift(self) -> None:
        (self._folder / "pids.max").write_text("max")

    @property
    def refusals(self) -> int:
        return int((self._folder / "pids.events").read_text().split()[1])

    def close(self) -> None:
        self._folder.rmdir()
