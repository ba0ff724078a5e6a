"""LightningCLI, with its default logger and progress bar."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader


class Regressor(LightningModule):
    def __init__(self, lr: float = 0.0001, width: int = 2):
        super().__init__()
        self.lr, self.curve = lr, []
        self.net = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

    def training_step(self, x):
        loss = (self.net(x) - x.sin()).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, x):
        self.log("val_loss", (self.net(x) - x.sin()).square().mean(), prog_bar=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.curve.append(self.trainer.callback_metrics["val_loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(torch.linspace(-2, 2, 32)[:, None], batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.linspace(-1.9, 1.9, 12)[:, None], batch_size=6)


if __name__ == "__main__":
    print("\ncurve", LightningCLI(Regressor, seed_everything_default=0).model.curve)
