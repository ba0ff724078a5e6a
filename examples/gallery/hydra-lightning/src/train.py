"""Hydra instantiates a Lightning model and its trainer. The search is a config group, as in many project templates."""

import hydra
import lightning
from hydra.utils import instantiate


@hydra.main(config_path="../configs", config_name="train", version_base="1.3")
def main(cfg):
    lightning.seed_everything(cfg.seed)
    model, trainer = instantiate(cfg.model), instantiate(cfg.trainer)
    trainer.fit(model)
    print("\ncurve", model.curve)
    return trainer.callback_metrics["val/loss"]


if __name__ == "__main__":
    main()
