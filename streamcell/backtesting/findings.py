"""What a backtest keeps of its results. It grows with the number of keys, and not with the table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.layouts import Structs, joined, layout
from streamcell.stream.jit import kernel
from streamcell.stream.quality import WARMING_UP

LINEAR, HOLD_LAST, MEAN = "linear", "hold-last", "mean"
INTERVAL = 1.96
"""Standard deviations to either side that hold 95% of the labels."""

POINT = layout(row=float, time=float, value=float, deviation=float, label=float, quality=float)
"""A row as it was served, with its label if that was scored."""
_SUMS = layout(count=float, squared=float, absolute=float, fourth=float, lead_squared=float)
"""Of one contender's errors. The lead is by how much its squared error exceeds that of the model under test."""
_MOMENTS = layout(count=float, mean=float, scatter=float)
_MISSES = 10


class Trace:
    """An even selection of all the points added, and all the latest."""

    def __init__(self, size: int) -> None:
        self.thinned = self.latest = np.empty(0, POINT)
        self._size = size
        self._stride = 1
        self._count = 0

    def add(self, points: Structs) -> None:
        self.thinned = joined([self.thinned, points[-self._count % self._stride :: self._stride].copy()])
        self.latest = joined([self.latest, points[-self._size :]])[-self._size :].copy()
        self._count += len(points)
        while len(self.thinned) > self._size:
            self.thinned, self._stride = self.thinned[::2].copy(), 2 * self._stride


class Errors:
    """Every contender is scored on the same labels: those for which all of them had served a value."""

    def __init__(self, contenders: Sequence[str], bins: int) -> None:
        self.contenders = list(contenders)
        """The model under test comes first."""
        self.bin_rows = 1
        self.bins = np.zeros((bins, len(contenders)), _SUMS)
        """For each stretch of `bin_rows` rows."""

    def add(self, points: Structs, served: Floats) -> None:
        """`served` has a column for each contender."""
        while points["row"].max() >= self.bin_rows * len(self.bins):
            sums = self.bins.view(np.float64)
            sums[: len(sums) // 2], sums[len(sums) // 2 :] = sums[::2] + sums[1::2], 0
            self.bin_rows *= 2
        _add(self.bins, self.bin_rows, points, served)

    @property
    def scored(self) -> int:
        return int(self.bins["count"][:, 0].sum())

    @property
    def late(self) -> Structs:
        """The bins of the second half of the labels, by when the models have warmed up."""
        late: Structs = self.bins[np.cumsum(self.bins["count"][:, 0]) > self.scored / 2]
        return late

    @property
    def rmse(self) -> dict[str, float]:
        return self._means(self.bins, "squared", 0.5)

    @property
    def late_rmse(self) -> dict[str, float]:
        return self._means(self.late, "squared", 0.5)

    @property
    def mae(self) -> dict[str, float]:
        return self._means(self.bins, "absolute", 1)

    def beats(self, rival: str) -> bool:
        """Whether the model's lead in the second half is of some use, and large or more than chance explains.

        The test is Diebold and Mariano's, for independent errors.
        """
        own, theirs = (self.late_rmse[name] for name in (self.contenders[0], rival))
        sums = self.late[:, self.contenders.index(rival)]
        count, lead = sums["count"].sum(), theirs**2 - own**2
        variance = max(sums["lead_squared"].sum() / count - lead * lead, 0.0)
        return bool(own < 0.8 * theirs or (own < 0.97 * theirs and lead > 2 * math.sqrt(variance / count)))

    @property
    def is_swamped(self) -> bool:
        """Whether a few labels, which nothing foresaw, make up nearly all of the second half's errors."""
        late = self.late[:, [0, -1]]
        count, squared, fourth = (late[name].sum(axis=0) for name in ("count", "squared", "fourth"))
        # How many labels the errors rest on, by Kish's effective sample size. For normal ones it is a third.
        return bool(count[0] >= 8 and (squared**2 < fourth * (1.2 + 0.04 * count)).all())

    def _means(self, bins: Structs, name: str, power: float) -> dict[str, float]:
        means = bins[name].sum(axis=0) / bins["count"].sum(axis=0)
        return dict(zip(self.contenders, (means**power).tolist(), strict=True))


@kernel()
def _add_labels(moments: Structs, points: Structs) -> None:
    """One at a time (Welford, 1962), so that the result does not depend on the batches."""
    own = moments[0]
    for place in range(len(points)):
        shift = points[place].label - own.mean
        own.count += 1.0
        own.mean += shift / own.count
        own.scatter += shift * (points[place].label - own.mean)


@kernel()
def _add(bins: Structs, bin_rows: int, points: Structs, served: Floats) -> None:
    for place in range(len(points)):
        label = points[place].label
        for contender in range(served.shape[1]):
            sums, error = (
                bins[int(points[place].row) // bin_rows, contender],
                served[place, contender] - label,
            )
            sums.count += 1
            sums.squared += error**2
            sums.absolute += abs(error)
            sums.fourth += error**4
            sums.lead_squared += (error**2 - (served[place, 0] - label) ** 2) ** 2


@dataclass
class KeyFindings:
    errors: Errors
    served: Trace
    labels: Trace
    rows: int = 0
    misses: Structs = field(default_factory=lambda: np.empty(0, POINT))
    """The largest errors after warming up, the worst first."""
    drift: float = 0.0
    is_drifting: bool = False

    @property
    def loses(self) -> bool:
        """To holding the last label, or to the running mean, in its second half."""
        own, *_, hold_last, mean = self.errors.late_rmse.values()
        return own >= min(hold_last, mean)


class Findings:
    """Of one target."""

    def __init__(self, contenders: Sequence[str], trace_size: int) -> None:
        """Without a `trace_size`, nothing is kept for charts."""
        self.errors = Errors(contenders, 1024)
        self.keys: dict[str, KeyFindings] = {}
        self.trace_size = trace_size
        self._covered = self._with_interval = 0
        self._labels = np.zeros(1, _MOMENTS)

    def of(self, key: str) -> KeyFindings:
        if key not in self.keys:
            errors = Errors(self.errors.contenders, 64) if key else self.errors
            self.keys[key] = KeyFindings(errors, Trace(self.trace_size), Trace(self.trace_size))
        return self.keys[key]

    @property
    def label_deviation(self) -> float:
        return math.sqrt(self._labels[0]["scatter"] / self._labels[0]["count"])

    @property
    def coverage(self) -> float | None:
        """The share of the labels that lay within the 95% interval."""
        return self._covered / self._with_interval if self._with_interval else None

    def ranked(self) -> list[tuple[str, KeyFindings]]:
        """The keys that lose, then the others, each by their error in the second half; last, those not scored."""

        def rank(found: KeyFindings) -> tuple[int, float]:
            if not found.errors.scored:
                return 2, 0
            return int(not found.loses), -found.errors.late_rmse[found.errors.contenders[0]]

        return sorted(self.keys.items(), key=lambda item: rank(item[1]))

    def score(self, key: str, points: Structs, served: Floats) -> None:
        own, labels = self.of(key), points["label"]
        for errors in {self.errors, own.errors}:
            errors.add(points, served)
        misses = np.abs(points["value"] - labels)
        self._covered += int(np.count_nonzero(misses <= INTERVAL * points["deviation"]))
        self._with_interval += int(np.count_nonzero(np.isfinite(points["deviation"])))
        _add_labels(self._labels, points)
        if self.trace_size:
            own.labels.add(points)
            is_warm = points["quality"] < WARMING_UP
            worst = joined([own.misses, points[is_warm][np.argsort(-misses[is_warm])[:_MISSES]]])
            own.misses = worst[np.argsort(-np.abs(worst["value"] - worst["label"]), kind="stable")[:_MISSES]]
