import torch
from lightning import LightningModule
from torch.utils.data import DataLoader


class Parabola(LightningModule):
    def __init__(self, width, optimizer):
        super().__init__()
        self.make_optimizer, self.curve = optimizer, []
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.GELU(), torch.nn.Linear(width, 1))

    def loss(self, x):
        return torch.nn.functional.mse_loss(self.layers(x), x**2)

    def training_step(self, x):
        return self.loss(x)

    def validation_step(self, x):
        self.log("val/loss", self.loss(x))

    def on_train_epoch_end(self):
        self.curve.append(float(self.trainer.callback_metrics["val/loss"]))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def train_dataloader(self):
        return DataLoader(torch.randn(24, 1), batch_size=6)

    def val_dataloader(self):
        return DataLoader(torch.arange(-4.0, 5.0)[:, None] / 4, batch_size=9)
