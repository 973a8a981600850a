"""Keeps a wild label, such as 85.0 typed for 8.5, out of a model until another label confirms it.

A guard is one array, which a learner stores with its state:

    verdict = screen(guard, receipt, label, spread)
    if verdict == CONFIRMED:
        learn(guard[HELD_RECEIPT:], guard[HELD_LABEL])
    if verdict != HELD:
        learn(receipt, label)
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import ROW, SERVED, Floats

ACCEPTED, HELD, CONFIRMED = range(3)

# HELD_COUNT is how many labels were held and never confirmed, the one still waiting included.
HELD_COUNT, HELD_LABEL, _HELD_ERROR, _HELD_AGE, _COUNT, _MEAN, _VARIANCE, _SQUARED_ERROR, _LAST = range(9)
_LOWEST, _HIGHEST, _STRIKES, HELD_RECEIPT = range(9, 13)

_FEWEST_LABELS = 5
_MEMORY = 200.0  # labels
_ERRORS = 8.0  # a wild label is this many usual errors from its prediction,
_DEVIATIONS = 2.5  # and this many of the labels' standard deviations.
_FAMILIAR_ERRORS = 30.0  # A value that has been seen before needs this many errors: plants do have upsets.
_RANGE_MEMORY = 50_000.0  # labels
_RANGES = 10.0  # In a table, a wild label is this many times the range of the central 98% away from it.

# Wild labels that keep coming are part of the process. This many in the last thousand or so end the holding.
_MOST_STRIKES, _STRIKE_MEMORY = 5.0, 1000.0


def new_guard(receipt_width: int) -> Floats:
    return np.zeros(HELD_RECEIPT + receipt_width)


def are_plausible(labels: Floats) -> NDArray[np.bool_]:
    """For a whole table: False for a label so far from the rest that it would bend the model."""
    ordered, tail = np.sort(labels), max(1, len(labels) // 100) if len(labels) >= 8 else 0
    low, high = ordered[tail], ordered[-1 - tail]
    reach = _RANGES * (high - low) or np.inf
    return np.array((labels >= low - reach) & (labels <= high + reach))


def prime(guard: Floats, labels: Floats, squared_error: float, left_out: int = 0) -> None:
    """Start a new guard from a table that was learned without it."""
    guard[HELD_COUNT], guard[_COUNT], guard[_SQUARED_ERROR] = left_out, len(labels), squared_error
    guard[[_MEAN, _LAST]], guard[_VARIANCE] = labels.mean(), labels.var()
    guard[[_LOWEST, _HIGHEST]] = labels.min(), labels.max()


@kernel()
def screen(guard: Floats, receipt: Floats, label: float, spread: float) -> int:
    """Judge a finite label. `spread` is the served value's standard deviation, or 0 if there is none.

    The next label confirms a held one by erring the same way.
    """
    count = guard[_COUNT]
    expected = receipt[SERVED] if math.isfinite(receipt[SERVED]) else guard[_MEAN]
    error = label - expected if count > 0 else 0.0
    usual = max(math.sqrt(guard[_SQUARED_ERROR]), spread)
    margin = 0.25 * (guard[_HIGHEST] - guard[_LOWEST])
    is_familiar = guard[_LOWEST] - margin <= label <= guard[_HIGHEST] + margin
    errors = _FAMILIAR_ERRORS if is_familiar else _ERRORS
    limit = max(errors * usual, _DEVIATIONS * math.sqrt(guard[_VARIANCE]), 1e-9 * abs(expected))
    limit *= 1.0 + _FEWEST_LABELS / max(count, 1.0)
    is_wild = count >= _FEWEST_LABELS and abs(error) > limit and abs(label - guard[_LAST]) > 0.5 * limit

    # Labels that have never varied give no scale to judge by, so there the second exception is believed.
    guard[_STRIKES] *= 1.0 - 1.0 / _STRIKE_MEMORY
    is_wild &= guard[_STRIKES] < (_MOST_STRIKES - 0.5 if guard[_VARIANCE] > 0.0 else 0.5)

    verdict = HELD if is_wild else ACCEPTED
    if guard[_HELD_ERROR] != 0.0:
        if guard[HELD_RECEIPT + ROW] == receipt[ROW]:  # corrected
            guard[_HELD_ERROR] = 0.0
        elif guard[_HELD_AGE] == 0 and error / guard[_HELD_ERROR] > 0.4:
            verdict = CONFIRMED
            guard[HELD_COUNT] -= 1
            guard[_STRIKES] = max(guard[_STRIKES] - 1.0, 0.0)
            guard[_HELD_ERROR] = 0.0
        guard[_HELD_AGE] += 1

    if verdict == HELD:
        guard[_STRIKES] += 1.0
        guard[HELD_COUNT] += 1
        guard[HELD_LABEL], guard[_HELD_ERROR], guard[_HELD_AGE] = label, error, 0.0
        for column in range(len(receipt)):
            guard[HELD_RECEIPT + column] = receipt[column]
        return verdict

    rate = 1.0 / min(count + 1.0, _MEMORY)
    step = label - guard[_MEAN]
    guard[_MEAN] += rate * step
    guard[_VARIANCE] = (1.0 - rate) * (guard[_VARIANCE] + rate * step * step)
    guard[_SQUARED_ERROR] += rate * (error * error - guard[_SQUARED_ERROR])
    closing = (guard[_HIGHEST] - guard[_LOWEST]) / _RANGE_MEMORY
    guard[_LOWEST] = min(guard[_LOWEST] + closing, label) if count else label
    guard[_HIGHEST] = max(guard[_HIGHEST] - closing, label) if count else label
    guard[_COUNT], guard[_LAST] = count + 1.0, label
    return verdict
