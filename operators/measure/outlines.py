"""From a mask's coarse contours to outlines on the picture itself, and their sizes.

Each point moves along its normal to the steepest grey. An object that was parted from others is completed as a
circle, if what shows of its outline is one.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.frames import Floats, Samples
from streamcell.operators.jit import inner, kernel
from streamcell.operators.measure.sampling import grey_between
from streamcell.pictures.regions import Region

Doubles = NDArray[np.float64]

OBJECT = np.dtype(
    [
        *(
            (name, np.float64)
            for name in ("x", "y", "diameter", "area", "width", "height", "rise", "seen", "unround")
        ),
        ("is_cut", np.bool_),
        ("start", np.intp),
        ("stop", np.intp),
    ]
)
"""In the pixels in which tools are placed. `area` is what shows of it; `rise` the change of grey into it, `seen` the
share of its outline that has an edge, `unround` that outline's RMS distance from a circle; `start` and `stop` are
its points."""

MOST_POINTS = 96
_FEWEST_POINTS = 12
_REACH = 4  # samples each way along a normal
_FAINT = 0.4  # of an outline's usual slope


def is_round(found: NDArray[np.void]) -> NDArray[np.bool_]:
    return np.asarray(found["unround"] < 0.5 + 0.015 * found["diameter"])


@kernel()
def measure_outlines(
    samples: Samples,
    gains: Floats,
    contours: NDArray[np.int32],
    starts: NDArray[np.intp],
    is_parted: NDArray[np.bool_],
    region: Region,
    scales: tuple[float, float],
    pitch: float,
    spacing: int,
) -> tuple[NDArray[np.void], Doubles]:
    """`contours` are in cells from the region's corner.

    An outline gets a point every `spacing` cells, and `pitch` is the pixels between samples along its normal.
    """
    found: Any = np.zeros(len(starts) - 1, OBJECT)
    outlines, total = np.empty((len(contours) + _FEWEST_POINTS * len(found), 2)), 0
    coarse, slopes, rays = (
        np.empty((MOST_POINTS, 4)),
        np.empty((3, MOST_POINTS)),
        np.empty((MOST_POINTS, 2 * _REACH + 3)),
    )
    for index, own in enumerate(found):
        contour = contours[starts[index] : starts[index + 1]]
        count = min(max(len(contour) // (2 * spacing) * 2, _FEWEST_POINTS), MOST_POINTS)
        own.start, own.stop, total = total, total + count, total + count
        points, weights = outlines[own.start : own.stop], slopes[0, :count]
        own.is_cut = _spread(contour, region, coarse[:count])
        own.rise, variance = _refine(samples, gains, coarse[:count], pitch, rays, slopes, points)
        for point in range(count):
            own.is_cut |= not (region[0] <= points[point, 0] <= region[0] + region[2] - 1)
            own.is_cut |= not (region[1] <= points[point, 1] <= region[1] + region[3] - 1)
            for axis in range(2):
                points[point, axis] = (points[point, axis] + 0.5) / scales[axis] - 0.5
        own.seen = weights.mean()
        # Blur draws any closed outline in by pi times its variance.
        shrinkage = math.pi * variance / (scales[0] * scales[1])
        own.x, own.y, area = _polygon(points)
        own.area = area + shrinkage
        x, y, radius, own.unround = fit_circle(points, weights)
        own.diameter = 2 * math.sqrt(own.area / math.pi)
        own.width, own.height = np.ptp(points[:, 0]), np.ptp(points[:, 1])
        if (
            is_parted[index]
            and own.seen >= 0.3
            and own.unround < 0.2 + 0.04 * radius
            and radius < own.diameter
        ):
            own.x, own.y, own.diameter = x, y, 2 * math.sqrt(radius**2 + shrinkage / math.pi)
            own.width = own.height = own.diameter
    return found, outlines[:total]


@inner
def _spread(contour: NDArray[np.int32], region: Region, coarse: Doubles) -> bool:
    """Points at even steps along a contour, as x, y and an outward normal. Gives whether it touches the border."""
    left, top, width, height = region
    count, length = len(coarse), len(contour)
    last_column, last_row, is_cut = (
        (left + width - 1) // 2 - left // 2,
        (top + height - 1) // 2 - top // 2,
        False,
    )
    for at in range(length):
        is_cut |= (
            min(contour[at, 0], contour[at, 1]) == 0
            or contour[at, 0] == last_column
            or contour[at, 1] == last_row
        )
    reach = max(1, min(3, length // 8))
    for point in range(count):
        at, part = divmod(point * length, count)
        after, share = (at + 1) % length, part / count
        across = down = 0.0
        for near, weight in ((at, 1 - share), (after, share)):
            ahead, behind = (near + reach) % length, (near - reach) % length
            across += weight * (contour[behind, 1] - contour[ahead, 1])
            down += weight * (contour[ahead, 0] - contour[behind, 0])
        size = math.sqrt(across * across + down * down) + 1e-9
        coarse[point, 2], coarse[point, 3] = across / size, down / size
        for axis, corner in enumerate((left // 2, top // 2)):
            cell = corner + contour[at, axis] + share * (contour[after, axis] - contour[at, axis])
            coarse[point, axis] = 2 * cell + 0.5 + 0.7 * coarse[point, 2 + axis]
    return is_cut


@inner
def _refine(
    samples: Samples,
    gains: Floats,
    coarse: Doubles,
    pitch: float,
    rays: Doubles,
    slopes: Doubles,
    points: Doubles,
) -> tuple[float, float]:
    """Fill `points`, and `slopes[0]` with 1 where there is an edge. Gives the usual rise and the blur's variance."""
    count, inward = len(coarse), 0.0
    for point in range(count):
        x, y, across, down = (
            coarse[point, 0],
            coarse[point, 1],
            coarse[point, 2] * pitch,
            coarse[point, 3] * pitch,
        )
        for at in range(rays.shape[1]):
            rays[point, at] = grey_between(
                samples, gains, x + (at - _REACH - 1) * across, y + (at - _REACH - 1) * down
            )
        inward += rays[point, _REACH - 1] - rays[point, _REACH + 2]
    sign, sides, middles = math.copysign(1, inward), 0.0, 0.0
    for point in range(count):
        best, peak, score = 0.0, 0, 0.0
        for at in range(2, 2 * _REACH + 1):
            slope = sign * (rays[point, at - 1] - rays[point, at + 1])
            # Of two edges, the nearer is likelier its own.
            if slope * (1 - 0.03 * (at - _REACH - 1) ** 2) > score:
                best, peak, score = slope, at, slope * (1 - 0.03 * (at - _REACH - 1) ** 2)
        slopes[0, point], slopes[1, point] = best, 0
        if peak:
            before, after = (
                sign * (rays[point, peak - 2] - rays[point, peak]),
                sign * (rays[point, peak] - rays[point, peak + 2]),
            )
            shift = min(max((after - before) / max(4 * best - 2 * before - 2 * after, 1e-3 * best), -1), 1)
            slopes[1, point] = (peak - _REACH - 1 + shift) * pitch
            sides, middles = sides + best * (before + after) / 2, middles + best * best
    usual = middles / max(slopes[0, :count].sum(), 1e-30)
    for point in range(count):
        slopes[0, point] = slopes[0, point] > _FAINT * usual
        for axis in range(2):
            points[point, axis] = (
                coarse[point, axis] + slopes[0, point] * slopes[1, point] * coarse[point, 2 + axis]
            )
    # The slope's width across the edge, less what taking differences added to it.
    width = -0.5 / math.log(min(max(sides / max(middles, 1e-30), 0.05), 0.9))
    return sign * usual * math.sqrt(math.pi * width / 2), pitch**2 * max(0.0, width - 0.4)


@inner
def _polygon(points: Doubles) -> tuple[float, float, float]:
    """The centroid and the area. Chords cut a curve short, and those of every other point four times as much."""
    area = wider = x = y = 0.0
    left, top = points[0, 0], points[0, 1]
    for at in range(len(points)):
        across, down = points[at, 0] - left, points[at, 1] - top
        part = across * (points[at - 1, 1] - top) - (points[at - 1, 0] - left) * down
        wider += across * (points[at - 2, 1] - top) - (points[at - 2, 0] - left) * down
        area += part
        x, y = x + part * (across + points[at - 1, 0] - left), y + part * (down + points[at - 1, 1] - top)
    if area <= 0:
        return left, top, 0.0
    return left + x / (3 * area), top + y / (3 * area), max(0.0, area + (area - wider / 2) / 3) / 2


@inner
def fit_circle(points: Doubles, weights: Doubles) -> tuple[float, float, float, float]:
    """The centre, the radius and the RMS distance, by Kasa's least squares, reweighted so that strays count less."""
    x = y = radius = 0.0
    spread, left, top = np.inf, points[0, 0], points[0, 1]
    for _ in range(3):
        total = su = sv = suu = suv = svv = sz = suz = svz = 0.0
        for at in range(len(points)):
            u, v = points[at, 0] - left, points[at, 1] - top
            miss = math.sqrt((u - x) ** 2 + (v - y) ** 2) - radius
            weight, z = weights[at] / (1 + (miss / (2 * spread + 0.05)) ** 4), u * u + v * v
            total, su, sv, sz = total + weight, su + weight * u, sv + weight * v, sz + weight * z
            suu, suv, svv = suu + weight * u * u, suv + weight * u * v, svv + weight * v * v
            suz, svz = suz + weight * u * z, svz + weight * v * z
        suu, suv, svv = suu - su * su / total, suv - su * sv / total, svv - sv * sv / total
        suz, svz = suz - su * sz / total, svz - sv * sz / total
        if not (total > 3 and suu * svv - suv * suv > 1e-9):
            return left, top, 0.0, np.inf
        x = (suz * svv - svz * suv) / (suu * svv - suv * suv) / 2
        y = (svz * suu - suz * suv) / (suu * svv - suv * suv) / 2
        radius = math.sqrt(max(0.0, (sz - 2 * x * su - 2 * y * sv) / total + x * x + y * y))
        spread = 0.0
        for at in range(len(points)):
            miss = math.sqrt((points[at, 0] - left - x) ** 2 + (points[at, 1] - top - y) ** 2) - radius
            spread += weights[at] * abs(miss)
        spread *= 1.25 / weights.sum()
    return left + x, top + y, radius, spread
