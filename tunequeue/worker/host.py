"""What this host allows a worker, and what earlier workers have left on it."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from tunequeue.model import Process
from tunequeue.util import processes, temporary

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SCRATCH_PREFIX = "tunequeue-worker-"


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of the hierarchy."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (_CGROUPS / controllers / level for level in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Nothing if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if min(numbers, default=-1) >= 0 else []


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        if quota := _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    if (granted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():  # not every cluster confines its jobs
        cores = min(cores, int(granted))
    return cores


def free_ram_mib() -> int:
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        version_2 = _numbers(folder, "memory.max", "memory.current")
        if sizes := version_2 or _numbers(folder, "memory.limit_in_bytes", "memory.usage_in_bytes"):
            with contextlib.suppress(OSError):
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = int(stat.get("total_inactive_file") or stat.get("inactive_file") or 0)
                free = min(free, sizes[0] - sizes[1] + cache)
    return max(free, 0) // 2**20


def _is_dead(mark: str | bytes) -> bool:
    return processes.known_dead(msgspec.json.decode(mark, type=Process))


def make_scratch() -> Path:
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
    keep_scratch(scratch)
    return scratch


def keep_scratch(scratch: Path) -> None:
    """Make it again if a cleaner of temporary files has been at it."""
    if not (scratch / "owner").exists():
        temporary.make_private(scratch)
        temporary.hold(scratch)  # for as long as the worker lives
        (scratch / "owner").write_text(processes.own_mark())


def kill_leftovers() -> int:
    """Kill what the trials of dead workers have left running, and delete their scratch folders.

    All that a worker starts has its mark in the environment, and keeps it through forks and detaching.
    """
    killed = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, msgspec.DecodeError, OSError):
            if (
                (mark := process.environ().get(processes.OWNER_VARIABLE))
                and _is_dead(mark)
                and process.pid != os.getpid()
            ):
                process.kill()
                killed += 1
    for scratch in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(msgspec.DecodeError, OSError):
            if _is_dead((scratch / "owner").read_bytes()):
                shutil.rmtree(scratch)
    return killed
