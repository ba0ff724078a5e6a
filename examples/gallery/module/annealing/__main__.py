import json
import math
import random
import sys

from .landscape import height

options = dict(word.split("=") for word in sys.argv[1:])
temperature, rng, x, curve = float(options["temperature"]), random.Random(int(options["seed"])), 8.0, []
for step in range(1, 101):
    proposal = x + rng.gauss(0, 1)
    if rng.random() < math.exp(min(0, (height(x) - height(proposal)) * step / temperature)):
        x = proposal
    if step % 20 == 0:
        curve.append(height(x))
        print(json.dumps({"step": step, "state": {"x": x, "height": curve[-1]}}))
print("curve", curve)
