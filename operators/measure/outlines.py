"""From a mask's coarse contours to outlines on the picture itself, and their sizes.

Each point moves along its normal to the steepest grey. An object that was parted from others is completed as a
circle, if what shows of its outline is one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.frames import Floats, Samples
from streamcell.operators.measure.circles import fit_circle
from streamcell.operators.measure.sampling import View, grey_between, sample_ray
from streamcell.pictures.regions import Region
from streamcell.stream.jit import inner, lean

Doubles = NDArray[np.float64]

OBJECT = np.dtype(
    [
        *(
            (name, np.float64)
            for name in (
                "x",
                "y",
                "diameter",
                "area",
                "width",
                "height",
                "rise",
                "blur",
                "swell",
                "seen",
                "unround",
            )
        ),
        ("is_cut", np.bool_),
        ("is_circle", np.bool_),
        ("start", np.intp),
        ("stop", np.intp),
    ]
)
"""In the pixels in which tools are placed. `area` is what shows of it; `rise` the change of grey into it, `blur` that
change's sigma, `swell` the change from its outline to its middle, `seen` the share of its outline that has an edge,
`unround` that outline's RMS distance from a circle; `start` and `stop` are its points. One that `is_circle` has its
whole size and its centre, even if it is cut."""

SMALLEST = 5.0
"""The diameter, in the frame's pixels, below which nothing is an object."""

MOST_POINTS = 96
_FEWEST_POINTS = 12
_REACH = 4  # samples each way along a normal
_PASSES, _FAR = 3, 1.5  # the latter in samples
_FAINT, _UNCROWDED = 0.4, 0.75  # of an outline's usual slope
_LEAST_ARC = 0.4  # of a cut circle


class Objects(NamedTuple):
    found: NDArray[np.void]
    """Of the type `OBJECT`."""
    points: Doubles

    @classmethod
    def none(cls) -> "Objects":
        return cls(np.empty(0, OBJECT), np.empty((0, 2)))

    def outline(self, index: int) -> Doubles:
        return self.points[self.found["start"][index] : self.found["stop"][index]]


def is_round(found: NDArray[np.void]) -> NDArray[np.bool_]:
    """Noise moves a soft outline further."""
    return np.asarray(found["unround"] < np.maximum(0.5, 0.35 * found["blur"]) + 0.015 * found["diameter"])


def measure_outlines(
    view: View,
    region: Region,
    contours: NDArray[np.int32],
    spans: NDArray[np.intp],
    discs: Doubles,
    first_parted: int,
    pitch: float,
    spacing: int,
) -> Objects:
    """Of those `spans` of the contours, and then of the `discs`. Both are in cells from the region's corner.

    An outline gets a point every `spacing` cells, and `pitch` is the pixels between samples along its normal.
    """
    lengths = np.concatenate([spans[:, 1] - spans[:, 0], (5.7 * discs[:, 2]).astype(np.intp)])
    counts = np.clip(lengths // (2 * spacing) * 2, _FEWEST_POINTS, MOST_POINTS)
    found = np.zeros(len(counts), OBJECT)
    found["stop"] = stops = np.cumsum(counts)
    found["start"] = stops - counts
    points, room = (
        np.empty((counts.sum(), 2)),
        (np.empty((MOST_POINTS, 4)), np.empty((3, MOST_POINTS)), np.empty((MOST_POINTS, 2 * _REACH + 3))),
    )
    _measure(
        view.raster.samples,
        view.gains,
        region,
        view.scales,
        contours,
        spans,
        discs,
        first_parted,
        pitch,
        room,
        found,
        points,
    )
    return Objects(found, points)


@lean
def _measure(
    samples: Samples,
    gains: Floats,
    region: Region,
    scales: tuple[float, float],
    contours: NDArray[np.int32],
    spans: NDArray[np.intp],
    discs: Doubles,
    first_parted: int,
    pitch: float,
    room: tuple[Doubles, Doubles, Doubles],
    found: Any,
    outlines: Doubles,
) -> None:
    coarse, slopes, rays = room
    for index in range(len(found)):
        own = found[index]
        points, count = outlines[own.start : own.stop], own.stop - own.start
        if index < len(spans):
            own.is_cut = _spread(contours[spans[index, 0] : spans[index, 1]], region, coarse[:count])
        else:
            _spread_around(discs[index - len(spans)], region, coarse[:count])
        # The mask of a small, soft object reaches far beyond its outline, which the first rays then barely meet.
        for _ in range(_PASSES):
            own.rise, variance = _refine(samples, gains, coarse[:count], pitch, rays, slopes, points)
            if not _shrink(coarse[:count], slopes[1], _FAR * pitch):
                break
        weights, is_parted, shown, used = slopes[0, :count], index >= first_parted, 0, 0
        for point in range(count):
            own.is_cut |= _inset(points[point, 0], points[point, 1], region) < 0
        for point in range(count):
            inset, slope = _inset(points[point, 0], points[point, 1], region), weights[point]
            # The border is no part of a circle, and a neighbour's edge pushes this one's in.
            weights[point] = slope > (_UNCROWDED if is_parted else _FAINT) and not (
                own.is_cut and inset < 1 + pitch
            )
            shown, used = shown + (slope > _FAINT), used + (weights[point] > 0)
            for axis in range(2):
                inside = min(
                    max(points[point, axis], region[axis] - 0.5), region[axis] + region[axis + 2] - 0.5
                )
                points[point, axis] = (inside + 0.5) / scales[axis] - 0.5
        own.seen, own.blur = shown / count, math.sqrt(variance / (scales[0] * scales[1]))
        _size(own, points, weights, is_parted, used / count)
        x, y = (own.x + 0.5) * scales[0] - 0.5, (own.y + 0.5) * scales[1] - 0.5
        own.swell = grey_between(samples, gains, x, y) - rays[:count, _REACH + 1].sum() / count
        if own.is_cut and own.is_circle:
            own.is_cut = _inset(x, y, region) < own.diameter / 2 * max(scales[0], scales[1])


@inner
def _shrink(coarse: Doubles, shifts: Doubles, least: float) -> bool:
    """Move the points inwards by their mean shift, if that is at `least` so far."""
    shift = shifts[: len(coarse)].sum() / len(coarse)
    for point in range(len(coarse) * (shift < -least)):
        for axis in range(2):
            coarse[point, axis] += shift * coarse[point, 2 + axis]
    return bool(shift < -least)


@inner
def _inset(x: float, y: float, region: Region) -> float:
    """How far a point lies within the middles of the region's outermost pixels."""
    return min(
        min(x - region[0], region[0] + region[2] - 1 - x), min(y - region[1], region[1] + region[3] - 1 - y)
    )


@inner
def _size(own: Any, points: Doubles, weights: Doubles, is_parted: bool, used: float) -> None:
    (own.x, own.y, area), variance = _polygon(points), own.blur**2
    # Blur draws any closed outline in by pi times its variance.
    own.area = area + math.pi * variance
    own.diameter = 2 * math.sqrt(own.area / math.pi)
    x, y, radius, own.unround = fit_circle(points, weights)
    left = top = np.inf
    right = bottom = -np.inf
    for point in range(len(points)):
        left, right = min(left, points[point, 0]), max(right, points[point, 0])
        top, bottom = min(top, points[point, 1]), max(bottom, points[point, 1])
    own.width, own.height = right - left, bottom - top
    own.is_circle = own.unround < 0.2 + 0.04 * radius and radius < own.diameter
    own.is_circle &= used >= (_LEAST_ARC if own.is_cut and not is_parted else 0.2)
    if own.is_circle and (is_parted or own.is_cut):
        own.x, own.y, own.diameter = x, y, 2 * math.sqrt(radius**2 + variance)
        own.width = own.height = own.diameter


@inner
def _spread_around(disc: Doubles, region: Region, coarse: Doubles) -> None:
    """As `_spread` does, around a circle."""
    turn_x, turn_y = math.cos(2 * math.pi / len(coarse)), -math.sin(2 * math.pi / len(coarse))
    across, down, radius = 1.0, 0.0, 2 * disc[2] + 0.7
    for point in range(len(coarse)):
        coarse[point, 0] = 2 * (region[0] // 2 + disc[0]) + 0.5 + radius * across
        coarse[point, 1] = 2 * (region[1] // 2 + disc[1]) + 0.5 + radius * down
        coarse[point, 2], coarse[point, 3] = across, down
        across, down = across * turn_x - down * turn_y, across * turn_y + down * turn_x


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
        after, share = at + 1 - length, part / count  # below 0 they count from the end
        across = down = 0.0
        for near, weight in ((at, 1 - share), (after, share)):
            near += length * (near < 0)
            ahead, behind = near + reach - length, near - reach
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
    """Fill `points`, and `slopes[0]` with each one's slope over the usual.

    Gives the usual rise and the blur's variance."""
    count, inward = len(coarse), 0.0
    for point in range(count):
        x, y, across, down = (
            coarse[point, 0],
            coarse[point, 1],
            coarse[point, 2] * pitch,
            coarse[point, 3] * pitch,
        )
        sample_ray(
            samples, gains, x - (_REACH + 1) * across, y - (_REACH + 1) * down, across, down, rays[point]
        )
        inward += rays[point, _REACH - 1] - rays[point, _REACH + 2]
    sign, bests, sides, middles = math.copysign(1, inward), 0.0, 0.0, 0.0
    for point in range(count):
        peak, score = 0, 0.0
        for at in range(2, 2 * _REACH + 1):
            # Of two edges, the nearer is likelier its own.
            own = sign * (rays[point, at - 1] - rays[point, at + 1]) * (1 - 0.03 * (at - _REACH - 1) ** 2)
            peak, score = peak + (own > score) * (at - peak), max(own, score)
        best = sign * (rays[point, peak - 1] - rays[point, peak + 1]) if peak else 0.0
        slopes[0, point], slopes[1, point] = best, 0
        if peak:
            before, after = (
                sign * (rays[point, peak - 2] - rays[point, peak]),
                sign * (rays[point, peak] - rays[point, peak + 2]),
            )
            shift = min(max((after - before) / max(4 * best - 2 * before - 2 * after, 1e-3 * best), -1), 1)
            slopes[1, point] = (peak - _REACH - 1 + shift) * pitch
            bests += best
            sides, middles = sides + best * (before + after) / 2, middles + best * best
    usual = middles / max(bests, 1e-30)
    for point in range(count):
        slopes[0, point] /= max(usual, 1e-30)
        for axis in range(2):
            points[point, axis] = (
                coarse[point, axis] + (slopes[0, point] > _FAINT) * slopes[1, point] * coarse[point, 2 + axis]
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
