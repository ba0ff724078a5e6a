"""Running the script again, up to the call that started this run.

That call never returns here. The process goes on within it, so that the script's `with` blocks stay open and its
`finally` blocks never run.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from optuna.storages import InMemoryStorage

from tunequeue.errors import ShippingError
from tunequeue.shipping.package import Manifest, script_code
from tunequeue.shipping.rerun import Rerun
from tunequeue.store.client import Store

_GPU_LIBRARIES = {"jax", "tensorflow", "cupy"}  # they take a GPU at their first array, which cannot be forestalled


@dataclasses.dataclass
class Rerunning:
    """What the script's calls of tunequeue go by, in place of the pool."""

    plan: Rerun
    store: Store
    arrive: Callable[[dict[str, Any]], NoReturn]  # takes the checked arguments of the call
    calls_made: int = 0
    unnamed_made: int = 0
    storage: InMemoryStorage = dataclasses.field(default_factory=InMemoryStorage)  # what `Storage()` gives
    studies: list[Any] = dataclasses.field(default_factory=list)  # the stand-ins that the script holds


current: Rerunning | None = None


def run_script(manifest: Manifest, rerunning: Rerunning) -> NoReturn:
    """Raises unless the script gets to its call."""
    global current
    current, sys.argv = rerunning, list(rerunning.plan.argv)
    if os.getcwd() == manifest.directory and os.path.isdir(rerunning.plan.directory):  # else this is a copy
        os.chdir(rerunning.plan.directory)
    try:
        exec(script_code(manifest), vars(sys.modules["__main__"]))
        ending = "ended"
    except SystemExit as error:
        ending = f"called exit({error.code!r})"
    except Exception as error:
        error.add_note("This happened when a worker ran the script again, as rerun_script=True asks.")
        raise
    finally:
        current = None
    raise ShippingError(
        f"With rerun_script=True a worker ran the script again, and it {ending} before it got to this run. "
        "The way to the call must not depend on what the first script has done since, such as a file that it wrote."
    )


def may_take_a_gpu(manifest: Manifest) -> str:
    """Why the script cannot be run again in a process that trials on several GPUs are forked from, or nothing."""
    used = {name.partition(":")[0].partition(".")[0] for name in manifest.libraries} & _GPU_LIBRARIES
    return f"the script may start {min(used)} on a GPU" if used else ""


@contextlib.contextmanager
def before_cuda_starts(instead: Callable[[], NoReturn]) -> Iterator[None]:
    """A fork server has no GPU of its own, and so must stop the script before torch takes one."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    start, torch.cuda._lazy_init = torch.cuda._lazy_init, instead
    try:
        yield
    finally:
        torch.cuda._lazy_init = start
