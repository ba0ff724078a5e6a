"""How long a slot stands idle while a trial goes on from a large checkpoint, beside `torch.load` of the same tensors.

Members of a PBT population take turns in one slot, and go on from their own checkpoints or from another's. A resume
runs from the attempt's dispatch to the moment that its objective has the tensors, less the time that it takes to build
a framework's model. The gap adds what comes before: the last trial's way out, from the moment that it left its
objective. Each resumed trial then times `torch.load` too, so that a change in the machine's load meets both. All files
are in the page cache.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import time
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import torch
from servers import pool
from targets import Target, number, table, verdicts

import tunequeue
from tunequeue.store import ops

ORIGINS = ("its own", "another's")
TENSORS = {"few tensors": 10, "many tensors": 5000, "arrays": 10, "file": 10, "folder": 10}
FRAMEWORKS = ("lightning", "keras", "transformers")


def weights(count, megabytes):
    return {f"layer{index}.weight": torch.ones(megabytes * 250_000 // count) for index in range(count)}


def note(what, **facts):
    with open("events", "a") as events:
        print(json.dumps({"what": what, "at": time.time(), **facts}), file=events)


@contextlib.contextmanager
def timed(what):
    began = time.time()
    yield
    note(what, seconds=time.time() - began)


def load(way):
    found = tunequeue.load_checkpoint()
    if isinstance(found, Path):
        return torch.load(found / "state.pt" if way == "folder" else found)
    return found


def save(way, state):
    if way in ("file", "folder"):
        (folder := tunequeue.current().directory / "checkpoint").mkdir(exist_ok=True)
        torch.save(state, folder / "state.pt")
        tunequeue.save_checkpoint(path=folder if way == "folder" else folder / "state.pt")
    else:
        tunequeue.save_checkpoint(state)


def by_hand(trial, way, megabytes, steps):
    state = load(way)
    ready(trial)
    if state is None:
        state = weights(TENSORS[way], megabytes)
        state = {name: tensor.numpy() for name, tensor in state.items()} if way == "arrays" else state
    for step in range(state.get("step", -1) + 1, steps):
        trial.report(trial.params["x"], step)
        save(way, state | {"step": step})


class Model(torch.nn.Module):
    def __init__(self, megabytes):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))
        for index, tensor in enumerate(weights(10, megabytes).values()):
            self.register_buffer(f"bulk{index}", tensor)

    def forward(self, x):
        return {"loss": (self.scale * x).sum()}


def with_lightning(trial, megabytes, steps):
    import lightning.pytorch as pl

    import tunequeue.lightning

    class Module(pl.LightningModule):
        def on_train_start(self):
            ready(trial)

        def training_step(self, batch):
            self.log("x", trial.params["x"])
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with timed("building"):
        module, callbacks = Module(), [tunequeue.lightning.Callback(trial, "x")]
        module.model = Model(megabytes)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pl.Trainer(max_epochs=steps, callbacks=callbacks, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([1.0]))


def with_keras(trial, megabytes, steps):
    import keras

    import tunequeue.keras

    with timed("building"):
        bulk = keras.layers.Embedding(megabytes * 2500, 100, embeddings_initializer="ones", trainable=False)
        model = keras.Sequential([keras.Input(()), bulk, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    after = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: ready(trial))
    callbacks = [tunequeue.keras.Callback(trial, "loss"), after]
    model.fit(torch.ones(1), torch.ones(1, 1), epochs=steps, callbacks=callbacks, verbose=0)


def with_transformers(trial, megabytes, steps):
    import transformers

    import tunequeue.transformers

    class After(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            ready(trial)

    with timed("building"):
        each_epoch = {"logging_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
        args = transformers.TrainingArguments(num_train_epochs=steps, use_cpu=True, disable_tqdm=True, **each_epoch)
        callbacks = [tunequeue.transformers.Callback(trial, "loss"), After()]
        trainer = transformers.Trainer(Model(megabytes), args, train_dataset=[trial.params], callbacks=callbacks)
    trainer.train()


def ready(trial):
    """The trial has its tensors."""
    is_first = tunequeue.current().attempt == 1
    origin = "its own" if not is_first else "another's" if "tunequeue:parent" in trial.user_attrs else None
    note("ready", origin=origin)
    seen = ops.snapshot(trial.study._store)
    note("dispatched", then=seen.real_time - (seen.now - seen.attempts[0].started))
    if origin:
        with timed("torch.load"):
            _kept = torch.load("reference.pt")  # freeing it is no part of the load


def measure(way, megabytes, steps):
    """The seconds of each kind of event."""

    def objective(trial):
        try:
            trial.suggest_float("x", 0, 1)
            if way in FRAMEWORKS:
                train(trial, megabytes, steps)
            else:
                by_hand(trial, way, megabytes, steps)
            return trial.params["x"]
        finally:
            note("end")

    train = globals().get(f"with_{way}")
    with pool(slots=1) as url:
        torch.save(weights(TENSORS.get(way, 10), megabytes), "reference.pt")
        scheduler = tunequeue.PBT(population=3, interval=1, max_steps=steps, quantile=0.34)
        tunequeue.create_study(storage=url).optimize(objective, scheduler=scheduler, keep_checkpoints=0)
        events = [json.loads(line) for line in Path("events").read_text().splitlines()]
    seconds, last = collections.defaultdict(list), {"building": {"seconds": 0}}
    for event in events:
        last[event["what"]] = event
        if event["what"] == "torch.load":
            had_tensors = last["ready"]["at"] - last["building"]["seconds"]
            seconds["torch.load"].append(event["seconds"])
            seconds[last["ready"]["origin"]].append(had_tensors - last["dispatched"]["then"])
            seconds["gap"].append(had_tensors - last["end"]["at"])
    return {what: statistics.median(taken) for what, taken in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=[*TENSORS, *FRAMEWORKS], help="all, unless some are named")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    found = {way: measure(way, options.megabytes, options.steps) for way in options.ways}
    header = ["Median seconds", "torch.load", "Resume from its own", "From another's", "The whole gap"]
    columns = ("torch.load", *ORIGINS, "gap")
    print(table(header, [[way, *(number(seconds[what]) for what in columns)] for way, seconds in found.items()]))
    names = {"its own": "resume from its own", "another's": "resume from another's", "gap": "the whole gap"}
    targets = [
        Target(f"{way}: {name}, over torch.load", seconds[what] / seconds["torch.load"], "at most", 2)
        for way, seconds in found.items()
        for what, name in names.items()
    ]
    print(verdicts(targets))


if __name__ == "__main__":
    main()
