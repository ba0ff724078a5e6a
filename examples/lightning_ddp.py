"""Tune a Lightning model with DDP, each trial on four GPUs of two hosts.

Join two hosts with two GPUs each to one pool, as docs/how-to/hosts.md says, and run this with TUNEQUEUE_URL set.
Without GPUs: python examples/lightning_ddp.py --gpus 0 --processes 2
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import tunequeue
import tunequeue.lightning

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for flag, default in {"--trials": 20, "--epochs": 15, "--gpus": 4, "--processes": 4}.items():
    parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
options = parser.parse_args()

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
training, validation = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))


class Classifier(lightning.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def objective(trial):
    model = Classifier(trial.suggest_int("width", 32, 256, log=True), trial.suggest_float("lr", 1e-3, 1e-1, log=True))
    batch_size = trial.suggest_categorical("batch_size", [32, 64, 128])  # of all ranks together
    own_share = max(1, batch_size // tunequeue.current().world_size)

    callback = tunequeue.lightning.Callback(trial, "accuracy")
    trainer = lightning.Trainer(max_epochs=options.epochs, callbacks=[callback], enable_progress_bar=False)
    trainer.fit(model, DataLoader(training, own_share, shuffle=True), DataLoader(validation, 256))
    return callback.value


if __name__ == "__main__":
    study = tunequeue.create_study(study_name="lightning-ddp", direction="maximize", load_if_exists=True)
    study.optimize(objective, options.trials, gpus=options.gpus, processes=options.processes)
    print(f"Best validation accuracy: {study.best_value:.2%}, with {study.best_params}")
