"""NET2: planes clustered by their error, a symmetric membership on each, and fuzzy OR.

    value(x) = max_l  c_l mu((a_l . x + b_l - c_l) / eps),   where c_l is the mean target of cluster l

With one cluster the network is a perceptron, and the value is its plane.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from streamcell.operators.fuzzy.firing import FIRST, PLANE, WIDTH, Array, measure
from streamcell.operators.fuzzy.published.layers import (
    Network,
    find_ranges,
    least_squares,
    misses_of,
    to_unit,
)
from streamcell.operators.fuzzy.sentences import Rule, rounded, sentence
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked, require
from streamcell.stream.jit import lean

MEMBERSHIPS = ("gaussian", "triangle", "rectangle")
_GAUSSIAN, _TRIANGLE, _RECTANGLE = range(3)
_FIRES = 0.01  # the least membership that counts


def cluster_by_error(points: Floats, targets: Floats, eps: float) -> list[tuple[Floats, Array]]:
    """Planes, each with the rows that it fits within `eps`. Every row has one."""
    clusters, waiting = [], [np.arange(len(targets))]
    while waiting:
        rows = waiting.pop()
        plane = least_squares(points[rows], targets[rows])
        misses = misses_of(plane[None], points[rows], targets[rows])[:, 0]
        is_close = (np.abs(misses) <= eps) | (len(rows) == 1)
        if is_close.any():
            clusters.append((plane, rows[is_close]))
        if not is_close.all():
            bands = _bands(misses, ~is_close, fewest=len(plane) + 1)
            waiting += [rows[band] for band in bands]
    return clusters


def _bands(misses: Floats, is_left: Array, fewest: int) -> list[Array]:
    """The rows left in each of (rows / 10) intervals of the error. Thin intervals are merged."""
    order = np.flatnonzero(is_left)[np.argsort(misses[is_left], kind="stable")]
    edges = np.linspace(misses.min(), misses.max(), max(len(misses) // 10, 1) + 1)[1:-1]
    cuts = [0]
    for cut in np.searchsorted(misses[order], edges).tolist():
        if cut - cuts[-1] >= fewest and len(order) - cut >= fewest:
            cuts.append(cut)
    if len(cuts) == 1 and is_left.all():  # nothing was gained, so narrow the interval
        cuts.append(len(order) // 2)
    return np.split(order, cuts[1:])


class Net2(Network):
    def __init__(self, ranges: Floats, planes: Floats, peaks: Floats, eps: float, membership: str) -> None:
        super().__init__(ranges, planes)
        require(eps > 0 and membership in MEMBERSHIPS, "memberships")
        self.peaks, self.eps, self.membership = (
            checked(peaks, (len(planes),), "peaks"),
            float(eps),
            membership,
        )

    @classmethod
    def fit(cls, inputs: Floats, labels: Floats, eps: float, membership: str) -> "Net2":
        ranges = find_ranges(inputs, labels)
        targets = to_unit(labels, ranges[:, -1])
        clusters = cluster_by_error(to_unit(inputs, ranges[:, :-1]), targets, eps)
        peaks = np.array([targets[rows].mean() for _, rows in clusters])
        return cls(ranges, np.array([plane for plane, _ in clusters]), peaks, eps, membership)

    def state(self) -> dict[str, Any]:
        return super().state() | {"peaks": self.peaks, "eps": self.eps, "membership": self.membership}

    def run(self, points: Floats, weights: Floats) -> tuple[Floats, Array, Array]:
        found = np.zeros((3, len(points)))
        fired = np.empty((1, len(self.table), 3, WIDTH))
        _run(self.table, self.peaks, self.eps, MEMBERSHIPS.index(self.membership), points, fired, found)
        strongest = found[1].astype(np.intp)
        if len(weights):
            weights[np.arange(len(points)), strongest] = 1
        return found[0], strongest, (found[2] >= _FIRES) | (self.parts == 1)

    def rule_values(self, point: Floats) -> Floats:
        """Only the winner counts, and it gives its peak times its membership."""
        return np.full(self.parts, self.run(point[None], np.empty((0, 0)))[0][0])

    def rules(self, names: Sequence[Hashable], target: Hashable, shares: Floats) -> list[Rule]:
        found, band = [], self.eps * self.ranges[1, -1]
        for number, peak in enumerate(self.in_units(self.peaks).tolist()):
            slopes, intercept, plane = self.read_plane(number, names)
            value = rounded(peak, band / 100)
            premise = f"{plane} is within {band:.3g} of {value}"
            text = (
                sentence([premise], target, value, False)
                if self.parts > 1
                else sentence([], target, plane, True)
            )
            found.append(Rule(number, (), slopes, intercept, float(shares[number]), text))
        return found


@lean
def _run(
    table: Array, peaks: Floats, eps: float, shape: int, points: Floats, fired: Array, found: Floats
) -> None:
    """Writes each point's value, its winning cluster, and that one's membership."""
    for row in range(len(points)):
        measure(table, points, row, fired, FIRST)
        nearest = math.inf
        for cluster in range(len(peaks)):
            away = abs(fired[0, cluster // WIDTH, PLANE, cluster % WIDTH] - peaks[cluster]) / eps
            if shape == _GAUSSIAN:
                membership = math.exp(-0.5 * away * away) if away < 10 else 0.0
            else:
                membership = 0.0 if away > 1 else 1 - away if shape == _TRIANGLE else 1.0
            value = peaks[cluster] * membership
            if value > found[0, row] or (found[0, row] == 0 and away < nearest):
                found[0, row], found[1, row], found[2, row], nearest = value, cluster, membership, away
        if len(peaks) == 1:
            found[0, row] = fired[0, 0, PLANE, 0]
