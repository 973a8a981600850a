"""What the published networks share: inputs and target scaled to [0, 1], and a layer of planes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from streamcell.operators.fuzzy.firing import PARTS, SLOPE, Array, to_table
from streamcell.operators.fuzzy.growth import with_ones
from streamcell.operators.fuzzy.scaling import ROUNDING
from streamcell.operators.fuzzy.sentences import Rule, formula
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked, require

_MARGIN = 0.25  # of its range: an input further out is extrapolating


def least_squares(points: Floats, targets: Floats) -> Floats:
    """Slopes, then the level. Of the planes that fit too few rows exactly, the flattest."""
    centre, level = points.mean(axis=0), targets.mean()
    slopes = np.linalg.lstsq(points - centre, targets - level, rcond=1e-8)[0]
    return np.append(slopes, level - slopes @ centre)


def misses_of(planes: Floats, points: Floats, targets: Floats) -> Floats:
    """[row, plane]"""
    return targets[:, None] - with_ones(points) @ planes.T


def find_ranges(inputs: Floats, labels: Floats) -> Floats:
    """The smallest value, then the width, of each input and then of the target."""
    both = np.column_stack([inputs, labels])
    smallest, width = both.min(axis=0), np.ptp(both, axis=0)
    return np.array([smallest, np.where(width > ROUNDING * np.abs(smallest) + 1e-100, width, 0)])


def to_unit(values: Floats, ranges: Floats) -> Floats:
    scaled: Floats = (values - ranges[0]) / np.where(ranges[1], ranges[1], np.inf)
    return scaled.clip(-1, 2)


class Network(ABC):
    """A subclass supplies the third and fourth layers: the memberships, and how they make one value."""

    def __init__(self, ranges: Floats, planes: Floats) -> None:
        self.ranges = checked(ranges, (2, None), "ranges")
        self.planes = checked(planes, (None, self.ranges.shape[1]), "planes")
        require(len(planes), "planes")
        rules = np.zeros((*planes.shape, PARTS))
        rules[:, :, SLOPE] = planes
        self.table = to_table(rules, np.float64)

    @abstractmethod
    def run(self, points: Floats, weights: Floats) -> tuple[Floats, Array, Array]:
        """Each point's value in [0, 1], strongest rule, and whether any rule fires.

        `weights` [point, rule] is filled unless it has no rows.
        """

    @abstractmethod
    def rule_values(self, point: Floats) -> Floats:
        """What each rule gives there."""

    @abstractmethod
    def rules(self, names: Sequence[Hashable], target: Hashable, shares: Floats) -> list[Rule]: ...

    @property
    def parts(self) -> int:
        return len(self.planes)

    def state(self) -> dict[str, Any]:
        """The arguments of the constructor."""
        return {"ranges": self.ranges, "planes": self.planes}

    def points(self, inputs: Floats) -> Floats:
        return to_unit(inputs, self.ranges[:, :-1])

    def in_units(self, values: Floats) -> Floats:
        scaled: Floats = self.ranges[0, -1] + self.ranges[1, -1] * values
        return scaled

    def answer(self, inputs: Floats) -> tuple[Floats, Array, Array]:
        """Each row's value, its strongest rule, and whether it is extrapolating."""
        values, strongest, fires = self.run(self.points(inputs), np.empty((0, 0)))
        smallest, width = self.ranges[:, :-1]
        is_outside = np.abs(inputs - smallest - width / 2) > (0.5 + _MARGIN) * width + ROUNDING * np.abs(
            smallest
        )
        return self.in_units(np.clip(values, -0.5, 1.5)), strongest, is_outside.any(axis=1) | ~fires

    def read_plane(self, number: int, names: Sequence[Hashable]) -> tuple[dict[Hashable, float], float, str]:
        """A plane in the user's units: its slopes, its intercept and its text."""
        smallest, width = self.ranges[:, :-1]
        slopes = self.ranges[1, -1] * self.planes[number, :-1] / np.where(width, width, np.inf)
        intercept = float(self.in_units(self.planes[number, -1]) - slopes @ smallest)
        centre, spreads = (smallest + width / 2).tolist(), (width / 4).tolist()
        text = formula(names, slopes.tolist(), intercept, centre, spreads, 1e-3 * self.ranges[1, -1])
        return (
            {name: slope for name, slope in zip(names, slopes.tolist(), strict=True) if slope},
            intercept,
            text,
        )
