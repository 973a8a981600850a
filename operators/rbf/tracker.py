"""Follows what the surface misses: drift, process dynamics and errors that last.

Several experts each give a value: the surface, the last label, the labels' mean, a plane, and the surface
corrected by regressions on recent labels, recent errors, the inputs and their history. The answer is the
mixture of experts with the least squared error. All is learned from the values as they were served, which
receipts hold, so the weights suit the delay that labels really have.

Corrections shrink towards none, not towards a flat answer, so the response to an input stays the surface's
unless the labels show otherwise. They fade when the last label is much older than usual.
"""

# mypy: warn-return-any=False

import math

import numpy as np

from streamcell.operators.jit import inner, lean
from streamcell.operators.learning.learner import Floats
from streamcell.operators.rbf import features as f
from streamcell.operators.rbf import regression as r
from streamcell.operators.rbf.factor import WIDTH, load, padded, spread
from streamcell.operators.simd import fma, store, total

# The experts, which fill one lane. SHORT is a regression with a short memory, and LONG is three with a long one.
SURFACE, HOLD_LAST, MEAN_LABEL, PLANE, SHORT, LONG = range(6)
_MEMORIES = (1000.0, 80.0, 4000.0)  # of PLANE, SHORT and LONG, in labels
_USUAL_SHARES = (0.6, 0.0, 0.0, 0.4, 0.0, 0.0, 0.0, 0.0)
_HANDICAPS = (0.0, 0.1, 0.02, 0.0, 0.0, 0.0, 0.0, 0.0)  # for experts that ignore the inputs
_MIXTURE_MEMORY, _ERROR_MEMORY = 1000.0, 200.0

# A tracker is one array. AGE is the mean logarithm of the rows between a sample and the last label known then.
# ECHO is the mean product of the surface's successive errors. PRODUCTS is that of each two experts' errors.
LOWEST, HIGHEST, SCORED, AGE, RECENT_AGE, SURFACE_ERROR, SERVED_ERROR, ECHO, LAST_ERROR = range(9)
SCALED_ERROR, STRETCH, USUAL_VARIANCE, PERSISTENCE, SHARES = range(9, 14)
PRODUCTS = SHARES + WIDTH
MEMORY = PRODUCTS + WIDTH * WIDTH

# The tracker's part of a receipt. STEADY is the surface without its passing part.
STEADY, VARIANCE, DEVIATION, LOG_AGE, TRUST, VALUES = range(6)
FEATURES = VALUES + WIDTH

_FEWEST_SCORED = 8


def receipt_width(plan: Floats) -> int:
    return FEATURES + padded(int(plan[f.SIZES, f.LONG_SIZES + 2])) + WIDTH


def new_tracker(plan: Floats) -> Floats:
    tracker = np.concatenate([np.zeros(MEMORY), f.new_memory(plan)])
    tracker[LOWEST], tracker[HIGHEST], tracker[SHARES + SURFACE] = np.inf, -np.inf, 1.0
    return tracker


def regressions_size(plan: Floats) -> int:
    return sum(r.size(int(plan[f.SIZES, 3 * which + 2])) for which in range(3))


def new_regressions(plan: Floats, inputs: Floats, labels: Floats) -> Floats:
    """PLANE's, SHORT's and LONG's, one after another. The plane starts from the labels so far."""
    regressions = np.zeros(regressions_size(plan))
    r.begin(regressions, inputs[:, : int(plan[f.SIZES, 2])], labels)
    return regressions


@inner
def correct(
    tracker: Floats,
    plan: Floats,
    regressions: Floats,
    parts: tuple[float, float, float],
    variance: float,
    row: float,
    signals: Floats,
    out: Floats,
) -> float:
    """The answer, given the surface's parts and variance. Fills `out`, the tracker's part of a receipt.

    `signals` holds the inputs from its second place on, and has room for their history.
    """
    margin = 0.3 * (tracker[HIGHEST] - tracker[LOWEST])
    lowest, highest = tracker[LOWEST] - margin, tracker[HIGHEST] + margin
    memory, values, features = tracker[MEMORY:], out[VALUES:], out[FEATURES:]
    lasting, drifting, passing = parts
    surface = min(max(lasting + drifting + passing, lowest), highest)
    out[STEADY] = signals[0] = surface - passing
    f.describe(memory, plan, surface, drifting, passing, signals, features)

    last = memory[f.LABELS]
    store(values, 0, spread(surface))
    values[HOLD_LAST], values[MEAN_LABEL] = last, memory[f.LEVEL]
    if tracker[SCORED]:
        start = 0
        for which in range(3 if tracker[SCORED] >= _FEWEST_SCORED else 1):
            count = int(plan[f.SIZES, 3 * which + 2])
            a, b, c = r.estimate(regressions[start:], features[0 if which else f.INPUTS :], count)
            start += r.size(count)
            if which == 0:
                values[PLANE] = min(max(c, lowest), highest)
            elif which == 1:
                values[SHORT] = c
            else:
                values[LONG], values[LONG + 1], values[LONG + 2] = a, b, c
        # A regression knows nothing of an upset larger than any before. It must stay near the plain guesses.
        shifted, slack = out[STEADY] + memory[f.ERRORS], 3.0 * math.sqrt(tracker[SURFACE_ERROR])
        low, high = min(surface, last, shifted, values[PLANE]), max(surface, last, shifted, values[PLANE])
        for expert in range(SHORT, WIDTH if tracker[SCORED] >= _FEWEST_SCORED else 0):
            values[expert] = min(max(surface + values[expert], low - slack, lowest), high + slack, highest)
    change = total((load(values, 0) - surface) * load(tracker, SHARES))

    # What the corrections know decays as a first-order process would, one step for each usual age.
    age, trust = max(row - memory[f.LAST_ROW], 1.0), 1.0
    out[LOG_AGE] = math.log(age) if age < math.inf else 0.0
    overdue = age * math.exp(-tracker[AGE]) - 2.0
    if overdue > 0.0 and tracker[SURFACE_ERROR] > 0.0:
        known = min(max(1.0 - tracker[SERVED_ERROR] / tracker[SURFACE_ERROR], 0.25), 0.9)
        trust = math.exp(0.5 * overdue * math.log(known))
    if tracker[ECHO] < -0.5 * tracker[SURFACE_ERROR]:
        # Errors that swap sign at every label, as when two instruments take turns, are noise and not process.
        trust *= max(2.5 + 3.0 * tracker[ECHO] / tracker[SURFACE_ERROR], 0.0)

    if tracker[SCORED] < _FEWEST_SCORED:
        # A few labels from one stretch of time make the surface surer than it should be.
        expected = (
            variance + (margin * min(2.0, 60.0 / memory[f.COUNT]) ** 2 / 2 if age < math.inf else 0.0) ** 2
        )
    else:
        unsure = 1.0 + 5.0 * tracker[PERSISTENCE] / (tracker[SCORED] + tracker[PERSISTENCE])
        expected = (1.35 * unsure * tracker[SCALED_ERROR] * _shape(tracker, variance)) ** 2
        expected += (1.0 - trust * trust) * max(max(variance, tracker[SURFACE_ERROR]) - expected, 0.0)
    out[VARIANCE], out[TRUST] = variance, trust
    out[DEVIATION] = math.sqrt(expected) * math.exp(tracker[STRETCH])
    return surface + trust * change


@inner
def _shape(tracker: Floats, variance: float) -> float:
    """How errors grow with the surface's deviation: more slowly, since the corrections take a part."""
    return (min(variance / (tracker[USUAL_VARIANCE] + 1e-300), 30.0) + 0.03) ** 0.35


@inner
def leeway(served: float, own: Floats) -> float:
    """The spread by which to judge a label wild. It is wider where the surface disagreed with the answer."""
    if not own[VARIANCE] > 0.0:
        return 0.0
    lasting = own[STEADY] - own[FEATURES + f.DRIFTING]
    return max(own[DEVIATION], abs(own[VALUES + SURFACE] - served), abs(lasting - served) / 8.0)


@inner
def score(
    tracker: Floats,
    plan: Floats,
    regressions: Floats,
    served: float,
    own: Floats,
    label: float,
    scratch: Floats,
) -> None:
    """Learn from how an answer turned out. `own` is the tracker's part of its receipt."""
    tracker[RECENT_AGE] += (own[LOG_AGE] - tracker[RECENT_AGE]) / min(tracker[SCORED] + 1.0, 64.0)
    if abs(tracker[RECENT_AGE] - tracker[AGE]) > 1.4:
        # Labels now come much sooner or later than they did, so the weights are learned anew.
        tracker[SCORED], tracker[RECENT_AGE] = 0.0, own[LOG_AGE]
        store(tracker, SHARES, spread(0.0))
        tracker[SHARES + SURFACE] = 1.0
    tracker[SCORED] = count = tracker[SCORED] + 1.0
    tracker[AGE] += (own[LOG_AGE] - tracker[AGE]) / min(count, _MEMORIES[2])

    # Early labels weigh less: they were predicted by a surface that knew less.
    rate = max(4.0 / (count + 3.0), 1.0 / _ERROR_MEMORY)
    error, missed = label - served, label - own[VALUES + SURFACE]
    tracker[SURFACE_ERROR] += rate * (missed * missed - tracker[SURFACE_ERROR])
    tracker[SERVED_ERROR] += rate * (error * error - tracker[SERVED_ERROR])
    tracker[USUAL_VARIANCE] += rate * (own[VARIANCE] - tracker[USUAL_VARIANCE])
    tracker[ECHO] += rate * (missed * tracker[LAST_ERROR] - tracker[ECHO])
    tracker[LAST_ERROR] = missed

    # Labels that err alike say less than their number, as far as the last label could not foretell them.
    echo = min(max(tracker[ECHO] / (tracker[SURFACE_ERROR] + 1e-300), 0.0), 0.99)
    tracker[PERSISTENCE] = persistence = min((1.0 + echo) / (1.0 - echo), math.exp(tracker[AGE]))

    scaled = abs(error) / _shape(tracker, own[VARIANCE])
    tracker[SCALED_ERROR] += max(rate, 0.02 / persistence) * (scaled - tracker[SCALED_ERROR])
    if count > _FEWEST_SCORED:
        # Steers the share of labels outside the 95% interval to one in twenty, whatever the errors' shape.
        gain = max(0.6 / math.sqrt(count), 0.02) / persistence**0.25
        stretch = tracker[STRETCH] + gain * ((abs(error) > 1.96 * own[DEVIATION]) - 0.05)
        most = 0.4 * math.log1p(count / (10.0 * persistence))  # few labels must not move it far
        tracker[STRETCH] = min(max(stretch, -most), most)

    weight = max(own[TRUST] * own[TRUST], 0.01)
    haste = 2.0 + min(count / 100.0, 2.0)  # while labels are few, the early ones cannot be spared
    _mix(
        tracker,
        own[VALUES:],
        label,
        weight * max(haste / (count + haste - 1.0), 1.0 / _MIXTURE_MEMORY),
        persistence,
    )
    start = 0
    for which in range(3):
        size, regression = int(plan[f.SIZES, 3 * which + 2]), regressions[start:]
        start += r.size(size)
        if count == 1:
            regression[r.NEXT_SOLVE] = 0.0
            regression[r.SEEN] *= which == 0  # the plane does not depend on how late labels are
        features, target = (own[FEATURES:], missed) if which else (own[FEATURES + f.INPUTS :], label)
        r.observe(regression, features, size, target, weight, _MEMORIES[which], scratch[0])
    solve_due(tracker, plan, regressions, scratch)


@lean
def solve_due(tracker: Floats, plan: Floats, regressions: Floats, scratch: Floats) -> None:
    """Solve the regressions that have learned enough since their last solve."""
    start, count, persistence = 0, tracker[SCORED], tracker[PERSISTENCE]
    for which in range(3):
        sizes, memory, regression = (
            plan[f.SIZES, 3 * which : 3 * which + 3],
            _MEMORIES[which],
            regressions[start:],
        )
        start += r.size(int(sizes[2]))
        if count >= max(regression[r.NEXT_SOLVE], _FEWEST_SCORED if which else 0):
            regression[r.NEXT_SOLVE] = count + min(count / 16.0, memory / 8.0, 128.0)
            caution, own_units = (persistence, f.INPUTS) if which else (0.1, 0)
            r.refit(regression, sizes, min(regression[r.SEEN], 2.0 * memory), caution, own_units, scratch)


@inner
def _mix(tracker: Floats, values: Floats, label: float, rate: float, persistence: float) -> None:
    """Update the products of the experts' errors, and move the shares a step towards the best mixture."""
    worst, best, worst_slope, best_slope = 0, 0, -math.inf, math.inf
    # The shares leave the usual ones only for a gain that is more than chance.
    pull = (0.02 + (14.0 + 4.0 * persistence) / min(tracker[SCORED], 2.0 * _MIXTURE_MEMORY)) * tracker[
        SERVED_ERROR
    ]
    errors, shares = load(values, 0) - label, load(tracker, SHARES)
    for expert in range(WIDTH):
        at = PRODUCTS + expert * WIDTH
        products = fma(errors, rate * (values[expert] - label), load(tracker, at) * (1.0 - rate))
        store(tracker, at, products)
        slope = total(products * shares) + pull * (tracker[SHARES + expert] - _USUAL_SHARES[expert])
        slope += _HANDICAPS[expert] * tracker[SERVED_ERROR]
        if slope < best_slope:
            best, best_slope = expert, slope
        if slope > worst_slope and tracker[SHARES + expert] > 0.0:
            worst, worst_slope = expert, slope
    squares = tracker[PRODUCTS + best * (WIDTH + 1)] + tracker[PRODUCTS + worst * (WIDTH + 1)]
    curvature = 2.0 * pull + squares - 2.0 * tracker[PRODUCTS + best * WIDTH + worst]
    if best != worst and curvature > 0.0:
        moved = min((worst_slope - best_slope) / curvature, tracker[SHARES + worst])
        tracker[SHARES + best] += moved
        tracker[SHARES + worst] -= moved


def relabel(
    tracker: Floats, plan: Floats, regressions: Floats, own: Floats, since: int, old: float, new: float
) -> None:
    """Correct what was learned from a label that came `since` labels ago. `own` is from its receipt."""
    tracker[LOWEST], tracker[HIGHEST] = min(tracker[LOWEST], new), max(tracker[HIGHEST], new)
    f.relabel(tracker[MEMORY:], since, old, new)
    if own[VARIANCE] > 0 and since < tracker[SCORED]:
        start = 0
        for which, memory in enumerate(_MEMORIES):
            count, first = int(plan[f.SIZES, 3 * which + 2]), FEATURES + (0 if which else f.INPUTS)
            r.relabel(regressions[start:], own[first : first + count], new - old, since, memory)
            start += r.size(count)
