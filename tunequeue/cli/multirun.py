"""`python train.py -m hydra/sweeper=tunequeue`: write the multirun's sweep file, and run it as `tunequeue run` does."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf
from ruamel.yaml import YAML

from tunequeue.cli.sweep import run_sweep
from tunequeue.errors import OptionError, TunequeueError
from tunequeue.sweep import boot, definition
from tunequeue.sweep.hydra import app, translate
from tunequeue.util.text import plain, without_password

if TYPE_CHECKING:
    from tunequeue.client.study import Study


def run(config: Any, loader: Any, task_function: Any) -> None:
    """Hydra would show an error of ours with a traceback, so this ends the process as our command does."""
    folder = Path(os.path.abspath(config.hydra.sweep.dir))
    try:
        with contextlib.chdir(app.first_folder()):
            _run(config, loader, task_function, folder)
    except TunequeueError as error:
        print(f"Error: {plain(without_password(str(error)), keep=os.linesep)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, OptionError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(config: Any, loader: Any, task_function: Any, folder: Path) -> None:
    if boot.VARIABLE in os.environ:
        raise OptionError("A trial's app has started a multirun itself. Give --multirun only on the command line.")
    url, notes = config.hydra.sweeper.storage, list[str]()
    if url and not str(url).startswith(("redis", "unix:")):
        step = "Give the pool's Redis URL, or hydra.sweeper.storage=null for this machine's own pool."
        raise OptionError("hydra.sweeper.storage cannot be used, as a study lives in Redis", step=step)
    keys = translate.sweep_file(config, loader, task_function, str(folder), notes)
    sweep = definition.from_dict(keys, keys["name"])
    sweep.notes[:0] = notes
    _write(folder / "sweep.yaml", keys)
    file = os.path.relpath(folder / "sweep.yaml")
    print(plain(f"The study is {sweep.name}, and its sweep file is {file}."), file=sys.stderr)
    if study := run_sweep(sweep, url):
        _write_results(folder, study, len(sweep.metrics))


def _write_results(folder: Path, study: "Study", objectives: int) -> None:
    """As hydra-optuna-sweeper does, for scripts that read its file."""
    if not objectives or not (best := study.best_trials):
        return
    results: dict[str, Any] = {"best_params": best[0].params, "best_value": best[0].values[0]}
    if objectives > 1:
        results = {"solutions": [{"values": trial.values, "params": trial.params} for trial in best]}
    OmegaConf.save({"name": "tunequeue", **results}, folder / "optimization_results.yaml")


def _write(path: Path, data: dict[str, Any]) -> None:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = yaml.representer.sort_base_mapping_type_on_output = False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yaml.dump(data, path)
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror}", step="Give another hydra.sweep.dir.") from None
