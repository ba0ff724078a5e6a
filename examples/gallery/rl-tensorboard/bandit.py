"""A reinforcement-learning loop that reports only to torch's SummaryWriter, at the steps of its environment."""

import argparse
import random

from torch.utils.tensorboard import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--epsilon", type=float, default=1.0)
parser.add_argument("--logdir", default="runs")
args = parser.parse_args()

rng, writer = random.Random(0), SummaryWriter(args.logdir)
payoffs, estimates, pulls = [0.1, 0.5, 0.9, 0.3], [0.0] * 4, [0] * 4
episode_return, curve = 0.0, []
for global_step in range(1, 401):
    arm = rng.randrange(4) if rng.random() < args.epsilon else estimates.index(max(estimates))
    reward = rng.gauss(payoffs[arm], 0.5)
    pulls[arm] += 1
    estimates[arm] += (reward - estimates[arm]) / pulls[arm]
    episode_return += reward
    if global_step % 50 == 0:
        writer.add_scalar("charts/episodic_return", episode_return, global_step)
        curve.append(episode_return)
        episode_return = 0.0
writer.close()
print("curve", curve)
