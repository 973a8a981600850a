"""Gradient descent on every edge, shoulder and plane at once, in float32 (Adam: Kingma and Ba, 2015).

The loss is the log of the mean squared error, so a penalty weighs the same however much noise there is.
"""

import math
from typing import NamedTuple

import numpy as np

from streamcell.operators.fuzzy.firing import (
    CENTRE,
    DISTANCE,
    HIGH,
    HIGH_STEEPNESS,
    LOW,
    LOW_STEEPNESS,
    PLANE,
    SLOPE,
    WEIGHT,
    WIDTH,
    Array,
    blend,
    from_table,
    load,
    measure,
    spread,
    strongest_of,
    to_table,
)
from streamcell.operators.simd import aligned_zeros, fma, larger, least, smaller, sqrt, store, total
from streamcell.stream.jit import inner, lean

_STEEPEST = 1e5
_FAINT = 0.02  # a shoulder less steep than this hardly counts
_GENTLE = 0.3  # a steepness changes by steps in proportion to itself plus this
_WORST_MISS = 15.0  # usual errors; a row that misses by more pulls no harder
_SQUARE_RATE = 0.005  # Adam's 1 - beta2

# Penalties in units of one row's log-likelihood: on the root of a steepness, and on a slope and its square.
_BOX_PENALTY, _SLOPE_PENALTY, _RIDGE = 0.35, 1.5, 3.0
# Two more keep each rule true by itself: on a plane's gap from the value, and on a row outside all boxes.
_DISCORD, _UNCOVERED = 0.004, 0.01

# Planes of `work`, each shaped like the table.
_STEP, _MEAN, _SQUARE, _IS_FREE = range(4)


class Pace(NamedTuple):
    """With `keeps_zeros`, open sides stay open and unused inputs stay out of the planes."""

    box_rate: float
    plane_rate: float
    keeps_zeros: bool = False


STEADY, HASTY, POLISHING = Pace(0.025, 0.05), Pace(0.03, 0.15), Pace(0.01, 0.02, keeps_zeros=True)


def evaluate(rules: Array, points: Array) -> Array:
    """The value at each point."""
    return _run(rules, points, 0, 0)[0]


def fire(rules: Array, points: Array) -> tuple[Array, Array]:
    """The value at each point, and the weights [point, rule]."""
    values, weights, _ = _run(rules, points, len(points), 0)
    return values, weights[:, : len(rules)]


def assign(rules: Array, points: Array) -> tuple[Array, Array]:
    """The value at each point, and its strongest rule."""
    values, _, owners = _run(rules, points, 0, len(points))
    return values, owners


def _run(rules: Array, points: Array, weighed: int, owned: int) -> tuple[Array, Array, Array]:
    table = to_table(rules, np.float32)
    values, owners = np.empty(len(points), np.float32), np.zeros(owned, np.int16)
    weights = np.empty((weighed, len(table) * WIDTH), np.float32)
    _fire(table, points, np.empty((16, len(table), 3, WIDTH), np.float32), values, weights, owners)
    return values, weights, owners


def tune(
    rules: Array, points: Array, targets: Array, visits: float, evidence: float, pace: Pace = STEADY
) -> Array:
    """The rules after `visits` rows of descent. The rows must be in random order.

    `evidence` is how many measured rows they are worth: the more, the less the penalties count.
    """
    sample = points[: 512 + 48 * len(rules)]
    values, weights = fire(rules, sample)
    misses = values - targets[: len(sample)]
    table = to_table(_recentred(rules, sample, weights), np.float32)
    work = aligned_zeros(4, *table.shape, dtype=np.float32)
    work[_IS_FREE] = 1
    if pace.keeps_zeros:
        work[_IS_FREE, :, :-1, LOW_STEEPNESS:CENTRE] = table[:, :-1, LOW_STEEPNESS:CENTRE] != 0
    batch = min(len(points), 32 if visits < 64_000 else 64 if visits < 640_000 else 128)
    fired = aligned_zeros(batch, len(table), 3, WIDTH, dtype=np.float32)
    variance = float(misses @ misses) / len(misses) + 1e-10
    steps = max(int(visits) // batch, 1)
    _descend(table, work, fired, points, targets, steps, variance, 1 / evidence, pace)
    return from_table(table, len(rules))


def _recentred(rules: Array, points: Array, weights: Array) -> Array:
    """Also moves the edges of open sides to the centre, where the gradient can tell whether to close them."""
    rules = rules.copy()
    low, high, low_steepness, high_steepness, _, centre = rules[:, :-1].transpose(2, 0, 1)
    centre[:] = weights.T @ points / (weights.sum(axis=0)[:, None] + 1e-9)
    np.copyto(
        low, np.where(high_steepness < _FAINT, centre, np.minimum(centre, high)), where=low_steepness < _FAINT
    )
    np.copyto(high, np.maximum(centre, low), where=high_steepness < _FAINT)
    return rules


@lean
def _fire(table: Array, points: Array, fired: Array, values: Array, weights: Array, owners: Array) -> None:
    """`weights` and `owners` may have no rows."""
    for row in range(len(points)):
        slot = row & 15  # taking turns lets the processor overlap rows
        measure(table, points, row, fired, slot)
        values[row] = blend(fired, slot)
        if len(weights):
            for block in range(len(table)):
                store(weights, (row, block * WIDTH), load(fired, (slot, block, WEIGHT)))
        if len(owners):
            owners[row] = strongest_of(fired, slot)


@lean
def _descend(
    table: Array,
    work: Array,
    fired: Array,
    points: Array,
    targets: Array,
    steps: int,
    variance: float,
    penalty: float,
    pace: Pace,
) -> None:
    batch = len(fired)
    unfilled = 1.0
    for step in range(steps):
        first = step * batch % len(points)
        if first + batch > len(points):
            first = len(points) - batch
        for slot in range(batch):
            measure(table, points, first + slot, fired, slot)
        variance += 0.02 * (_blame(fired, targets, first, variance) + 1e-10 - variance)
        _gather(table, points, first, fired, work, penalty)
        unfilled *= 1 - _SQUARE_RATE
        rate = ((step + 1) / 20 if step < 20 else 1.0) * (1 - step / steps) * math.sqrt(1 - unfilled)
        _move(table, work, rate * pace.box_rate, rate * pace.plane_rate * math.sqrt(variance))


@inner
def _blame(fired: Array, targets: Array, first: int, variance: float) -> float:
    """Replace each plane and distance by the loss's derivative by it. Returns the mean squared error."""
    batch, blocks = fired.shape[:2]
    limit = _WORST_MISS * math.sqrt(variance)
    unit = 1 / (variance * batch)
    squares = 0.0
    for slot in range(batch):
        value = blend(fired, slot)
        miss = value - targets[first + slot]
        miss = limit if miss > limit else -limit if miss < -limit else miss
        squares += miss * miss
        distances = load(fired, (slot, 0, DISTANCE))
        gaps = distances * 0
        for block in range(blocks):
            gap = load(fired, (slot, block, PLANE)) - value
            gaps = fma(gap * gap, load(fired, (slot, block, WEIGHT)), gaps)
            distances = smaller(distances, load(fired, (slot, block, DISTANCE)))
        usual_gap = total(gaps)
        cover = _UNCOVERED / batch if least(distances) > 1 else 0.0
        for block in range(blocks):
            weight = load(fired, (slot, block, WEIGHT))
            gap = load(fired, (slot, block, PLANE)) - value
            by_weight = fma(gap * gap - usual_gap, 0.5 * _DISCORD, gap * miss)
            store(fired, (slot, block, PLANE), fma(gap, _DISCORD, miss) * unit * weight)
            store(fired, (slot, block, DISTANCE), fma(by_weight, -math.log(2) * unit, cover) * weight)
    return float(squares / batch)


@inner
def _gather(table: Array, points: Array, first: int, fired: Array, work: Array, penalty: float) -> None:
    """Sum the batch's gradient, and the penalties', into `work[_STEP]`."""
    inputs = points.shape[1]
    zero = spread(np.float32(0))
    for block in range(len(table)):
        by_level = zero
        for slot in range(len(fired)):
            by_level = by_level + load(fired, (slot, block, PLANE))
        store(work, (_STEP, block, inputs, SLOPE), by_level)
        for j in range(inputs):
            low, high = load(table, (block, j, LOW)), load(table, (block, j, HIGH))
            by_low = by_high = by_low_steepness = by_high_steepness = by_slope = zero
            for slot in range(len(fired)):
                z = spread(points[first + slot, j])
                by_distance = load(fired, (slot, block, DISTANCE))
                below, above = larger(low - z, 0), larger(z - high, 0)
                by_below, by_above = by_distance * below, by_distance * above
                by_low, by_high = by_low + by_below, by_high - by_above
                by_low_steepness = fma(by_below, below, by_low_steepness)
                by_high_steepness = fma(by_above, above, by_high_steepness)
                by_slope = fma(z, load(fired, (slot, block, PLANE)), by_slope)
            for side in range(2):
                steepness = load(table, (block, j, LOW_STEEPNESS + side))
                opening = (zero + penalty * _BOX_PENALTY) / sqrt(steepness + 0.1)
                by_steepness = by_high_steepness if side else by_low_steepness
                store(work, (_STEP, block, j, LOW + side), (by_high if side else by_low) * steepness)
                store(work, (_STEP, block, j, LOW_STEEPNESS + side), by_steepness + opening)
            slope = load(table, (block, j, SLOPE))
            shrinking = smaller(larger(slope * 200, -1), 1) * _SLOPE_PENALTY + slope * _RIDGE
            # A plane tilts about its rule's centre, which keeps its slopes and its level apart.
            by_slope = by_slope - by_level * load(table, (block, j, CENTRE))
            store(work, (_STEP, block, j, SLOPE), fma(shrinking, penalty, by_slope))


@inner
def _move(table: Array, work: Array, box_rate: float, plane_rate: float) -> None:
    inputs = table.shape[1] - 1
    for block in range(len(table)):
        for j in range(inputs + 1):
            for part in range(CENTRE):
                # The small constant keeps the averages from decaying into slow subnormal numbers.
                gradient = load(work, (_STEP, block, j, part)) + 1e-12
                mean, square = load(work, (_MEAN, block, j, part)), load(work, (_SQUARE, block, j, part))
                mean = fma(gradient - mean, 0.1, mean)
                square = fma(gradient * gradient - square, _SQUARE_RATE, square)
                store(work, (_MEAN, block, j, part), mean)
                store(work, (_SQUARE, block, j, part), square)
                step = mean * load(work, (_IS_FREE, block, j, part)) / sqrt(square + 1e-12)
                store(work, (_STEP, block, j, part), step)

        level = load(table, (block, inputs, SLOPE)) - load(work, (_STEP, block, inputs, SLOPE)) * plane_rate
        for j in range(inputs):
            # A steep shoulder's edge takes small steps, and its steepness large ones.
            for side in range(2):
                steepness = load(table, (block, j, LOW_STEEPNESS + side))
                move = load(work, (_STEP, block, j, LOW + side)) * box_rate / sqrt(steepness + 1)
                store(table, (block, j, LOW + side), load(table, (block, j, LOW + side)) - move)
                move = (
                    load(work, (_STEP, block, j, LOW_STEEPNESS + side))
                    * (steepness + _GENTLE)
                    * (2 * box_rate)
                )
                store(
                    table, (block, j, LOW_STEEPNESS + side), smaller(larger(steepness - move, 0), _STEEPEST)
                )
            # Edges that cross meet nearer to the steeper one.
            low, high = load(table, (block, j, LOW)), load(table, (block, j, HIGH))
            low_firmness = load(table, (block, j, LOW_STEEPNESS)) + 1e-6
            high_firmness = load(table, (block, j, HIGH_STEEPNESS)) + 1e-6
            crossed = larger(low - high, 0) / (low_firmness + high_firmness)
            store(table, (block, j, LOW), low - crossed * high_firmness)
            store(table, (block, j, HIGH), high + crossed * low_firmness)

            move = load(work, (_STEP, block, j, SLOPE)) * plane_rate
            store(table, (block, j, SLOPE), load(table, (block, j, SLOPE)) - move)
            level = fma(move, load(table, (block, j, CENTRE)), level)
        store(table, (block, inputs, SLOPE), level)
