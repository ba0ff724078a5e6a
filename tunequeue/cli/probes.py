"""The objectives with which `doctor --full` tries a pool. Each raises if the pool has not done what it should."""

import os
import signal
import time
from typing import Any

import optuna

import tunequeue

_COMPANY_SECONDS = 45


def import_torch() -> Any:
    """As `setup`, so that trials are forked from a process that has torch."""
    import torch

    return torch


def _torch() -> Any:
    return tunequeue.current().data


def _take(part: float) -> Any:
    """A tensor that fills this part of the card's memory."""
    torch = _torch()
    return torch.empty(int(part * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")


def _wait_for_others(trial: optuna.Trial) -> None:
    """Until all of the run's trials are running at once, so that none takes over another's place."""
    trial.set_user_attr("here", True)
    deadline, wanted = time.monotonic() + _COMPANY_SECONDS, trial.study.user_attrs["trials"]
    while (present := sum("here" in other.user_attrs for other in trial.study.get_trials(deepcopy=False))) < wanted:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {present} of {wanted} trials came to run at once")
        time.sleep(0.1)


def _sums_to(found: float, expected: float) -> None:
    if found != expected:
        raise RuntimeError(f"a sum came to {found}, and should be {expected}")


def runs(trial: optuna.Trial) -> float:
    return 0


def computes(trial: optuna.Trial) -> float:
    _wait_for_others(trial)
    torch, (assigned,) = _torch(), tunequeue.current().gpus
    ones = torch.ones(64, 64, device="cuda")
    _sums_to((ones @ ones).sum().item(), 64**3)
    found = str(getattr(torch.cuda.get_device_properties(0), "uuid", ""))
    if torch.cuda.device_count() != 1 or (found and assigned.startswith("GPU-") and found not in assigned):
        raise RuntimeError(f"it was given {assigned}, and has {torch.cuda.device_count()} GPUs, the first GPU-{found}")
    return 0


def keeps_to_its_share(trial: optuna.Trial) -> float:
    """For two shares of 0.3. The card has room for what each then asks for, so only a limit can refuse it."""
    held = _take(0.05)
    _wait_for_others(trial)
    try:
        _take(0.33)
    except _torch().cuda.OutOfMemoryError:
        return float(held.numel())
    raise RuntimeError("a share of 0.3 could take 0.38 of the card's memory")


def outgrows_its_share(trial: optuna.Trial) -> float:
    """For a share of 0.25."""
    _take(0.4)
    if tunequeue.current().attempt == 1:
        raise RuntimeError("it did not run out of memory on a share that is too small for it")
    return 0


def is_killed(trial: optuna.Trial) -> float:
    free, total = _torch().cuda.mem_get_info()
    if (before := trial.user_attrs.get("free")) is None:
        trial.set_user_attr("free", free)
        _held = _take(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    elif free < before - 0.1 * total:
        raise RuntimeError(f"{(before - free) / 2**30:.1f} GiB were still taken after the trial was killed")
    return 0


def sums_across_gpus(trial: optuna.Trial) -> float:
    torch, current = _torch(), tunequeue.current()
    own = torch.ones(64, 64, device=current.device) * (current.rank + 1)
    torch.distributed.all_reduce(own)
    _sums_to(own.sum().item(), 3 * 64**2)
    return 0
