"""Generalised least squares under an offset that wanders: a Kalman filter's innovations, taken of every column.

The offset is a constant for each stretch of labels, plus a first-order process, plus white noise.
"""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import kernel

# The process's variance over the noise's, and its time constant in intervals between labels.
_MODELS = [(0.0, 1.0), *itertools.product((0.5, 3.0, 20.0, 200.0), (1.0, 4.0, 30.0)), (3000.0, 30.0)]
_DIFFUSE = 1e6


class Whitening:
    def __init__(self, intervals: Floats, variance: float = 0.0, time_constant: float = 1.0) -> None:
        """`intervals` lie before each label, and are infinite where a stretch begins."""
        self._intervals, self.model = intervals, (variance, time_constant)
        self._gains = _filter_gains(intervals, variance, time_constant)
        self.count = int(np.isfinite(intervals).sum())
        """How many labels say anything: the first of a stretch only finds its constant."""

    def __call__(self, columns: NDArray[Any]) -> Any:
        table = np.ascontiguousarray(columns, np.float32).reshape(len(columns), -1)
        return _innovations(self._gains, table).reshape(columns.shape)

    def fitted(self, terms: Floats, labels: Floats) -> "Whitening":
        """The likeliest model of what a least-squares fit on `terms` leaves."""
        table = np.column_stack([terms, labels])

        def cost(whitening: Whitening) -> float:
            white = whitening(table).astype(float)
            gram = white.T @ white
            left = np.linalg.cholesky(gram + np.diag(1e-7 * gram.diagonal() + 1e-12))[-1, -1] ** 2
            scales = whitening._gains[:, -1]
            return self.count * math.log(left) - 2 * float(np.log(scales[scales > 0]).sum())

        # White noise is the simpler story, so it wins a tie.
        models = [Whitening(self._intervals, *model) for model in _MODELS]
        return models[int(np.argmin([cost(model) + 3.0 * (place > 0) for place, model in enumerate(models)]))]


@kernel()
def _filter_gains(intervals: Floats, variance: float, time_constant: float) -> Floats:
    """For each label: how much of the process is kept, the gains of the constant and the process, and a scale."""
    gains = np.empty((len(intervals), 4))
    constant = shared = process = 0.0
    for row in range(len(intervals)):
        is_first, kept = intervals[row] == math.inf, math.exp(-intervals[row] / time_constant)
        constant, shared = _DIFFUSE * (1.0 + variance) if is_first else constant, kept * shared
        process = kept * kept * process + (1.0 - kept * kept) * variance
        a, b = constant + shared, shared + process
        total = a + b + 1.0
        gains[row, 0], gains[row, 1], gains[row, 2] = kept, a / total, b / total
        gains[row, 3] = 0.0 if is_first else 1.0 / math.sqrt(total)
        constant, shared, process = constant - a * a / total, shared - a * b / total, process - b * b / total
    return gains


@kernel()
def _innovations(gains: Floats, table: NDArray[np.float32]) -> NDArray[np.float32]:
    white = np.empty(table.shape, np.float32)
    constants, processes = np.zeros(table.shape[1], np.float32), np.zeros(table.shape[1], np.float32)
    for row in range(len(table)):
        kept, of_constant = np.float32(gains[row, 0]), np.float32(gains[row, 1])
        of_process, scale = np.float32(gains[row, 2]), np.float32(gains[row, 3])
        carried = np.float32(scale > 0)
        for column in range(table.shape[1]):
            constant, process = carried * constants[column], kept * processes[column]
            innovation = table[row, column] - constant - process
            constants[column], processes[column] = (
                constant + of_constant * innovation,
                process + of_process * innovation,
            )
            white[row, column] = scale * innovation
    return white
