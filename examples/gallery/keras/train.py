"""Keras, which prints its metrics below a line that names the epoch."""

import argparse

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--units", type=int, nargs="+", default=[2])
parser.add_argument("--lr", type=float, default=0.0001)
args = parser.parse_args()

keras.utils.set_random_seed(0)
features = np.random.normal(size=(64, 2)).astype("float32")
model = keras.Sequential([*(keras.layers.Dense(units, "relu") for units in args.units), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(args.lr), "mse")
history = model.fit(features, features.prod(axis=1), batch_size=16, epochs=3, validation_split=0.25)
print("curve", history.history["val_loss"])
