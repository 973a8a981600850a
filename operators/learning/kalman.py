"""The Kalman filter of a plane whose coefficients drift.

A point ends in a 1 and is padded to whole lanes. Covariances are in units of the noise's variance, so nothing
here depends on the target's units.
"""

from typing import NamedTuple

import numpy as np

from streamcell.operators.learning.factor import WIDTH, load, padded, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.simd import fma, store, total
from streamcell.stream.jit import inner


class FilterNoise(NamedTuple):
    """The variances of the slopes and the level before any label, and how far each drifts from label to label."""

    slope: float
    level: float
    slope_drift: float
    level_drift: float


def new_covariances(noises: list[FilterNoise], n_slopes: int) -> Floats:
    covariances, diagonal = (
        np.zeros((len(noises), n_slopes + 1, padded(n_slopes + 1))),
        np.arange(n_slopes + 1),
    )
    covariances[:, diagonal, diagonal] = [[noise.slope] * n_slopes + [noise.level] for noise in noises]
    return covariances


@inner
def find_gains(covariance: Floats, point: Floats, gains: Floats) -> float:
    """Write P z to `gains`, and return z P z."""
    explained = spread(0.0)
    for at in range(0, covariance.shape[1], WIDTH):
        sums = spread(0.0)
        for index in range(len(covariance)):
            sums = fma(load(covariance, (index, at)), point[index], sums)
        store(gains, at, sums)
        explained = fma(sums, load(point, at), explained)
    return float(max(total(explained), 0.0))


@inner
def narrow(covariance: Floats, gains: Floats, share: float, noise: FilterNoise, time: float) -> None:
    """P <- P - share g g', then `time` labels' worth of forgetting.

    Forgetting moves P towards its value before any label. Dividing P by a constant, as is usual, would make
    it grow without limit along an input that stands still, and the plane would leap when that input moved.
    """
    count, kept = len(covariance) - 1, 1.0 - time * noise.slope_drift / noise.slope
    for index in range(count + 1):
        for at in range(0, covariance.shape[1], WIDTH):
            # Multiplying the two gains first keeps P exactly symmetric.
            lost = load(gains, at) * gains[index] * share
            store(covariance, (index, at), (load(covariance, (index, at)) - lost) * kept)
        covariance[index, index] += time * (noise.slope_drift if index < count else noise.level_drift)
