"""An attempt's clocks and appetite: its time limits, its RAM, and whether it computes at all."""

import contextlib
from collections.abc import Callable

import psutil

from tunequeue.model import RunRecord, Usage
from tunequeue.util.text import duration

IDLE_SECONDS = 180
_WARM_SECONDS = 10  # for a trial that never reports
_SAMPLE_SECONDS = 1


class Watchdog:
    """Counts on the pool's clock, and not while the trial waits for us, so that outages cost it nothing."""

    def __init__(self, run: RunRecord, usage: Usage, limited: bool = True) -> None:
        """A gang's time limits are kept by rank 0 alone, as only that reports."""
        self._run, self._usage, self._limited = run, usage, limited
        self._last: float | None = None
        self._reported = False
        self._spent = self._silent = self._on_gpu = self._since_sample = 0.0
        self._cpu_seconds = self.idle = 0.0

    def begin_trial(self, spent: float) -> None:
        self._spent, self._silent, self._last = spent, 0, None

    def reported(self) -> None:
        self._reported = self._usage.warm = True

    def advance(self, now: float, pids: Callable[[], set[int]]) -> str:
        """Returns which limit is past, if one is."""
        passed = 0 if self._last is None or self._usage.doing else max(now - self._last, 0)
        self._last = now
        self._spent += passed
        self._silent, self._reported = 0 if self._reported else self._silent + passed, False
        self._on_gpu += passed if self._usage.gpu_mib else 0
        self._usage.warm |= self._on_gpu > _WARM_SECONDS
        self._since_sample += passed
        if self._since_sample >= _SAMPLE_SECONDS:
            self._sample(pids())
        run = self._run
        if self._limited and run.trial_timeout and self._spent > run.trial_timeout:
            return f"it ran past trial_timeout ({duration(run.trial_timeout)})"
        if self._limited and run.stall_timeout and self._silent > run.stall_timeout:
            return f"it made no report within stall_timeout ({duration(run.stall_timeout)})"
        return ""

    def _sample(self, pids: set[int]) -> None:
        cpu_seconds, ram = 0.0, 0
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                cpu_seconds += sum(process.cpu_times()[:4])
                if self._run.gpus == "auto":
                    ram += process.memory_full_info().uss  # what it shares with its fork server is there anyway
        self._usage.ram_mib = max(self._usage.ram_mib, ram // 2**20)
        self.idle = self.idle + self._since_sample if abs(cpu_seconds - self._cpu_seconds) < 0.005 else 0
        self._cpu_seconds, self._since_sample = cpu_seconds, 0
