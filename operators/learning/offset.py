"""The fourth layer: what the surface misses.

A unit smooths the errors of the plane, and those of the surface, at six speeds. Each gives a candidate value.
The served value is the convex combination of the candidates that would have missed least as they were served
(Bates and Granger, 1969), so it suits prompt, late and sparse labels alike, and a linear plant gets its plane.

The surface's slowest level is the unit's *jump*. It moves only when `screening` finds a lasting shift, or, in a
fleet, with each label. The surface learns labels less that level.
"""

import math

import numpy as np

from streamcell.operators.learning.dynamics import SPEEDS
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.stream.jit import inlined, inner

GAINS = (0.001, 0.03, 0.1, 0.25, 0.55, 1.0)

# The candidates: the plane at each speed, the surface at each, and then those of `transients`. Only the steady
# ones keep the response to the inputs that the surface has.
ON_PLANE, ON_SURFACE, STEADY, CANDIDATES = 0, SPEEDS, 2 * SPEEDS, 2 * SPEEDS + 6
_FIRST_SHARES = np.zeros(CANDIDATES)
_FIRST_SHARES[:STEADY] = 0.15, 0.15, 0.15, 0.15, 0.05, 0.0, 0.2, 0.05, 0.05, 0.05, 0.0, 0.0

# A unit's smoothers. `count` is the labels since they last started. `labels` go with each channel's `smoothed`,
# and `errors` are the surface's. The newest of `last_labels` and `last_errors` is first.
LEVELS = record_type(
    "count", "is_settling", "last_row", labels=SPEEDS, errors=SPEEDS, last_labels=4, last_errors=2
)

# `age` is the mean logarithm of the rows between a sample and the last label known when it was served.
MIX = record_type(
    "scored", "age", "recent_age", "squared_error", "slow_error",
    shares=CANDIDATES, steady_shares=CANDIDATES, products=(CANDIDATES, CANDIDATES),
)  # fmt: skip


def start_mix(mix: Record) -> None:
    mix["shares"] = mix["steady_shares"] = _FIRST_SHARES


def unsettle(levels: Record) -> None:
    """For a stream that may have another offset: the levels so far count as a single label."""
    levels["count"], levels["is_settling"] = min(levels["count"], 1), levels["count"] > 0


def trust_surface(mix: Record, squared_error: float) -> None:
    """Serve the surface as it is, until labels show something better."""
    is_other = np.arange(CANDIDATES) != ON_SURFACE
    mix["shares"] = mix["steady_shares"] = ~is_other
    mix["products"] = 1.0 + np.diag(is_other)
    mix["scored"], mix["squared_error"], mix["slow_error"] = 20, squared_error, squared_error


@inner
def follow(
    levels: Record, filters: Records, point: Floats, label: float, error: float, row: float, jump_gain: float
) -> None:
    """Smooth in a label, the surface's `error` on it, and its point."""
    levels.count += 1.0
    is_newest = row >= levels.last_row
    for speed in range(SPEEDS):
        # A label that newer ones have overtaken says little about now.
        gain = max(GAINS[speed] if is_newest else min(GAINS[speed], 0.1), 1.0 / levels.count)
        levels.labels[speed] += gain * (label - levels.labels[speed])
        levels.errors[speed] += (gain if speed else jump_gain) * (error - levels.errors[speed])
        for index in range(len(filters)):
            smoothed = filters[index].smoothed
            smoothed[speed] += gain * (point[index] - smoothed[speed])
    note_newest(levels, label, error - levels.errors[0], row)


@inlined
def note_newest(levels: Record, label: float, error: float, row: float) -> None:
    if row >= levels.last_row:
        is_first = levels.last_row == -math.inf
        for back in range(3, 0, -1):
            levels.last_labels[back] = label if is_first else levels.last_labels[back - 1]
        levels.last_errors[1] = levels.last_errors[0]
        levels.last_labels[0], levels.last_errors[0], levels.last_row = label, error, row


@inlined
def plane_candidates(levels: Record, channels: Records, filters: Records, point: Floats, out: Floats) -> None:
    a, b, c, d, e, f = levels.labels
    for index in range(len(channels)):
        slopes, smoothed, value = channels[index].slopes, filters[index].smoothed, point[index]
        a, b = a + slopes[0] * (value - smoothed[0]), b + slopes[0] * (value - smoothed[1])
        c, d = c + slopes[1] * (value - smoothed[2]), d + slopes[1] * (value - smoothed[3])
        e, f = e + slopes[2] * (value - smoothed[4]), f + slopes[2] * (value - smoothed[5])
    out[0], out[1], out[2], out[3], out[4], out[5] = a, b, c, d, e, f


@inlined
def combine(shares: Floats, candidates: Floats, count: int) -> float:
    base, change = candidates[ON_SURFACE], 0.0
    for index in range(count):
        change += shares[index] * (candidates[index] - base)
    return float(base + change)


@inlined
def slowly(mix: Record, candidates: Floats) -> float:
    """The steady combination without its quick levels, which mean nothing once the last label is old."""
    base, change = candidates[ON_SURFACE], 0.0
    for index in range(STEADY):
        slow = min(index, ON_PLANE + 1) if index < ON_SURFACE else min(index, ON_SURFACE + 1)
        change += mix.steady_shares[index] * (candidates[slow] - base)
    return float(base + change)


@inlined
def surface_share(mix: Record) -> float:
    share = 0.0
    for speed in range(SPEEDS):
        share += mix.steady_shares[ON_SURFACE + speed]
    return share


@inlined
def mean_gain(mix: Record) -> float:
    """The share of a label's error that the steady value takes."""
    gain = 0.0
    for speed in range(SPEEDS):
        gain += GAINS[speed] * (mix.steady_shares[ON_PLANE + speed] + mix.steady_shares[ON_SURFACE + speed])
    return gain


@inlined
def trust_at(mix: Record, age: float) -> float:
    """What the quick levels know decays as a first-order process would, one step for each usual age."""
    overdue = age * math.exp(-mix.age) - 2.0
    if not (overdue > 0.0 and mix.slow_error > 0.0):
        return 1.0
    known = min(max(1.0 - mix.squared_error / mix.slow_error, 0.6), 0.9)
    return math.exp(0.5 * overdue * math.log(known))


@inlined
def score(
    mix: Record, candidates: Floats, served: float, label: float, age: float, weight: float, tuning: Record
) -> None:
    """Learn from how the candidates turned out. `age` is a logarithm."""
    mix.recent_age += (age - mix.recent_age) / min(mix.scored + 1.0, 64.0)
    if abs(mix.recent_age - mix.age) > 1.4:
        # Labels now come much sooner or later than they did, so the shares are learned anew.
        mix.scored, mix.age, mix.recent_age = min(mix.scored, 4.0), age, age
    mix.scored = count = mix.scored + 1.0
    mix.age += (age - mix.age) / min(count, 1000.0)

    # Early labels weigh less: they were predicted by a model that knew less.
    rate = max(4.0 / (count + 3.0), 1.0 / tuning.error_memory)
    mix.squared_error += rate * ((label - served) ** 2 - mix.squared_error)
    mix.slow_error += rate * ((label - slowly(mix, candidates)) ** 2 - mix.slow_error)
    squares = 0.0
    for index in range(CANDIDATES):
        squares += (candidates[index] - label) ** 2
    per_unit = 1.0 / (mix.squared_error + 1e-4 * squares / CANDIDATES + 1e-300)
    rate = weight * max(2.0 / (count + 1.0), 1.0 / tuning.mix_memory)
    for index in range(CANDIDATES):
        products, gain = mix.products[index], (candidates[index] - label) * per_unit * rate
        for other in range(CANDIDATES):
            products[other] = (1.0 - rate) * products[other] + gain * (candidates[other] - label)
    for _ in range(3 if count < 200.0 else 1):
        _improve(mix, mix.shares, CANDIDATES, tuning)
        _improve(mix, mix.steady_shares, STEADY, tuning)


@inner
def _improve(mix: Record, shares: Floats, count: int, tuning: Record) -> None:
    """One pairwise Frank-Wolfe step. The shares leave the first ones only for a gain that is more than chance."""
    labels = min(mix.scored, 2.0 * tuning.mix_memory)
    caution, chance = tuning.mix_caution / labels, 1.0 / math.sqrt(labels)
    giver, taker, worst, best = 0, 0, -math.inf, math.inf
    for index in range(count):
        slope, products = caution * (shares[index] - _FIRST_SHARES[index]), mix.products[index]
        for other in range(count):
            slope += products[other] * shares[other]
        if index >= ON_SURFACE:
            slope += chance * (tuning.surface_handicap if index < STEADY else tuning.transient_handicap)
        slope += 1e-7 * index  # so that rounding never chooses among equal candidates
        if slope < best:
            taker, best = index, slope
        if slope > worst and shares[index] > 0.0:
            giver, worst = index, slope
    products = mix.products
    curvature = 2.0 * caution + products[taker, taker] + products[giver, giver] - 2.0 * products[taker, giver]
    if giver != taker and curvature > 0.0:
        moved = min((worst - best) / curvature, shares[giver])
        shares[taker] += moved
        shares[giver] -= moved
