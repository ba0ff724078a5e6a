"""The package pytorch_lightning, with settings from its WandbLogger. It validates every second epoch."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import WandbLogger

curve = []


class Autoencoder(pl.LightningModule):
    def __init__(self, lr, code):
        super().__init__()
        self.save_hyperparameters()
        self.encode, self.decode = torch.nn.Linear(6, code), torch.nn.Linear(code, 6)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.decode(self.encode(batch)), batch)

    def validation_step(self, batch):
        error = self.training_step(batch)
        curve.append(error.item())
        self.log("val/error", error)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


pl.seed_everything(0)
logger = WandbLogger(project="gallery", config={"lr": 0.0001, "code": 1})
config = logger.experiment.config
rows = torch.utils.data.DataLoader(torch.randn(16, 6), batch_size=16)
trainer = pl.Trainer(
    max_epochs=6, check_val_every_n_epoch=2, num_sanity_val_steps=0, logger=logger, enable_checkpointing=False
)
trainer.fit(Autoencoder(config["lr"], config["code"]), rows, rows)
print("\ncurve", curve)
