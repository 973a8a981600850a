"""The linear part of the surface, by generalised least squares.

An offset that drifts would bend an ordinary fit. So labels and channels are both taken relative to their own
exponentially smoothed past, which is the offset's filter applied to both sides (de Jong, 1991). There is a plane
for a slow, a middle and a quick filter. Slopes have the priors of sparse Bayesian learning (Tipping, 2001).
"""

import math

import numpy as np

from streamcell.operators.learning.dynamics import PLANES
from streamcell.operators.learning.factor import WIDTH, extend, inverse_diagonal, load, padded, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.operators.simd import fma, store
from streamcell.stream.jit import inlined, inner, lean

# `unexplained` is the share of the variance that each plane leaves, and `noise` that variance itself.
PLANE = record_type("equations", "next_solve", unexplained=PLANES, noise=PLANES)

FITTED_SPEEDS = (0, 3, 5)
SCRATCH_ROWS = 5  # and room for a factor after them
_SWEEPS = 40
# After so many labels solves are rare, but one that brings this share of what is known of a channel cannot wait.
_SETTLED, _TELLING = 100.0, 0.04


def new_moments(n_channels: int) -> Floats:
    """For each plane, the lower triangle of the mean products of the channels and then the label."""
    return np.zeros((PLANES, n_channels + 1, padded(n_channels + 1)))


@inlined
def plane_of(speed: int) -> int:
    return speed >> 1


@inlined
def observe(
    plane: Record, moments: Floats, filters: Records, levels: Record, point: Floats, label: float,
    memory: float, steps: Floats,
) -> None:  # fmt: skip
    """Add a label's equation, before the smoothers have taken it."""
    count, weight = len(filters), levels.count / (levels.count + 1.0)
    if not weight or not len(moments):
        return
    plane.equations += weight
    rate = weight / min(plane.equations, memory)
    for which in range(PLANES):
        speed = FITTED_SPEEDS[which]
        store(steps, moments.shape[2] - WIDTH, spread(0.0))
        for index in range(count):
            steps[index] = point[index] - filters[index].smoothed[speed]
        steps[count] = label - levels.labels[speed]
        for index in range(count + 1):
            gain = rate * steps[index]
            for at in range(0, index + 1, WIDTH):
                # The tiny term keeps the moments of a still channel from decaying into slow subnormals.
                kept = fma(load(moments, (which, index, at)), 1.0 - rate, 1e-290)
                store(moments, (which, index, at), fma(load(steps, at), gain, kept))
    for index in range(count if plane.equations > _SETTLED else 0):
        if rate * steps[index] ** 2 > _TELLING * moments[PLANES - 1, index, index]:
            plane.next_solve = 0.0


@lean
def solve(
    plane: Record, moments: Floats, channels: Records, columns: Records, tuning: Record, scratch: Floats
) -> None:
    count, labels = len(channels), max(min(plane.equations, 2.0 * tuning.plane_memory), 0.5)
    cost = count * count / 500.0  # of a solve, in labels
    plane.next_solve = plane.equations + min(plane.equations / 24.0, 32.0) + min(cost, plane.equations / 3.0)
    for which in range(len(moments)):
        for _ in range(3 if labels < 40.0 or not plane.unexplained[which] else 1):
            _fit(plane, moments[which], which, channels, labels, tuning, scratch)
        _hold_stated(moments[which], which, channels, columns, scratch[0])
    best = 0
    for which in range(PLANES):
        best = which if plane.noise[which] < plane.noise[best] else best
    for channel in channels:
        channel.stated_slope = channel.slopes[best] if channel.is_stated else 0.0


@inner
def _fit(
    plane: Record,
    moments: Floats,
    which: int,
    channels: Records,
    labels: float,
    tuning: Record,
    scratch: Floats,
) -> None:
    """One ridge fit on standardised channels, and one step of MacKay's update of its priors."""
    scales, column, slopes, solution, variances = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    factor, count, noise = scratch[SCRATCH_ROWS], len(channels), plane.unexplained[which] or 0.3
    for index in range(count + 1):
        floor = (1e-12 * channels[index].centre) ** 2 if index < count else 0.0
        scales[index] = (
            1.0 / math.sqrt(moments[index, index]) if moments[index, index] > floor + 1e-250 else 0.0
        )
    unexplained = 1.0
    for index in range(count):
        store(column, index & -WIDTH, spread(0.0))
        for other in range(index):
            column[other] = moments[index, other] * scales[index] * scales[other]
        ridge = noise / (labels * channels[index].priors[which]) + 1e-11
        target = moments[count, index] * scales[index] * scales[count]
        variance, residual = extend(factor, index, column, 1.0 + ridge, 1e-11, target, slopes, solution)
        unexplained -= residual * residual / variance
    inverse_diagonal(factor, count, variances)

    unit, used, squares = (1.0 / scales[count] if scales[count] else 0.0), 0.0, 0.0
    for index in range(count):
        channel = channels[index]
        ridge = noise / (labels * channel.priors[which]) + 1e-11
        # The share of its slope that the data determine.
        column[index] = share = min(max(1.0 - ridge * variances[index], 1e-6), 1.0) if scales[index] else 1e-6
        used, unexplained = used + share, unexplained - ridge * slopes[index] ** 2
        squares += min(slopes[index] ** 2, share)
        channel.slopes[which] = slopes[index] * scales[index] * unit
        error = math.sqrt(noise * variances[index] / (labels * share)) * scales[index] * unit
        channel.slope_errors[which] = error if scales[index] else math.inf
    # With about as many channels as labels, priors of their own would fit anything. So they lean on a common one,
    # no input is ruled out, and no fit is believed exact.
    crowding = min(count / labels, 1.0)
    pooling, doubt, belief = tuning.crowded_pooling * crowding**2, 2.0 * crowding**4, 5.0 * crowding
    common = (squares + belief / count) / (used + 2.0 * belief)  # at first, that half is explained
    for index in range(count):
        own = (slopes[index] ** 2 + pooling * common) / (column[index] + pooling)
        channels[index].priors[which] = min(own, 100.0) + tuning.slope_pooling * common * used / count + 1e-12
    left = (max(unexplained, 0.0) * labels + 0.5 * doubt) / (max(labels - used, 1.0) + doubt)
    plane.unexplained[which] = min(left + 1e-14, 1.0)
    plane.noise[which] = plane.unexplained[which] * unit * unit


@inner
def _hold_stated(moments: Floats, which: int, channels: Records, columns: Records, free: Floats) -> None:
    """Bring stated gains within their bounds, by projected coordinate descent on all slopes."""
    count, is_outside = len(channels), False
    for index in range(count):
        free[index] = channels[index].slopes[which]
    for index in range(count):
        channel = channels[index]
        if channel.is_stated:
            total = _total_gain(channels, columns, index, which)[0]
            beyond = max(channel.least_gain - total, total - channel.greatest_gain)
            is_outside |= beyond > 0.0
            if which == 1:
                channel.is_against = beyond > 2.0 * channel.slope_errors[which]
    for sweep in range(_SWEEPS if is_outside else 0):
        for index in range(count):
            channel = channels[index]
            if moments[index, index] > 1e-250 and sweep:
                # The free fit is the centre, so its priors still hold.
                pull = 0.0
                for other in range(count):
                    moved = channels[other].slopes[which] - free[other]
                    pull += moments[max(index, other), min(index, other)] * moved
                channel.slopes[which] -= pull / moments[index, index]
            if channel.is_stated:
                total, members = _total_gain(channels, columns, index, which)
                bounded = min(max(total, channel.least_gain), channel.greatest_gain)
                channel.slopes[which] = bounded if members == 1 else channel.slopes[which] + (bounded - total)


@inlined
def _total_gain(channels: Records, columns: Records, index: int, which: int) -> tuple[float, int]:
    """Over a stated channel and the others of its input, such as its lags."""
    source, total, members = columns[int(channels[index].column)].source, 0.0, 0
    for channel in channels:
        if channel.is_stated and columns[int(channel.column)].source == source:
            total, members = total + channel.slopes[which], members + 1
    return total, members
