"""The ground that objects lie on, under uneven light: a polynomial surface, fitted robustly to a grid of samples.

It is started from the middle of the samples and from their upper and lower envelopes, as in baseline correction,
and the fit that most samples agree with is kept.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.cells import grey_at, read_row
from streamcell.operators.cellular.frames import Floats, Samples
from streamcell.operators.measure.sampling import LEAST_STEPS, View
from streamcell.pictures.regions import Region
from streamcell.stream.jit import inner, kernel

Doubles = NDArray[np.float64]

DEGREE = 4
_POWERS = np.array([(across, total - across) for total in range(DEGREE + 1) for across in range(total + 1)])
_PLANE, _QUADRATIC = 3, 6  # terms
_SAMPLES = 800
_BORDER_WEIGHT = 4  # of a sample at the region's border, where ground is likelier
_DIMMEST, _BRIGHTEST = 0.6, 1.1
"""Contrast follows the light, which shows in the ground. But a ground near black says little, and glare adds none."""
_PART, _PART_WHEN_SOFT = 0.3, 0.48
"""Of the contrast, at which an object begins. Less keeps dull parts of it; more keeps soft necks narrow."""
_CLEAR = 4.0  # deviations of the ground


class Ground(NamedTuple):
    coefficients: Doubles
    """By powers of y and of x, which run from -1 to 1 over the region."""
    level: float
    deviation: float
    """Of its texture and noise, in cells of 2x2 pixels."""
    floor: float
    """The least difference from it that counts."""
    contrast: float
    """That of the usual object, where the ground is at its mean `level`."""
    threshold: float
    sign: int
    """1 if most objects are brighter than it, and otherwise -1."""


def find_ground(view: View, region: Region, sign: int, least: float | None, is_soft: bool) -> Ground:
    """`sign` is 1 for bright objects, -1 for dark ones and 0 for either. `least` is the contrast of the faintest."""
    terms, values, weights, columns = _grid(view.raster.samples, view.gains, region)
    # Neighbours are often of one kind, so the smallest of their differences are the ground's own.
    apart = np.sort(np.abs(values[columns:] - values[:-columns]))
    tolerance = max(9 * apart[len(apart) // 7], 2 * view.raster.step, 0.02 * apart[-1], 1e-30)
    fitted, residuals = _fit(terms, values, weights, sign, float(tolerance))
    near, surface = np.sort(np.abs(residuals)), values - residuals
    deviation, level = 1.48 * float(near[near.searchsorted(2 * tolerance) // 2]), float(surface.mean())
    if level > 0:
        residuals /= np.clip(surface / level, _DIMMEST, _BRIGHTEST)
    floor = max(_CLEAR * deviation, LEAST_STEPS * view.raster.step, 1e-4 * abs(level), 1e-30)
    outliers = np.sort(residuals * sign if sign else np.abs(residuals))
    outliers = outliers[outliers.searchsorted(floor) :]
    coefficients = np.zeros((DEGREE + 1, DEGREE + 1))
    coefficients[_POWERS[:, 1], _POWERS[:, 0]] = fitted
    contrast = float(outliers[2 * len(outliers) // 5]) if len(outliers) > 2 else 0.0
    part = _PART_WHEN_SOFT if is_soft else _PART
    if least:
        floor, contrast = part * least, least
    return Ground(
        coefficients,
        level,
        deviation,
        floor,
        contrast,
        part * contrast,
        sign or (1 if residuals.sum() > 0 else -1),
    )


@kernel()
def _grid(samples: Samples, gains: Floats, region: Region) -> tuple[Doubles, Doubles, Doubles, int]:
    """Each term's value at each sample, the samples, their weights, and the grid's columns."""
    left, top, width, height = region
    pitch = max(2.0, math.sqrt(width * height / _SAMPLES))
    columns, rows = max(2, round(width / pitch)), max(2, round(height / pitch))
    terms, values, weights = (
        np.empty((len(_POWERS), rows * columns)),
        np.empty(rows * columns),
        np.ones(rows * columns),
    )
    for index in range(len(values)):
        row, column = divmod(index, columns)
        x, y = column * max(0, width - 2) // (columns - 1), row * max(0, height - 2) // (rows - 1)
        values[index] = 0
        for pixel in range(4):
            values[index] += grey_at(samples, gains, top + y + pixel // 2, left + x + pixel % 2) / 4
        if row in (0, rows - 1) or column in (0, columns - 1):
            weights[index] = _BORDER_WEIGHT
        terms[0, index], terms[1, index], terms[2, index] = (
            1,
            2 * (y + 1) / height - 1,
            2 * (x + 1) / width - 1,
        )
    for term in range(_PLANE, len(_POWERS)):
        total = _POWERS[term].sum()
        lower, factor = (term - total - 1, 2) if _POWERS[term, 0] else (term - total, 1)
        for index in range(len(values)):
            terms[term, index] = terms[lower, index] * terms[factor, index]
    return terms, values, weights, columns


@kernel()
def _fit(
    terms: Doubles, values: Doubles, weights: Doubles, sign: int, tolerance: float
) -> tuple[Doubles, Doubles]:
    """The coefficients and the residuals."""
    used, residuals, best, most = np.empty(len(values)), np.empty(len(values)), np.empty(len(values)), -np.inf
    for side in (0, 1, -1):
        if sign * side < 0:
            continue
        used.fill(1)
        for count in (1, _PLANE, _PLANE, _PLANE, _QUADRATIC, _QUADRATIC, _QUADRATIC, _QUADRATIC):
            _solve(terms[:count], values, used, residuals)
            _weigh(residuals, used, side, tolerance)
        agreed = 0.0
        for index, residual in enumerate(residuals):
            agreed += weights[index] * (1 if abs(residual) < tolerance else -1 if sign * residual < 0 else 0)
        if agreed > most + 0.03 * weights.sum():
            best, residuals, most = residuals, best, agreed
        if agreed > 0.6 * weights.sum():
            break
    for _ in range(3):
        for index, residual in enumerate(best):
            used[index] = max(1e-3, 1 - (residual / (2 * tolerance)) ** 2) ** 2
        fitted = _solve(terms, values, used, best)
    return fitted, best


@inner
def _weigh(residuals: Doubles, used: Doubles, side: int, tolerance: float) -> None:
    """Drop what lies far off on the objects' `side`, or on either. "Far" shrinks as the fit closes in."""
    spread = 0.0
    for index, residual in enumerate(residuals):
        spread += used[index] * abs(residual)
    limit = max(tolerance, (0.5 if side else 1.2) * spread / used.sum())
    for index, residual in enumerate(residuals):
        used[index] = 1.0 if (side * residual if side else abs(residual)) < limit else 1e-6


@kernel(fastmath=True)
def _solve(terms: Doubles, values: Doubles, used: Doubles, residuals: Doubles) -> Doubles:
    """Weighted least squares. A little ridge keeps the surface flat under a large object."""
    count = len(terms)
    normal, moments = np.empty((count, count)), np.empty(count)
    for first in range(count):
        for second in range(first + 2):
            other, total = values if second > first else terms[second], 0.0
            for index in range(len(values)):
                total += used[index] * terms[first, index] * other[index]
            if second > first:
                moments[first] = total
            else:
                normal[first, second] = normal[second, first] = total
        normal[first, first] += normal[0, 0] * (0 if not first else 1e-6 if first < _QUADRATIC else 2e-4)
    fitted: Any = np.linalg.solve(normal, moments)
    for index, value in enumerate(values):
        residuals[index] = value
    for first in range(count):
        for index in range(len(values)):
            residuals[index] -= fitted[first] * terms[first, index]
    return fitted  # type: ignore[no-any-return]


@kernel()
def mark_objects(
    samples: Samples,
    transfer: Floats,
    region: Region,
    ground: Ground,
    sign: int,
    line: Floats,
    mask: NDArray[np.uint8],
) -> None:
    """Set the cells of 2x2 pixels that differ from the ground by more than its threshold.

    They get from 1 to 5: at an outline, that is about how many fifths of a cell they lie within it.
    """
    left, top, width, height = region
    rows, columns = mask.shape
    floor, threshold = np.float32(ground.floor), np.float32(ground.threshold)
    gain, offset = (
        (np.float32(1 / ground.level), np.float32(0)) if ground.level > 0 else (np.float32(0), np.float32(1))
    )
    above, below = np.float32(sign >= 0), -np.float32(sign <= 0)
    places = np.empty(columns, np.float32)
    for column in range(columns):
        places[column] = ((left // 2 + column) * 2 + 1 - left) * 2 / width - 1
    by_x = np.empty(DEGREE + 1, np.float32)
    for row in range(rows):
        read_row(samples, transfer, top // 2 + row, 1, line, len(line) // 3)
        y = ((top // 2 + row) * 2 + 1 - top) * 2 / height - 1
        by_x.fill(0)
        for power in range(DEGREE, -1, -1):
            for index in range(DEGREE + 1):
                by_x[index] = by_x[index] * y + ground.coefficients[power, index]
        a, b, c, d, e = by_x[0], by_x[1], by_x[2], by_x[3], by_x[4]
        greys, out = line[left // 2 :], mask[row]
        for column in range(columns):
            x = places[column]
            surface = a + x * (b + x * (c + x * (d + x * e)))
            lit = min(max(surface * gain + offset, np.float32(_DIMMEST)), np.float32(_BRIGHTEST))
            change = greys[column] - surface
            times = max(above * change, below * change) / max(floor, threshold * lit)
            out[column] = np.int32(
                min(np.float32(4.5) * times - np.float32(3.5), np.float32(5)) if times > 1 else np.float32(0)
            )
