"""A Hydra app with a config group and a resolver of its own. Its task function returns the result."""

import logging
import random
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("times", lambda a, b: a * b)
log = logging.getLogger(__name__)


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    draw = random.Random(cfg.seed)
    weight, velocity, curve = 0.0, 0.0, []
    for step in range(1, cfg.steps + 1):
        x = draw.uniform(-1, 1)
        velocity = cfg.optimizer.momentum * velocity + 2 * x * (weight - 3) * x
        weight -= cfg.lr * velocity
        if step % cfg.steps_per_epoch == 0:
            curve.append((weight - 3) ** 2)
            log.info("val_loss=%r", curve[-1])
    Path(HydraConfig.get().runtime.output_dir, "weight.txt").write_text(repr(weight))
    print("curve", curve)
    return min(curve)


if __name__ == "__main__":
    main()
