"""Takes what a Hydra app's task function returns as the trial's result."""

from __future__ import annotations

import os

from . import ASIDE, _guarded, note, readings, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(settings: dict[str, Any]) -> None:
    """`needed`: the sweep has no other source for its result."""

    def watch(utils: Any) -> None:
        run_job = utils.run_job

        def run_and_tell(task_function: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            chosen = config.hydra.runtime.get("choices", {}).get("hydra/sweeper") == "tunequeue"
            is_first = os.environ.get("LOCAL_RANK", "0") == "0"  # Lightning starts the app again for each GPU
            if chosen and is_first and ASIDE not in os.environ:
                _guarded("Hydra", _link, utils.HydraConfig, config)
            job = run_job(task_function, config, *args, **kwargs)
            if (chosen or settings["needed"]) and is_first and job.status.name == "COMPLETED":
                _tell(job.return_value, settings["needed"])
            return job

        utils.run_job = run_and_tell

    when_imported("hydra.core.utils", watch)


def _tell(returned: Any, needed: bool) -> None:
    count = len(readings.metrics)
    is_sequence = hasattr(returned, "__len__") and not isinstance(returned, (str, dict))
    values = [readings.number(value) for value in (returned if count > 1 and is_sequence else [returned])]
    if len(values) == count and None not in values:
        readings.send_result(values)
        return
    wanted = "a number" if count == 1 else f"{count} numbers, one for each direction"
    what = f"The task function returned {returned!r:.80}, and the sweep needs {wanted}."
    if needed:
        raise SystemExit(f"{what} Return that, or name what the app logs or prints in hydra.sweeper.metric.")
    if count and returned is not None:
        note(f"The task function does not return {wanted}, so the result is read from the metric.")


def _link(holder: Any, config: Any) -> None:
    """Let the job's usual place in the multirun's folder lead to the trial's own folder."""
    import contextlib

    hydra, before = config.hydra, holder.instance().cfg
    holder.instance().set_config(config)  # for `${hydra:...}`, as Hydra does to find a job's folder
    try:
        folder, name, target = hydra.sweep.dir, str(hydra.sweep.subdir), os.path.abspath(hydra.run.dir)
    finally:
        holder.instance().cfg = before
    link = os.path.normpath(os.path.join(folder, name))
    if os.path.isdir(folder):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        with contextlib.suppress(FileExistsError, FileNotFoundError):  # several trials may have the same name
            if os.path.islink(link):  # an earlier launch's
                os.unlink(link)
            os.symlink(target, link)
