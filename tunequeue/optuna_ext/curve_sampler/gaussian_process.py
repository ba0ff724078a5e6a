"""A small Gaussian process with a Matérn 3/2 kernel, and a length scale for each axis."""

import math
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

Array = NDArray[numpy.float64]

# The medians of their log-normal priors, for points in the unit cube and targets of variance 1.
USUAL_LOG_SCALE, USUAL_LOG_NOISE = math.log(0.7), math.log(0.1)
_LEARNING_STEP = 0.1


class Kernel(NamedTuple):
    log_scales: Array
    log_noise: float


class Prediction(NamedTuple):
    mean: Array
    deviation: Array
    kernel: Kernel  # a step closer to the most probable one


def predict(kernel: Kernel, features: Array, axes: list[int], targets: Array, pending: int) -> Prediction:
    """Predict the candidates. `features` has a row for each target, then each pending point, then each candidate.

    A pending point has no target yet, but will have, so it lowers the deviation around it.
    Fitting the kernel anew would cost a hundred times as much, so each call improves it by one step.
    """
    observed, known = len(targets), len(targets) + pending
    scaled, noise = features * numpy.exp(-kernel.log_scales)[axes], math.exp(kernel.log_noise)
    norms = numpy.square(scaled).sum(axis=1)
    distance = numpy.sqrt(3 * numpy.maximum(norms[:known, None] + norms - 2 * scaled[:known] @ scaled.T, 0))
    decay = numpy.exp(-distance)
    covariance = (1 + distance) * decay

    whiten = numpy.linalg.inv(numpy.linalg.cholesky(covariance[:, :known] + noise * numpy.eye(known)))
    precision = whiten[:observed, :observed].T @ whiten[:observed, :observed]
    weights = precision @ targets
    mean = weights @ covariance[:observed, known:]
    deviation = numpy.sqrt(numpy.maximum(1 - numpy.square(whiten @ covariance[:, known:]).sum(axis=0), 0))

    # The gradient of the log posterior: Rasmussen and Williams, equation 5.9, and the priors.
    misfit = numpy.outer(weights, weights) - precision
    pull, points = 3 * misfit * decay[:observed, :observed], scaled[:observed]
    by_feature = pull.sum(axis=1) @ numpy.square(points) - (points * (pull @ points)).sum(axis=0)
    by_scale = numpy.bincount(axes, by_feature) - (kernel.log_scales - USUAL_LOG_SCALE)
    by_noise = noise * numpy.trace(misfit) / 2 - (kernel.log_noise - USUAL_LOG_NOISE)
    improved = Kernel(
        kernel.log_scales + _LEARNING_STEP * numpy.tanh(by_scale),
        kernel.log_noise + _LEARNING_STEP * math.tanh(by_noise),
    )
    return Prediction(mean, deviation, improved)
