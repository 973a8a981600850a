"""The value that tuned rules serve in a stream.

Between rebuilds the boxes stand still and planes follow the labels: a shift of each rule's own plane, and a
few planes shared by all rules that forget at different speeds. Sums of those *terms* make the *forecasts*, and
the value is a mix of the forecasts. Every term is a plane, so the mix is again one plane for each rule.
"""

import math
from typing import NamedTuple

import numpy as np

from streamcell.operators.fuzzy.filters import dot
from streamcell.operators.fuzzy.firing import (
    FIRST,
    WEIGHT,
    WIDTH,
    Array,
    blend,
    constant,
    load,
    measure,
    spread,
    strongest_of,
)
from streamcell.operators.fuzzy.history import LABELS, ROWS
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN
from streamcell.operators.jit import inlined, inner
from streamcell.operators.learning.learner import (
    BAD_INPUT,
    DECISION,
    DETAIL,
    EXTRAPOLATING,
    GOOD,
    LARGEST_NUMBER,
    QUALITY,
    VALUE,
    WARMING_UP,
    Floats,
)
from streamcell.operators.simd import fma, store, total

# The terms. The first FOLLOWERS are shared planes with a filter each, and the next three are only levels.
SLOW_LINE, QUICK_LINE, SLOW_DRIFT, MIDDLE_DRIFT, QUICK_DRIFT, LAST, RECENT_MEAN, LONG_MEAN, BUILT, SHIFTS = (
    range(10)
)
FOLLOWERS, SHARED, TERMS = 5, 8, 10

# The first STEADY forecasts stay useful when labels stop. Each follower has the forecast that it corrects.
_RECIPES = (
    (BUILT,),
    (BUILT, SLOW_DRIFT, SHIFTS),
    (SLOW_LINE,),
    (LONG_MEAN,),
    (QUICK_LINE,),
    (BUILT, SLOW_DRIFT),
    (BUILT, MIDDLE_DRIFT),
    (BUILT, SLOW_DRIFT, SHIFTS, QUICK_DRIFT),
    (LAST,),
    (RECENT_MEAN,),
)
AS_BUILT, ADAPTED, LINE = range(3)
STEADY, FORECASTS = 4, len(_RECIPES)
FORECAST_OF = np.array([LINE, 4, 5, 6, 7])
RECIPES = np.array(
    [[term in recipe for recipe in _RECIPES + ((),) * (WIDTH - FORECASTS)] for term in range(TERMS)], float
)

# Entries of `notes`. Terms are relative to LEVEL. The labels seen lie between LOWEST and HIGHEST, and values
# at most REACH of that range beyond. A sample's age is the rows since the latest labelled one.
# BACKLOG is how many of the latest labels the filters have yet to follow.
LEVEL, LOWEST, HIGHEST, REACH, LAST_ROW, USUAL_AGE, SQUARED_ERROR, SCORED, IS_BUILT, BACKLOG = range(10)
NOTES_SIZE = 10

# Rows of `mixes`: the shares among all forecasts, those among the steady ones, then the products of misses.
ALL_MIX, STEADY_MIX, PRODUCTS = map(constant, range(3))

# Rows of `vectors`, which is scratch. GAINS is followed by one row for each rule.
POINT, SHIFT, TERM_VALUES, FORECAST_VALUES, MIX, GAINS = map(constant, range(6))

_SUPPORT_MARGIN = 1.25  # standard deviations


class Sensor(NamedTuple):
    """All that kernels read and write."""

    frame: Array
    table: Array  # the rules as built, never changed in place
    support: (
        Array  # [rule, low or high, input]: the range of the labelled rows in which the rule was strongest
    )
    planes: Array  # the shared terms, then each rule's shift
    covariances: Array  # the followers', then each rule's
    mixes: Array
    notes: Array
    ledger: Array


@inner
def fire_rules(sensor: Sensor, rows: Floats, row: int, first: int, fired: Array, vectors: Array) -> int:
    """Fire the rules on the inputs from `rows[row, first]` on. Returns the strongest rule, or -1 if bad."""
    frame, inputs = sensor.frame, sensor.frame.shape[1]
    for j in range(inputs):
        x = rows[row, first + j]
        if not abs(x) <= LARGEST_NUMBER:
            return -1
        x = frame[FLOOR, j] if x < frame[FLOOR, j] else frame[CEILING, j] if x > frame[CEILING, j] else x
        vectors[POINT, j] = (x - frame[MEAN, j]) * frame[GAIN, j]
    vectors[POINT, inputs] = 1.0
    measure(sensor.table, vectors, POINT, fired, FIRST)
    vectors[TERM_VALUES, BUILT] = blend(fired, FIRST)

    store(vectors, (FORECAST_VALUES, 0), spread(vectors[TERM_VALUES, BUILT] + sensor.notes[LEVEL]))
    return strongest_of(fired, FIRST)


@inner
def forecast(sensor: Sensor, fired: Array, vectors: Array) -> None:
    """After `fire_rules`, which leaves the rules as built in place of every forecast."""
    planes, inputs = sensor.planes, sensor.frame.shape[1]
    for start in range(0, planes.shape[1], WIDTH):
        shift = spread(0.0)
        for rule in range(len(sensor.support)):
            shift = fma(load(planes, (SHARED + rule, start)), weight_of(fired, rule), shift)
        store(vectors, (SHIFT, start), shift)
    vectors[TERM_VALUES, SHIFTS] = dot(vectors, SHIFT, vectors, POINT)
    for term in range(SHARED):
        vectors[TERM_VALUES, term] = (
            dot(planes, term, vectors, POINT) if term < FOLLOWERS else planes[term, inputs]
        )
    forecasts = spread(0.0)
    for term in range(TERMS):
        forecasts = fma(load(RECIPES, (term,)), vectors[TERM_VALUES, term], forecasts)
    store(vectors, (FORECAST_VALUES, 0), forecasts + sensor.notes[LEVEL])


@inlined
def weight_of(fired: Array, rule: int) -> float:
    return float(fired[0, rule >> 4, WEIGHT, rule & 15])


@inner
def choose_mix(sensor: Sensor, vectors: Array) -> None:
    """The mix for the next sample. It was learned at the usual age, so an overdue label makes it steadier."""
    usual = sensor.notes[USUAL_AGE]
    overdue = (sensor.ledger[ROWS] - sensor.notes[LAST_ROW] - 2 * usual) / (20 + 4 * usual)
    steadiness = overdue / (1 + overdue) if overdue > 0 else 0.0
    shares = load(sensor.mixes, (ALL_MIX,))
    store(vectors, (MIX, 0), fma(load(sensor.mixes, (STEADY_MIX,)) - shares, steadiness, shares))


@inner
def answer(sensor: Sensor, inputs: Floats, row: int, strongest: int, vectors: Array, answers: Floats) -> None:
    """`choose_mix`, `fire_rules` and `forecast` come first."""
    notes, labels = sensor.notes, sensor.ledger[LABELS]
    answers[row, VALUE] = answers[row, DETAIL] = answers[row, DECISION] = math.nan
    answers[row, QUALITY] = BAD_INPUT if strongest < 0 else WARMING_UP
    if strongest < 0 or labels == 0:
        return
    misses = load(vectors, (FORECAST_VALUES, 0)) - notes[LEVEL]
    value = notes[LEVEL] + total(misses * load(vectors, (MIX, 0)))
    reach = notes[REACH] * (notes[HIGHEST] - notes[LOWEST])
    lowest, highest = notes[LOWEST] - reach, notes[HIGHEST] + reach
    answers[row, VALUE] = lowest if value < lowest else highest if value > highest else value
    answers[row, DETAIL] = strongest
    if labels >= 10 + inputs.shape[1]:
        answers[row, QUALITY] = GOOD if _is_known(sensor, inputs, row, strongest) else EXTRAPOLATING


@inlined
def _is_known(sensor: Sensor, inputs: Floats, row: int, strongest: int) -> bool:
    """Whether the sample is within the frame, and near the rows of some rule."""
    frame, support = sensor.frame, sensor.support
    for turn in range(len(support)):
        rule = strongest if turn == 0 else 0 if turn == strongest else turn
        is_near = True
        for j in range(inputs.shape[1]):
            x = inputs[row, j]
            if x < frame[FLOOR, j] or x > frame[CEILING, j]:
                return False
            is_near &= (support[rule, 0, j] - x) * frame[GAIN, j] <= _SUPPORT_MARGIN
            is_near &= (x - support[rule, 1, j]) * frame[GAIN, j] <= _SUPPORT_MARGIN
        if is_near:
            return True
    return False
