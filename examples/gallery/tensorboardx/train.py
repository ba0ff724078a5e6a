"""tensorboardX, with one writer for training and one for validation, which share a tag: k-means."""

import sys

import numpy as np
from tensorboardX import SummaryWriter

folder, clusters = sys.argv[1], int(sys.argv[2])
samples = dict(zip(["train", "val"], np.random.default_rng(3).normal(size=(2, 150, 2)), strict=True))
writers = {split: SummaryWriter(f"{folder}/{split}") for split in samples}
centres, curve = samples["train"][:clusters], []
for iteration in range(5):
    gaps = {split: np.linalg.norm(rows[:, None] - centres, axis=2) for split, rows in samples.items()}
    for split, writer in writers.items():
        writer.add_scalar("distance", gaps[split].min(axis=1).mean(), iteration)
    curve.append(float(gaps["val"].min(axis=1).mean()))
    centres = np.array([samples["train"][gaps["train"].argmin(axis=1) == n].mean(axis=0) for n in range(clusters)])
for writer in writers.values():
    writer.close()
print("curve", curve)
