"""What a backtest keeps of its results. None of it grows with the table."""

import math
from collections.abc import Sequence

import numpy as np

from streamcell.operators.learning.learner import Floats

INTERVAL = 1.96
"""Standard deviations to either side that hold 95% of the labels."""

# Columns of a trace of predictions. A trace of labels has the label as a fifth.
ROW, WHEN, PREDICTED, SPREAD, ACTUAL = range(5)
_TRACE_ROWS = 3000
_BINS = 1024


class Trace:
    """An even selection of all the rows added, and all the latest."""

    def __init__(self, width: int) -> None:
        self.thinned = self.latest = np.empty((0, width))
        self._stride = 1
        self._count = 0

    def add(self, rows: Floats) -> None:
        self.thinned = np.concatenate([self.thinned, rows[-self._count % self._stride :: self._stride]])
        self.latest = np.concatenate([self.latest, rows])[-_TRACE_ROWS:]
        self._count += len(rows)
        while len(self.thinned) > _TRACE_ROWS:
            self.thinned, self._stride = self.thinned[::2], 2 * self._stride


class Findings:
    """Every contender is scored on the same labels: those for which all of them had served a value."""

    def __init__(self, contenders: Sequence[str]) -> None:
        self.contenders = list(contenders)
        """The model under test comes first."""
        self.bin_rows = 1
        self.bins = np.zeros((1 + len(contenders), _BINS))
        """For each stretch of `bin_rows` rows, its count of labels and then each contender's squared error."""
        self._absolute = np.zeros(len(contenders))
        self._covered = self._with_interval = 0
        self._mean = self._scatter = 0.0

    @property
    def sums(self) -> Floats:
        """The count of labels, and each contender's squared error."""
        sums: Floats = self.bins.sum(axis=1)
        return sums

    @property
    def scored(self) -> int:
        return int(self.bins[0].sum())

    @property
    def rmse(self) -> dict[str, float]:
        return dict(
            zip(self.contenders, np.sqrt(self.bins[1:].sum(axis=1) / self.scored).tolist(), strict=True)
        )

    @property
    def late_rmse(self) -> dict[str, float]:
        """Over the second half of the labels, by when the models have warmed up."""
        sums = self.bins[:, np.cumsum(self.bins[0]) > self.scored / 2].sum(axis=1)
        return dict(zip(self.contenders, np.sqrt(sums[1:] / sums[0]).tolist(), strict=True))

    @property
    def mae(self) -> dict[str, float]:
        return dict(zip(self.contenders, (self._absolute / self.scored).tolist(), strict=True))

    @property
    def label_deviation(self) -> float:
        return math.sqrt(self._scatter / self.scored)

    @property
    def coverage(self) -> float | None:
        """The share of the labels that lay within the 95% interval."""
        return self._covered / self._with_interval if self._with_interval else None

    def score(self, labels: Floats, served: Floats) -> None:
        """`labels` are rows of a trace. `served` has a row for each contender."""
        actual, before = labels[:, ACTUAL], self.scored
        errors = np.abs(served - actual)
        self._absolute += errors.sum(axis=1)
        self._covered += int(np.count_nonzero(errors[0] <= INTERVAL * labels[:, SPREAD]))
        self._with_interval += int(np.count_nonzero(np.isfinite(labels[:, SPREAD])))
        shift, share = actual.mean() - self._mean, len(actual) / (before + len(actual))
        self._scatter += len(actual) * actual.var() + shift**2 * before * share
        self._mean += shift * share
        while labels[:, ROW].max() >= self.bin_rows * _BINS:
            halved = self.bins[:, ::2] + self.bins[:, 1::2]
            self.bins, self.bin_rows = np.hstack([halved, np.zeros_like(halved)]), 2 * self.bin_rows
        places = labels[:, ROW].astype(np.intp) // self.bin_rows
        for sums, weights in zip(self.bins, (None, *errors**2), strict=True):
            sums += np.bincount(places, weights, _BINS)
