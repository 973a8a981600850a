"""Ridge regressions with forgetting, on three nested sets of features, from one matrix of centred moments.

Each solve standardises the features and applies the penalty afresh. So units do not matter, and a feature
that stops varying cannot wind up its coefficient, as it does in recursive least squares.

A regression is a flat array of rows, each with a place for every feature, one for the target, and padding.
"""

import math

from streamcell.operators.learning.factor import WIDTH, extend, load, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.simd import first, fma, larger, load_one, smaller, store, total
from streamcell.stream.jit import inlined, inner, lean

# The first row holds these.
SEEN, NEXT_SOLVE, EXPLAINED = range(3)

# The other rows. CENTRE and BOUND date from the last solve. SLOPES is one row a set. MOMENTS is a lower triangle.
MEAN, CENTRE, BOUND, SLOPES, MOMENTS = 1, 2, 3, 4, 7

_PENALTY = 10.0  # in labels
_BOUND = 6.0  # standard deviations


@inlined
def _width(count: int) -> int:
    return (count + WIDTH) & -WIDTH


@lean
def size(count: int) -> int:
    """The length of a regression on `count` features."""
    return (MOMENTS + count + 1) * _width(count)


@inner
def estimate(regression: Floats, features: Floats, count: int) -> tuple[float, float, float]:
    """The target by each set. `features` can be read up to a whole lane."""
    width = _width(count)
    a = b = c = spread(0.0)
    for at in range(0, count, WIDTH):
        step = load(features, at) - load(regression, CENTRE * width + at)
        bound = load(regression, BOUND * width + at)
        step = larger(smaller(step, bound), 0.0 - bound)
        a = fma(step, load(regression, SLOPES * width + at), a)
        b = fma(step, load(regression, (SLOPES + 1) * width + at), b)
        c = fma(step, load(regression, (SLOPES + 2) * width + at), c)
    level = regression[CENTRE * width + count]
    return level + total(a), level + total(b), level + total(c)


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
    regression[SEEN] += weight
    rate, width = weight / min(regression[SEEN], memory), _width(count)
    store(steps, width - WIDTH, spread(0.0))
    for at in range(0, count, WIDTH):
        store(steps, at, first(load(features, at) - load(regression, MEAN * width + at), count - at))
    steps[count] = target - regression[MEAN * width + count]
    for at in range(0, width, WIDTH):
        store(regression, MEAN * width + at, fma(load(steps, at), rate, load(regression, MEAN * width + at)))
    kept = 1.0 - rate
    for feature in range(count + 1):
        start, gain = (MOMENTS + feature) * width, kept * rate * load_one(steps, feature)
        for at in range(0, feature + 1, WIDTH):
            # The tiny term keeps the moments of a feature that has gone still from decaying into slow subnormals.
            store(
                regression,
                start + at,
                fma(load(steps, at), gain, fma(load(regression, start + at), kept, 1e-290)),
            )


@inner
def refit(
    regression: Floats, sizes: Floats, labels: float, caution: float, own_units: int, scratch: Floats
) -> None:
    """Solve for the slopes, trusting the moments as `labels` labels. `caution` multiplies the penalty.

    The first `own_units` features are in the target's units. `scratch` has four rows, and room for a factor.
    """
    count = int(sizes[2])
    width = _width(count)
    scales, column, slopes, solution, factor = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    store(scales, width - WIDTH, spread(0.0))
    for feature in range(count + 1):
        mean, variance = regression[MEAN * width + feature], regression[(MOMENTS + feature) * width + feature]
        scales[feature] = 1.0 / math.sqrt(variance) if variance > (1e-13 * mean) ** 2 + 1e-280 else 0.0
        regression[CENTRE * width + feature] = mean
        regression[BOUND * width + feature] = (
            math.inf if feature < own_units else _BOUND * math.sqrt(variance)
        )
    unit = 1.0 / scales[count] if scales[count] else 0.0

    # The better the features have explained the target, the less they are held back.
    penalty = _PENALTY * (1.0 + count / (4.0 * labels)) * math.sqrt(1.0 - regression[EXPLAINED])
    explained, index = 0.0, 0
    for feature in range(count):
        for at in range(0, feature, WIDTH):
            moments = load(regression, (MOMENTS + feature) * width + at)
            store(column, at, first(moments * load(scales, at) * scales[feature], feature - at))
        extra = 0.03 * (scales[feature] * unit) ** 2 if feature < own_units else 0.0
        ridge = (penalty + extra) * caution / labels + 1e-9
        target = regression[(MOMENTS + count) * width + feature] * scales[feature] * scales[count]
        variance, residual = extend(factor, feature, column, 1.0 + ridge, 1e-9, target, slopes, solution)
        explained += residual * residual / variance
        while index < 3 and sizes[index] == feature + 1:
            for at in range(0, feature + 1, WIDTH):
                store(regression, (SLOPES + index) * width + at, load(slopes, at) * load(scales, at) * unit)
            index += 1
    regression[EXPLAINED] = min(explained, 1.0 - 1e-6)
