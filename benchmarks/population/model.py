"""A small network that learns scikit-learn's digits, in NumPy so that a million steps of real training are cheap."""

import functools
from typing import NamedTuple

import numpy

_HIDDEN = 32
_DIVERGED = 10.0  # the loss of a model that has blown up


class Schedule(NamedTuple):
    """A step is some batches of training, followed by one report."""

    steps: int
    batches: int
    batch_size: int


@functools.cache
def _digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images / 16 - images.mean(0) / 16).astype(numpy.float32)
    parts = numpy.split(numpy.random.default_rng(0).permutation(len(labels)), [1000, 1400])
    return {
        name: (images[rows], labels[rows]) for name, rows in zip(("train", "validation", "test"), parts, strict=True)
    }


def _softmax(logits):
    odds = numpy.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


class Network:
    def __init__(self, schedule, seed):
        self._schedule, self._random = schedule, numpy.random.default_rng(seed)
        first = self._random.standard_normal((64, _HIDDEN), numpy.float32) * (2 / 64) ** 0.5
        second = self._random.standard_normal((_HIDDEN, 10), numpy.float32) * (1 / _HIDDEN) ** 0.5
        self._weights = [first, numpy.zeros_like(first[0]), second, numpy.zeros_like(second[0])]
        self._velocities = [numpy.zeros_like(weight) for weight in self._weights]

    def load(self, parent):
        self._weights = [weight.copy() for weight in parent._weights]
        self._velocities = [velocity.copy() for velocity in parent._velocities]

    @numpy.errstate(all="ignore")
    def step(self, lr, friction, weight_decay, dropout, noise):
        """Trains by SGD with a momentum of 1 - `friction`, and returns the validation loss."""
        images, labels = _digits()["train"]
        shape = self._schedule.batches, self._schedule.batch_size
        rows = self._random.integers(len(labels), size=shape)
        inputs = images[rows] + noise * (2 * self._random.random((*shape, 64), numpy.float32) - 1)
        masks = (self._random.random((*shape, _HIDDEN), numpy.float32) >= dropout) / numpy.float32(1 - dropout)
        for batch in zip(inputs, labels[rows], masks, strict=True):
            for weight, velocity, gradient in zip(
                self._weights, self._velocities, self._gradients(*batch), strict=True
            ):
                velocity *= 1 - friction
                velocity += gradient + weight_decay * weight
                weight -= lr * velocity
        return self.loss("validation")

    def _gradients(self, inputs, labels, mask):
        first, first_bias, second, second_bias = self._weights
        hidden = numpy.maximum(inputs @ first + first_bias, 0) * mask
        error = _softmax(hidden @ second + second_bias)
        error[numpy.arange(len(labels)), labels] -= 1
        error /= len(labels)
        hidden_error = error @ second.T * mask * (hidden > 0)
        return inputs.T @ hidden_error, hidden_error.sum(0), hidden.T @ error, error.sum(0)

    @numpy.errstate(all="ignore")
    def loss(self, part):
        images, labels = _digits()[part]
        first, first_bias, second, second_bias = self._weights
        chances = _softmax(numpy.maximum(images @ first + first_bias, 0) @ second + second_bias)
        return float(numpy.fmin(-numpy.log(chances[numpy.arange(len(labels)), labels] + 1e-12).mean(), _DIVERGED))
