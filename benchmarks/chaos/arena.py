"""The processes under test: a Redis, workers and the script, each started again when it is gone."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import redis

from chaos.plan import LOST_AFTER
from tunequeue.local.server import find_server

_MARK = "CHAOS_ARENA"  # in the environment of all that we start, and of all that they start
_FOUND_NO_REDIS = "Check the address"


def until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def send(process: psutil.Process, which: signal.Signals) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.send_signal(which)
            return True
    return False


class Service:
    def __init__(self, name: str, command: list[object], home: Path, env: dict[str, str]) -> None:
        home.mkdir(exist_ok=True)
        self.name, self.log = name, home.parent / f"{name}.log"
        self._command, self._home, self._env = list(map(str, command)), home, env
        self.start()

    def start(self) -> None:
        self.struck = False  # its end is our doing
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.popen = subprocess.Popen(
                self._command, cwd=self._home, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.process = psutil.Process(self.popen.pid)

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def output(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")


class Arena:
    def __init__(self, folder: Path, package_path: Path | None) -> None:
        self.folder = folder
        self.surprises: list[str] = []  # processes that ended by themselves
        self.redis: Service | None = None
        self.workers: list[Service] = []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.client = redis.Redis("127.0.0.1", self._port, retry=None, socket_timeout=10)
        (folder / "tmp").mkdir()
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("TUNEQUEUE_")}
        self._env |= {_MARK: str(folder), "TMPDIR": str(folder / "tmp"), "CUDA_VISIBLE_DEVICES": ""}
        self._env["TUNEQUEUE_URL"] = f"redis://127.0.0.1:{self._port}"
        if package_path:
            self._env["PYTHONPATH"] = str(package_path)

    def open(self, workers: int, slots: int, trials: int, held: int) -> None:
        server = [find_server(), "--bind", "127.0.0.1", "--port", self._port, "--save", "", "--appendonly", "yes"]
        # So set, Redis writes to its file before each reply, and only a cut loses what it has acknowledged.
        server += ["--appendfsync", "no", "--auto-aof-rewrite-percentage", 0]
        self.redis = Service("redis", server, self.folder / "redis", self._env)
        self.await_redis()
        for name in (f"worker-{index}" for index in range(workers)):
            flags = ["--name", name, "--cpu-slots", slots, "--lost-after", LOST_AFTER, "--grace", 2]
            command = [sys.executable, "-m", "tunequeue", "worker", *flags]
            self.workers.append(Service(name, command, self.folder / name, self._env))
        project = self.folder / "project"
        project.mkdir()
        for name in ("search.py", "record.py"):
            shutil.copy(Path(__file__).with_name(name), project)
        self.caller = Service("caller", [sys.executable, "search.py", self.folder, trials, held], project, self._env)

    def await_redis(self) -> None:
        def answers() -> bool:
            with contextlib.suppress(redis.ConnectionError):
                return self.client.dbsize() >= 0
            return False

        if not until(answers, 60):
            raise RuntimeError(f"Redis did not start:\n{self.redis.output()}")

    @property
    def append_only_file(self) -> Path:
        return max((self.folder / "redis").rglob("*.aof"), key=lambda path: path.stat().st_size)

    @property
    def search_is_over(self) -> bool:
        return self.caller.popen.poll() == 0

    def restart_the_dead(self) -> None:
        for service in (*self.workers, self.caller):
            if not service.running and not (service is self.caller and self.search_is_over):
                if not service.struck and _FOUND_NO_REDIS not in service.output():
                    status = service.popen.returncode
                    self.surprises.append(f"{service.name} ended with status {status}: {service.output()[-1500:]}")
                service.start()

    def release(self, attempt: int | str = "all") -> None:
        (self.folder / f"release-{attempt}").touch()

    def _descendants(self, spare: list[Service]) -> list[psutil.Process]:
        spared, found = {service.popen.pid for service in spare if service.running}, []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid not in spared and process.environ().get(_MARK) == str(self.folder):
                    found.append(process)
        return found

    def leftovers(self) -> list[str]:
        """What outlives the search while its workers stay, and what outlives them once they are told to leave."""
        left = self._still_there(spare=[self.redis, *self.workers])
        for worker in self.workers:
            worker.popen.terminate()
        return sorted(left | self._still_there(spare=[self.redis]))

    def _still_there(self, spare: list[Service]) -> set[str]:
        until(lambda: not self._descendants(spare), 30)
        described = set()
        for process in self._descendants(spare):
            with contextlib.suppress(psutil.Error):
                described.add(f"{process.pid}: {' '.join(process.cmdline())}")
        return described

    def close(self) -> None:
        until(lambda: not [process for process in self._descendants([]) if send(process, signal.SIGKILL)], 30)
        if self.redis:  # it writes its title over its environment, and so has lost the mark
            self.redis.popen.kill()
            self.redis.popen.wait()
        self.client.close()
