"""Ridge regressions with forgetting, on nested sets of features, from one matrix of centred moments.

Each solve standardises the features and applies the penalty afresh. So units do not matter, and a feature
that stops varying cannot wind up its coefficient, as it does in recursive least squares.

A regression is a matrix with a column for each feature, one for the target, and padding. Its rows are below.
"""

import math

import numpy as np

from operators.learning.learner import Floats
from operators.rbf.factor import extend, inner
from operators.rbf.lanes import WIDTH, fma, load, load_one, padded, spread, store

# CENTRE and BOUND date from the last solve. SLOPES is one row for each nested set. MOMENTS is a lower triangle.
INFO, MEAN, CENTRE, BOUND, SLOPES = range(5)
MOST_SETS = 3
MOMENTS = SLOPES + MOST_SETS

# Columns of INFO.
SEEN, NEXT_SOLVE, EXPLAINED = range(3)

_PENALTY = 10.0  # in labels
_BOUND = 6.0  # standard deviations


def new_regression(features: int) -> Floats:
    width = padded(features + 1)
    return np.zeros((MOMENTS + width, width))


@inner
def estimate(regression: Floats, features: Floats, sizes: Floats, out: Floats) -> None:
    """The target by each nested set of features. `sizes` holds their sizes, the largest last."""
    for index in range(len(sizes)):
        out[index] = regression[CENTRE, int(sizes[-1])]
    start = 0
    for first in range(len(sizes)):
        a = b = c = 0.0
        for feature in range(start, int(sizes[first])):
            bound = regression[BOUND, feature]
            step = min(max(features[feature] - regression[CENTRE, feature], -bound), bound)
            a += step * regression[SLOPES, feature]
            b += step * regression[SLOPES + 1, feature]
            c += step * regression[SLOPES + 2, feature]
        start = int(sizes[first])
        out[0] += a
        out[1] += b
        if len(sizes) == MOST_SETS:
            out[2] += c


@inner
def observe(
    regression: Floats,
    features: Floats,
    count: int,
    target: float,
    weight: float,
    memory: float,
    steps: Floats,
) -> None:
    regression[INFO, SEEN] += weight
    rate, width = weight / min(max(regression[INFO, SEEN], weight), memory), regression.shape[1]
    store(steps, count & -WIDTH, spread(0.0))
    for feature in range(count):
        steps[feature] = features[feature] - regression[MEAN, feature]
    steps[count] = target - regression[MEAN, count]
    kept = 1.0 - rate
    for at in range(0, count + 1, WIDTH):
        store(regression, MEAN * width + at, fma(load(steps, at), rate, load(regression, MEAN * width + at)))
    for feature in range(count + 1):
        start, gain = (MOMENTS + feature) * width, kept * rate * load_one(steps, feature)
        for at in range(0, feature + 1, WIDTH):
            store(regression, start + at, fma(load(steps, at), gain, load(regression, start + at) * kept))


@inner
def refit(
    regression: Floats, sizes: Floats, labels: float, persistence: float, own_units: int, scratch: Floats
) -> None:
    """Solve for the slopes, trusting the moments as `labels` labels whose errors last `persistence` labels.

    The first `own_units` features are in the target's units. `scratch` has four rows, and room for a factor.
    """
    count = int(sizes[-1])
    scales, column, slopes, solution, factor = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for feature in range(count + 1):
        variance = regression[MOMENTS + feature, feature]
        is_live = variance > (1e-13 * regression[MEAN, feature]) ** 2 + 1e-280
        scales[feature] = 1.0 / math.sqrt(variance) if is_live else 0.0
        regression[CENTRE, feature] = regression[MEAN, feature]
        regression[BOUND, feature] = math.inf if feature < own_units else _BOUND * math.sqrt(variance)
    if scales[count] == 0.0:
        for index in range(len(sizes)):
            for feature in range(count):
                regression[SLOPES + index, feature] = 0.0
        return

    # The better the features have explained the target, the less they are held back.
    penalty = _PENALTY * (1.0 + count / (4.0 * labels)) * math.sqrt(1.0 - regression[INFO, EXPLAINED])
    explained, index = 0.0, 0
    for feature in range(count):
        store(column, feature & -WIDTH, spread(0.0))
        for other in range(feature):
            column[other] = regression[MOMENTS + feature, other] * scales[feature] * scales[other]
        extra = 0.03 * (scales[feature] / scales[count]) ** 2 if feature < own_units else 0.0
        ridge = (penalty + extra) * persistence / labels + 1e-9
        target = regression[MOMENTS + count, feature] * scales[feature] * scales[count]
        variance, residual = extend(factor, feature, column, 1.0 + ridge, 1e-9, target, slopes, solution)
        explained += residual * residual / variance
        while index < len(sizes) and sizes[index] == feature + 1:
            for other in range(feature + 1):
                regression[SLOPES + index, other] = slopes[other] * scales[other] / scales[count]
            index += 1
    regression[INFO, EXPLAINED] = min(explained, 1.0 - 1e-6)


def relabel(regression: Floats, features: Floats, change: float, since: int, memory: float) -> None:
    """Move by `change` the target that was observed with `features`, `since` labels ago."""
    count, seen = len(features), max(regression[INFO, SEEN], 1.0)
    weight = (1 - 1 / memory) ** min(since, max(seen - memory, 0)) / min(seen, memory)
    regression[MOMENTS + count, :count] += weight * change * (features - regression[MEAN, :count])
    regression[MEAN, count] += weight * change
    regression[INFO, NEXT_SOLVE] = 0
