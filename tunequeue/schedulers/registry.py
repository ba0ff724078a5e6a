"""The schedulers by name, and their way into a run's record and back."""

import msgspec

from tunequeue.model import SchedulerSpec
from tunequeue.schedulers.auto.scheduler import Auto
from tunequeue.schedulers.interface import Scheduler
from tunequeue.schedulers.pbt.scheduler import PBT

_SCHEDULERS: dict[str, type[Scheduler]] = {kind._name: kind for kind in (Auto, PBT)}


def to_spec(scheduler: Scheduler) -> SchedulerSpec:
    return SchedulerSpec(scheduler._name, msgspec.json.encode(scheduler._settings()).decode())


def from_spec(spec: SchedulerSpec) -> Scheduler:
    return msgspec.json.decode(spec.settings, type=_SCHEDULERS[spec.name])
