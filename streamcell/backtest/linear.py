"""The linear model that a backtest compares with: ridge regression that forgets old labels."""

import math
from typing import Any

import numpy as np

from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import (
    ANSWER_WIDTH,
    DUE,
    INPUTS,
    LABEL,
    LARGEST_NUMBER,
    RECEIPT,
    ROW,
    SERVED,
    VALUE,
    Floats,
)

_MEMORY = 1000.0  # labels
_LEARNED, _NEXT_SOLVE = range(2)


class LinearLearner:
    """A learner without qualities. The label is the last variable of `means` and `covariances`."""

    parts = 1
    labels_held = 0

    def __init__(self, n_inputs: int) -> None:
        self.n_inputs, self.receipt_width = n_inputs, INPUTS + n_inputs
        self._arrays = (
            np.zeros(2),
            np.zeros(n_inputs + 1),
            np.zeros((n_inputs + 1,) * 2),
            np.zeros(n_inputs),
        )
        self.nbytes = sum(array.nbytes for array in self._arrays)

    @property
    def labels_learned(self) -> int:
        return int(self._arrays[0][_LEARNED])

    def advance(self, inputs: Floats, receipts: Floats, schedule: Floats) -> Floats:
        answers = np.zeros((len(inputs), ANSWER_WIDTH))
        _advance(*self._arrays, inputs, receipts, schedule, answers)
        return answers

    def query(self, inputs: Floats) -> Floats:
        return self.advance(inputs, np.empty((len(inputs), self.receipt_width)), np.empty((0, 4)))

    def state(self) -> dict[str, Any]:
        return dict(zip(("counters", "means", "covariances", "slopes"), self._arrays, strict=True))


@kernel()
def _advance(
    counters: Floats,
    means: Floats,
    covariances: Floats,
    slopes: Floats,
    inputs: Floats,
    receipts: Floats,
    schedule: Floats,
    answers: Floats,
) -> None:
    width, first, entry = len(slopes), len(receipts) - len(inputs), 0
    steps = np.empty(width + 1)
    for row in range(len(inputs) + 1):
        while entry < len(schedule) and schedule[entry, DUE] <= row:
            counters[_LEARNED] = count = counters[_LEARNED] + 1
            rate, sample = 1.0 / min(count, _MEMORY), int(schedule[entry, RECEIPT])
            for one in range(width + 1):
                value = receipts[sample, INPUTS + one] if one < width else schedule[entry, LABEL]
                steps[one] = value - means[one]
                means[one] += rate * steps[one]
                for other in range(one + 1):
                    grown = covariances[one, other] + rate * steps[one] * steps[other]
                    covariances[one, other] = (1.0 - rate) * grown
            if count >= counters[_NEXT_SOLVE]:
                counters[_NEXT_SOLVE] = count + min(count // 16, 64.0)
                _solve(covariances, 1e-4 + width / count**1.5, slopes)
            entry += 1
        if row < len(inputs):
            value = means[width] if counters[_LEARNED] else math.nan
            for one in range(width):
                receipts[first + row, INPUTS + one] = x = inputs[row, one]
                value += slopes[one] * (x - means[one]) if abs(x) <= LARGEST_NUMBER else math.nan
            answers[row, VALUE] = receipts[first + row, SERVED] = value
            receipts[first + row, ROW] = 0.0


@kernel()
def _solve(covariances: Floats, ridge: float, slopes: Floats) -> None:
    """By Cholesky's method. The label's row of the factor is the forward substitution."""
    width = len(slopes)
    factor = np.zeros((width + 1, width + 1))
    for one in range(width + 1):
        for other in range(min(one + 1, width)):
            rest = covariances[one, other] * (1.0 + ridge * (one == other))
            for earlier in range(other):
                rest -= factor[one, earlier] * factor[other, earlier]
            if one == other:
                factor[one, one] = math.sqrt(rest) if rest > 0.0 else math.inf  # a constant input
            else:
                factor[one, other] = rest / factor[other, other]
    for one in range(width - 1, -1, -1):
        rest = factor[width, one]
        for later in range(one + 1, width):
            rest -= factor[later, one] * slopes[later]
        slopes[one] = rest / factor[one, one]
