"""Follows what the surface misses: drift, process dynamics and errors that last.

Several experts each give a value: the surface, the last label, the labels' mean, and the surface corrected by
ridge regressions on recent labels, recent errors, the inputs and their smoothed history. The answer is the
mixture of experts with the least squared error. Everything is learned from the values as they were served,
which receipts hold, so the weights suit the delay that labels really have.

Corrections shrink towards none, not towards a flat answer, so the response to an input stays the surface's
unless the labels show otherwise. They fade when the last label is much older than usual.
"""

import functools
import math

import numpy as np

from operators.learning.learner import Floats
from operators.rbf.factor import inner
from operators.rbf.regression import INFO, NEXT_SOLVE, SEEN, estimate, observe, refit

# The experts. Three regressions have a long memory and two a short one.
SURFACE, HOLD_LAST, MEAN_LABEL, LONG, SHORT, EXPERTS = 0, 1, 2, 3, 6, 8

# A tracker is one array. LABELS and ERRORS are the newest first; the errors are those of the surface without
# its passing part. AGE is the mean logarithm of the rows between a sample and the last label known then.
LAST_ROW, LABELS, ERRORS, SMOOTHED = 0, 1, 5, 7
LOWEST, HIGHEST, LEVEL, SCORED, AGE, RECENT_AGE, SURFACE_ERROR, RECENT_SURFACE_ERROR = range(10, 18)
ECHO, LAST_ERROR, SERVED_ERROR, SCALED_ERROR, STRETCH, USUAL_VARIANCE, SHARES = range(18, 25)
PRODUCTS = SHARES + EXPERTS
HISTORY = PRODUCTS + EXPERTS * EXPERTS

# The rates of SMOOTHED: the errors at two speeds, and the labels.
SMOOTHING = (0.25, 0.05, 0.1)
LONG_MEMORY, SHORT_MEMORY, _MIXTURE_MEMORY, _ERROR_MEMORY = 4000.0, 80.0, 1000.0, 200.0

# The tracker's part of a receipt.
STEADY, VARIANCE, DEVIATION, LOG_AGE, TRUST, VALUES = range(6)
FEATURES = VALUES + EXPERTS
_LABEL_FEATURES = 12

# A plan has a row of sizes, then each tap's source and rate. The sources are the surface, the inputs and
# the earlier taps, in that order.
_SIZES, _SOURCE, _RATE = range(3)
_LONG_SIZES, _SHORT_SIZES, _SIGNALS, _TAPS = 0, 3, 5, 6
_RATES = (1.0, 1.0, 0.6, 0.4, 0.25, 0.15, 0.1, 0.07)
_MOST_FEATURES = 111


@functools.cache
def plan_for(n_inputs: int) -> Floats:
    """Chains of smoothers that remember about 50 rows. The more inputs, the shorter their chains."""
    used = n_inputs if n_inputs <= 128 else 0
    depth = min(max((_MOST_FEATURES - _LABEL_FEATURES - len(_RATES)) // n_inputs - 1, 0), len(_RATES))
    rates = _RATES if depth == len(_RATES) else (1.0, *np.geomspace(0.1, 0.8, max(depth - 1, 0))[::-1])
    ends, sources, speeds, early = list(range(1 + used)), [], [], 0
    for stage in range(len(_RATES)):
        for signal in range(1 + used if stage < depth else 1):
            sources.append(ends[signal])
            speeds.append(rates[stage] if signal else _RATES[stage])
            ends[signal] = used + len(sources)
        early = len(sources) if stage < 2 else early
    direct = _LABEL_FEATURES + used
    plan = np.zeros((3, max(len(sources), _TAPS + 1)))
    sizes = [_LABEL_FEATURES, direct + early, direct + len(sources), _LABEL_FEATURES, direct, 1 + used]
    plan[_SIZES, : _TAPS + 1] = *sizes, len(sources)
    plan[_SOURCE:, : len(sources)] = sources, speeds
    return plan


def feature_counts(plan: Floats) -> tuple[int, int]:
    """How many features the long and the short regression have."""
    return int(plan[_SIZES, _SHORT_SIZES - 1]), int(plan[_SIZES, _SIGNALS - 1])


def new_tracker(plan: Floats) -> Floats:
    tracker = np.zeros(HISTORY + int(plan[_SIZES, _TAPS]))
    tracker[HISTORY:], tracker[LAST_ROW], tracker[SHARES + SURFACE] = np.nan, -np.inf, 1.0
    tracker[LOWEST], tracker[HIGHEST] = np.inf, -np.inf
    return tracker


@inner
def correct(
    tracker: Floats,
    plan: Floats,
    long: Floats,
    short: Floats,
    parts: tuple[float, float, float],
    variance: float,
    row: float,
    signals: Floats,
    out: Floats,
) -> float:
    """The answer, given the surface's parts and variance. Fills `out`, the tracker's part of a receipt.

    `signals` holds the inputs from its second place on, and has room for the taps.
    """
    margin = 0.3 * (tracker[HIGHEST] - tracker[LOWEST])
    lowest, highest = tracker[LOWEST] - margin, tracker[HIGHEST] + margin
    _, drifting, passing = parts
    surface = min(max(parts[0] + drifting + passing, lowest), highest)
    out[STEADY] = signals[0] = surface - passing

    features = out[FEATURES:]
    features[0], features[1], features[2] = passing, drifting, surface
    features[3], features[4] = tracker[LABELS] - surface, tracker[SMOOTHED + 2] - surface
    for back in range(3):
        features[5 + back] = tracker[LABELS + back] - tracker[LABELS + back + 1]
    for index in range(4):
        features[8 + index] = tracker[ERRORS + index]
    first_tap = int(plan[_SIZES, _SIGNALS])
    for signal in range(1, first_tap):
        features[_LABEL_FEATURES - 1 + signal] = signals[signal]
    for tap in range(int(plan[_SIZES, _TAPS])):
        source, held = signals[int(plan[_SOURCE, tap])], tracker[HISTORY + tap]
        signals[first_tap + tap] = held = source if math.isnan(held) else held
        features[_LABEL_FEATURES - 1 + first_tap + tap] = source - held

    values = out[VALUES:]
    for expert in range(EXPERTS):
        values[expert] = 0.0
    if len(long):
        estimate(long, features, plan[_SIZES, _LONG_SIZES:_SHORT_SIZES], values[LONG:])
        estimate(short, features, plan[_SIZES, _SHORT_SIZES:_SIGNALS], values[SHORT:])
    values[HOLD_LAST], values[MEAN_LABEL] = tracker[LABELS] - surface, tracker[LEVEL] - surface
    change = 0.0
    for expert in range(EXPERTS):
        values[expert] = min(max(surface + values[expert], lowest), highest)
        change += tracker[SHARES + expert] * (values[expert] - surface)

    # What the corrections know decays as a first-order process would, one step for each usual age.
    age, trust = max(row - tracker[LAST_ROW], 1.0), 1.0
    out[LOG_AGE] = math.log(age) if age < math.inf else 0.0
    overdue = age * math.exp(-tracker[AGE]) - 2.0
    if overdue > 0.0 and tracker[SURFACE_ERROR] > 0.0:
        known = min(max(1.0 - tracker[SERVED_ERROR] / tracker[SURFACE_ERROR], 0.25), 0.9)
        trust = math.exp(0.5 * overdue * math.log(known))
    if tracker[ECHO] < -0.5 * tracker[SURFACE_ERROR]:
        # Errors that swap sign at every label, as when two instruments take turns, are noise and not process.
        trust *= max(2.5 + 3.0 * tracker[ECHO] / tracker[SURFACE_ERROR], 0.0)
    expected = variance
    if tracker[SCORED] >= 8:
        expected = tracker[SCALED_ERROR] * _shape(variance)
        expected += (1.0 - trust * trust) * max(max(variance, tracker[SURFACE_ERROR]) - expected, 0.0)
    out[VARIANCE], out[TRUST], out[DEVIATION] = (
        variance,
        trust,
        math.sqrt(expected) * math.exp(tracker[STRETCH]),
    )
    return surface + trust * change


@inner
def _shape(variance: float) -> float:
    """How errors grow with the surface's variance: less than in proportion, as the corrections take a part."""
    return math.sqrt(variance) + 1e-150


@inner
def step_history(tracker: Floats, plan: Floats, signals: Floats) -> None:
    """Move every tap one row on, from the `signals` that `correct` has just used."""
    first_tap = int(plan[_SIZES, _SIGNALS])
    for tap in range(int(plan[_SIZES, _TAPS])):
        held = signals[first_tap + tap]
        tracker[HISTORY + tap] = held + plan[_RATE, tap] * (signals[int(plan[_SOURCE, tap])] - held)


@inner
def remember(tracker: Floats, row: float, label: float, error: float, count: float) -> None:
    """Take in label number `count`. Only one that is newer than all others counts as the last."""
    tracker[LEVEL] += (label - tracker[LEVEL]) / min(count + 1.0, 500.0)
    if row >= tracker[LAST_ROW]:
        is_first = tracker[LAST_ROW] == -math.inf
        for back in range(3, 0, -1):
            tracker[LABELS + back] = label if is_first else tracker[LABELS + back - 1]
        tracker[LAST_ROW], tracker[LABELS] = row, label
        tracker[ERRORS + 1], tracker[ERRORS] = tracker[ERRORS], error
        tracker[SMOOTHED] += SMOOTHING[0] * (error - tracker[SMOOTHED])
        tracker[SMOOTHED + 1] += SMOOTHING[1] * (error - tracker[SMOOTHED + 1])
        tracker[SMOOTHED + 2] += (1.0 if is_first else SMOOTHING[2]) * (label - tracker[SMOOTHED + 2])


@inner
def score(
    tracker: Floats,
    plan: Floats,
    long: Floats,
    short: Floats,
    served: float,
    own: Floats,
    label: float,
    scratch: Floats,
) -> None:
    """Learn from how an answer turned out. `own` is the tracker's part of its receipt."""
    tracker[RECENT_AGE] += (own[LOG_AGE] - tracker[RECENT_AGE]) / min(tracker[SCORED] + 1.0, 64.0)
    if abs(tracker[RECENT_AGE] - tracker[AGE]) > 1.4:
        # Labels now come much sooner or later than they did, so the weights are learned anew.
        tracker[SCORED] = long[INFO, SEEN] = short[INFO, SEEN] = 0.0
        long[INFO, NEXT_SOLVE] = short[INFO, NEXT_SOLVE] = 0.0
        tracker[RECENT_AGE] = own[LOG_AGE]
    tracker[SCORED] = count = tracker[SCORED] + 1.0
    tracker[AGE] += (own[LOG_AGE] - tracker[AGE]) / min(count, LONG_MEMORY)

    # Early labels weigh less: they were predicted by a surface that knew less.
    rate = max(4.0 / (count + 3.0), 1.0 / _ERROR_MEMORY)
    error, missed = label - served, label - own[VALUES + SURFACE]
    tracker[SURFACE_ERROR] += rate * (missed * missed - tracker[SURFACE_ERROR])
    tracker[RECENT_SURFACE_ERROR] += max(rate, 0.05) * (missed * missed - tracker[RECENT_SURFACE_ERROR])
    tracker[ECHO] += rate * (missed * tracker[LAST_ERROR] - tracker[ECHO])
    tracker[LAST_ERROR] = missed
    tracker[SERVED_ERROR] += rate * (error * error - tracker[SERVED_ERROR])
    tracker[USUAL_VARIANCE] += rate * (own[VARIANCE] - tracker[USUAL_VARIANCE])

    # Labels that err alike say less than their number. Only those that the last label could not foretell count.
    echo = min(max(tracker[ECHO] / (tracker[SURFACE_ERROR] + 1e-300), 0.0), 0.99)
    persistence = min((1.0 + echo) / (1.0 - echo), math.exp(tracker[AGE]))

    tracker[SCALED_ERROR] += max(rate, 0.02 / persistence) * (
        error * error / _shape(own[VARIANCE]) - tracker[SCALED_ERROR]
    )
    if count > 8:
        # Steers the share of labels outside the 95% interval to one in twenty, whatever the errors' shape.
        is_outside = abs(error) > 1.96 * own[DEVIATION]
        gain = max(0.4 / math.sqrt(count), 0.02) / math.sqrt(persistence)
        tracker[STRETCH] = min(max(tracker[STRETCH] + gain * (is_outside - 0.05), -2.0), 2.0)

    weight = max(own[TRUST] * own[TRUST], 0.01)
    _mix(tracker, own[VALUES:], label, weight * max(4.0 / (count + 3.0), 1.0 / _MIXTURE_MEMORY), persistence)
    for which in range(2):
        regression, memory = (long, LONG_MEMORY) if which == 0 else (short, SHORT_MEMORY)
        sizes = plan[_SIZES, _LONG_SIZES:_SHORT_SIZES] if which == 0 else plan[_SIZES, _SHORT_SIZES:_SIGNALS]
        observe(regression, own[FEATURES:], int(sizes[-1]), missed, weight, memory, scratch[0])
        if count >= max(regression[INFO, NEXT_SOLVE], 8.0):
            regression[INFO, NEXT_SOLVE] = count + min(count / 16.0, memory / 8.0, 128.0)
            labels = min(regression[INFO, SEEN], 2.0 * memory)
            refit(regression, sizes, labels, persistence, _LABEL_FEATURES, scratch)


@inner
def _mix(tracker: Floats, values: Floats, label: float, rate: float, persistence: float) -> None:
    """Update the products of the experts' errors, and move the shares a step towards the best mixture."""
    worst, best, worst_slope, best_slope = 0, 0, -math.inf, math.inf
    for expert in range(EXPERTS):
        at, slope = PRODUCTS + expert * EXPERTS, 0.0
        for other in range(EXPERTS):
            product = (values[expert] - label) * (values[other] - label)
            tracker[at + other] += rate * (product - tracker[at + other])
            slope += tracker[at + other] * tracker[SHARES + other]
        slope += 0.02 * tracker[at + expert] * tracker[SHARES + expert]
        if expert == SURFACE:  # the others must beat it by more than chance would
            slope -= 3.0 * persistence / min(tracker[SCORED], 2.0 * _MIXTURE_MEMORY) * tracker[PRODUCTS]
        if slope < best_slope:
            best, best_slope = expert, slope
        if slope > worst_slope and tracker[SHARES + expert] > 0.0:
            worst, worst_slope = expert, slope
    squares = tracker[PRODUCTS + best * (EXPERTS + 1)] + tracker[PRODUCTS + worst * (EXPERTS + 1)]
    curvature = 1.02 * squares - 2.0 * tracker[PRODUCTS + best * EXPERTS + worst]
    if best != worst and curvature > 0.0:
        moved = min((worst_slope - best_slope) / curvature, tracker[SHARES + worst])
        tracker[SHARES + best] += moved
        tracker[SHARES + worst] -= moved


def relabel(tracker: Floats, since: int, old: float, new: float, count: int) -> None:
    """Correct what is remembered of a label that came `since` labels ago."""
    change = new - old
    tracker[LOWEST], tracker[HIGHEST] = min(tracker[LOWEST], new), max(tracker[HIGHEST], new)
    tracker[LEVEL] += change * (1 - 1 / 500) ** min(since, max(count - 500, 0)) / min(count, 500)
    tracker[SMOOTHED : SMOOTHED + 3] += [change * rate * (1 - rate) ** since for rate in SMOOTHING]
    for back in np.flatnonzero(tracker[LABELS:ERRORS][: since + 1] == old)[-1:]:
        tracker[LABELS + back] = new
        if back < 2:
            tracker[ERRORS + back] += change
