"""The kernels by which the layers use tuned rules."""

import math
from typing import NamedTuple

from streamcell.operators.fuzzy.firing import FIRST, SLOPE, WEIGHT, Array, blend, measure, strongest_of
from streamcell.operators.fuzzy.history import ROWS, STRAYS, needs_attention, remember
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN
from streamcell.operators.learning import surface as protocol
from streamcell.operators.learning.kalman import FilterNoise, find_gains, narrow
from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import inlined, inner

FILTER_NOISE = FilterNoise(0.05, 0.05, 1e-5, 1e-5)
_FAINTEST = 0.05  # a rule with less weight does not learn the label
_LEASH = 0.1  # of an input's range: how far one label can widen the frame
_NOVEL = 1.25  # standard deviations outside the rows of every rule


class Arrays(NamedTuple):
    """Until rules are first built, `support` is empty."""

    frame: Array
    table: Array
    support: Array
    covariances: Array
    history: Floats
    ledger: Floats
    fired: Array
    vectors: Array
    """Scratch: the standard point, then each rule's gains."""


@inner
def _fire(frame: Array, table: Array, point: Floats, fired: Array, vectors: Array) -> tuple[float, int]:
    """The value and the strongest rule."""
    count = frame.shape[1]
    for j in range(count):
        vectors[FIRST, j] = (min(max(point[j], frame[FLOOR, j]), frame[CEILING, j]) - frame[MEAN, j]) * frame[
            GAIN, j
        ]
    vectors[FIRST, count] = 1.0
    measure(table, vectors, FIRST, fired, FIRST)
    value = blend(fired, FIRST)
    return value, strongest_of(fired, FIRST)


def _estimate(arrays: Arrays, point: Floats, tick: float, is_exact: bool, out: Floats) -> bool:
    for column in range(protocol.ESTIMATE_WIDTH):
        out[column] = 0.0
    if len(arrays.support):
        value, strongest = _fire(arrays.frame, arrays.table, point, arrays.fired, arrays.vectors)
        outside = _outside(arrays.frame, arrays.support, point, strongest) if is_exact else 0.0
        out[protocol.STEADY_VALUE], out[protocol.STRONGEST_RULE] = value, strongest
        out[protocol.VARIANCE], out[protocol.IS_NOVEL] = (
            1.0 + 10.0 * (outside / _NOVEL) ** 2,
            outside > _NOVEL,
        )
    return True


@inlined
def _outside(frame: Array, support: Array, point: Floats, strongest: int) -> float:
    """How far the point lies, on any one input, outside the rows of the nearest rule."""
    nearest = math.inf
    for turn in range(len(support)):
        rule, farthest = strongest if turn == 0 else 0 if turn == strongest else turn, 0.0
        for j in range(frame.shape[1]):
            farthest = max(
                farthest, max(support[rule, 0, j] - point[j], point[j] - support[rule, 1, j]) * frame[GAIN, j]
            )
        nearest = min(nearest, farthest)
        if nearest == 0.0:
            break
    return min(nearest, 100.0)


def _teach(arrays: Arrays, point: Floats, tick: float, label: float, miss: float, novelty: float) -> bool:
    arrays.ledger[ROWS] = max(arrays.ledger[ROWS], math.ceil(tick) + 1.0)
    remember(arrays.history, arrays.ledger, tick, point, label)
    if len(arrays.support):
        strongest = _fire(arrays.frame, arrays.table, point, arrays.fired, arrays.vectors)[1]
        _widen(arrays, point, strongest)
        _adapt(arrays.table, arrays.covariances, arrays.fired, arrays.vectors, miss)
    return needs_attention(arrays.history, arrays.ledger)


@inlined
def _widen(arrays: Arrays, point: Floats, strongest: int) -> None:
    """Let the frame follow labelled inputs outwards, in steps so short that a wild one does little."""
    frame, support, is_stray = arrays.frame, arrays.support[strongest], False
    for j in range(frame.shape[1]):
        x, floor, ceiling = point[j], frame[FLOOR, j], frame[CEILING, j]
        step = _LEASH * (ceiling - floor) if frame[GAIN, j] else 0.0
        is_stray |= (x < floor) | (x > ceiling)
        if x < floor + step / 2:
            frame[FLOOR, j] = floor - step
        if x > ceiling - step / 2:
            frame[CEILING, j] = ceiling + step
        if floor <= x <= ceiling:
            support[0, j], support[1, j] = min(support[0, j], x), max(support[1, j], x)
    arrays.ledger[STRAYS] += is_stray


@inlined
def _adapt(table: Array, covariances: Array, fired: Array, vectors: Array, miss: float) -> None:
    """The rules that fired share one miss, each by its weight and its variance (a decoupled Kalman filter)."""
    variance, count = 1.0, covariances.shape[1]
    for padding in range(count, covariances.shape[2]):
        vectors[FIRST, padding] = 0.0
    for rule in range(len(covariances)):
        weight = fired[0, rule >> 4, WEIGHT, rule & 15]
        if weight > _FAINTEST:
            variance += weight * weight * find_gains(covariances[rule], vectors[FIRST], vectors[1 + rule])
    for rule in range(len(covariances)):
        weight = fired[0, rule >> 4, WEIGHT, rule & 15]
        if weight > _FAINTEST:
            for j in range(count):
                table[rule >> 4, j, SLOPE, rule & 15] += vectors[1 + rule, j] * weight * miss / variance
            narrow(covariances[rule], vectors[1 + rule], weight * weight / variance, FILTER_NOISE, weight)


KERNELS = protocol.Kernels(_estimate, _teach)
