"""Finding a Redis server to run: on the PATH, else from conda-forge."""

import fcntl
import re
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from tunequeue.errors import PoolError
from tunequeue.store.link import OLDEST_REDIS

_DOWNLOAD_SECONDS = 300


def _is_usable(program: str) -> bool:
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(r"v=(\d+)\.(\d+)", banner)
    return version is not None and (int(version[1]), int(version[2])) >= OLDEST_REDIS


def find_server() -> str:
    for name in ("redis-server", "valkey-server"):
        if (program := shutil.which(name)) and _is_usable(program):
            return program
    cache = platformdirs.user_cache_path("tunequeue")
    prefix = cache / "redis"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / "complete").exists():
                _download(prefix)
    except (OSError, subprocess.SubprocessError) as error:
        detail = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1][:200]
        raise PoolError(
            f"No Redis server of version 6.2 or later is on the PATH, and none could be fetched ({detail}). "
            "Install one with `apt install redis-server`, `dnf install valkey`, `brew install redis` or "
            "`conda install -c conda-forge redis-server`, or set TUNEQUEUE_URL to a Redis that is running."
        ) from None
    return str(prefix / "bin" / "redis-server")


def _download(prefix: Path) -> None:
    print(f"tunequeue: no redis-server is on the PATH. Fetching conda-forge's into {prefix}.", file=sys.stderr)
    # In a process of its own: it needs an event loop, which a notebook already has, and it starts threads.
    command = [sys.executable, "-P", "-m", __name__, str(prefix)]
    subprocess.run(command, check=True, capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS)
    (prefix / "complete").touch()


async def _install(prefix: Path) -> None:
    import rattler

    packages = rattler.VirtualPackage.detect()
    gateway = rattler.Gateway(cache_dir=prefix.parent / "index")
    records = await rattler.solve(["conda-forge"], ["redis-server>=7"], gateway, virtual_packages=packages)
    await rattler.install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)


if __name__ == "__main__":
    import asyncio
    import os

    try:
        asyncio.run(_install(Path(sys.argv[1])))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    os._exit(0)  # the installer's threads may outlive the interpreter
