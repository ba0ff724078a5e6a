"""Saves as it goes, resumes when asked to, and prints two losses under one name: a model of letter counts."""

import argparse
import json
import math
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--out_dir", type=Path)
parser.add_argument("--init_from", choices=["scratch", "resume"], default="scratch")
parser.add_argument("--prior", type=float, default=100.0)
args = parser.parse_args()

TRAIN, VAL = "the quick brown fox jumps over a lazy dog and then sleeps on", "the dog runs home"
checkpoint = args.out_dir / "ckpt.json"
state = json.loads(checkpoint.read_text()) if args.init_from == "resume" else {"seen": "", "curve": []}


def loss(text):
    total = len(state["seen"]) + 27 * args.prior
    return -sum(math.log((state["seen"].count(letter) + args.prior) / total) for letter in text) / len(text)


for step in range(len(state["seen"]) + 10, len(TRAIN) + 1, 10):
    state["seen"] = TRAIN[:step]
    state["curve"].append(loss(VAL))
    print(f"step {step}: train loss {loss(state['seen']):.6f}, val loss {loss(VAL):.6f}")
    args.out_dir.mkdir(exist_ok=True)
    checkpoint.write_text(json.dumps(state))
print("curve", state["curve"])
