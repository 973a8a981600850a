"""Recursive least squares for planes, and for the mix of forecasts that is served.

A plane is a row of slopes and then its level, padded to whole lanes. A point ends in a 1. Covariances are in
units of the noise's variance, so nothing here depends on the target's units.
"""

from typing import Any

from streamcell.operators.fuzzy.firing import WIDTH, Array, load, spread
from streamcell.operators.jit import inlined, inner
from streamcell.operators.simd import fma, store, total

# Columns of a plane's temperament: the variance of its slopes and level before any label, and how much
# each is expected to drift from one label to the next.
SLOPE_DOUBT, LEVEL_DOUBT, SLOPE_DRIFT, LEVEL_DRIFT = range(4)


@inlined
def dot(rows: Array, row: int, others: Array, other: int) -> float:
    sums = spread(0.0)
    for start in range(0, rows.shape[1], WIDTH):
        sums = fma(load(rows, (row, start)), load(others, (other, start)), sums)
    return float(total(sums))


@inlined
def add_to(rows: Array, row: int, others: Array, other: int, factor: float) -> None:
    for start in range(0, rows.shape[1], WIDTH):
        store(rows, (row, start), fma(load(others, (other, start)), factor, load(rows, (row, start))))


@inner
def find_gain(covariances: Array, plane: int, vectors: Array, point: int, gain: int) -> float:
    """Write P z to `vectors[gain]`, where z is `vectors[point]`, and return z P z."""
    for start in range(0, vectors.shape[1], WIDTH):
        sums = spread(0.0)
        for i in range(covariances.shape[1]):
            sums = fma(load(covariances, (plane, i, start)), vectors[point, i], sums)
        store(vectors, (gain, start), sums)
    doubt = dot(vectors, gain, vectors, point)
    return doubt if doubt > 0 else 0.0


@inner
def narrow(
    covariances: Array, plane: int, vectors: Array, gain: int, factor: float, temperament: Array, time: float
) -> None:
    """P <- P - factor g g', then `time` labels' worth of forgetting.

    Forgetting moves P towards its value before any label. Dividing P by a constant, as is usual, would make
    it grow without limit along an input that stands still, and the plane would leap when that input moved.
    """
    inputs = covariances.shape[1] - 1
    kept = 1 - time * temperament[SLOPE_DRIFT] / temperament[SLOPE_DOUBT]
    for i in range(inputs + 1):
        for start in range(0, vectors.shape[1], WIDTH):
            # Multiplying the two gains first keeps P exactly symmetric.
            lost = load(vectors, (gain, start)) * vectors[gain, i] * factor
            store(covariances, (plane, i, start), (load(covariances, (plane, i, start)) - lost) * kept)
        covariances[plane, i, i] += time * temperament[SLOPE_DRIFT if i < inputs else LEVEL_DRIFT]


@inner
def improve_mix(
    products: Array,
    mixes: Array,
    mix: int,
    count: int,
    caution: float,
    handicaps: Any,
    vectors: Array,
    free: int,
) -> None:
    """One step towards the shares of the first `count` forecasts, adding up to 1, that miss least.

    `products` holds the mean products of the forecasts' misses. `caution` pulls towards equal shares, and
    the lanes of `handicaps` add to what each share costs.
    """
    gradient = fma(load(mixes, (mix,)), caution, handicaps)
    for forecast in range(count):
        gradient = fma(load(products, (forecast,)), mixes[mix, forecast], gradient)
    store(vectors, (free, 0), gradient)
    # Move a share from the worst forecast that has any to the one where it gains most.
    giver = -1
    for forecast in range(count):
        if mixes[mix, forecast] > 0 and (giver < 0 or vectors[free, forecast] > vectors[free, giver]):
            giver = forecast
    taker, best_gain, best_share = giver, 0.0, 0.0
    for forecast in range(count):
        slope = vectors[free, giver] - vectors[free, forecast]
        curve = (
            products[giver, giver]
            + products[forecast, forecast]
            - 2 * products[giver, forecast]
            + 2 * caution
        )
        share = slope / curve if slope < curve * mixes[mix, giver] else mixes[mix, giver]
        gain = share * (2 * slope - share * curve)
        if slope > 0 and gain > best_gain:
            taker, best_gain, best_share = forecast, gain, share
    mixes[mix, giver] -= best_share
    mixes[mix, taker] += best_share


def padded(inputs: int) -> int:
    """The width of a plane."""
    return (inputs // WIDTH + 1) * WIDTH
