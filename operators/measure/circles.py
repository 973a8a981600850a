"""Circles through points, and the discs that make up a cluster.

A cluster's contour is cut into arcs at its dents. The longest arc gives a circle, which takes every point that lies on
it, and so on until none is left. That needs no neck and no ground between the discs, which blur takes away first.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.measure.splitting import Whole, is_dent
from streamcell.stream.jit import inner, lean

Doubles = NDArray[np.float64]
Mask = NDArray[np.uint8]
Room = tuple[Doubles, Doubles]

_LONGEST_CONTOUR, _MOST_DISCS = 1500, 48  # of a cluster
_ON = 0.9  # cells from a circle
_SHORTEST_ARC = 5  # cells
_LEAST_SHOWN = 0.18  # of a disc's outline
_MOST_LEFT = 0.08  # of a contour, on no circle
_LEAST_APART = 0.42
"""Of the smaller radius, by which its centre lies outside the larger disc. Otherwise it is a bump on that."""
_FREE, _TAKEN, _DENT, _HIDDEN = range(4)


def find_discs(
    points: Whole,
    starts: NDArray[np.intp],
    areas: Doubles,
    is_cluster: NDArray[np.bool_],
    mask: Mask,
) -> Doubles:
    """The x, y and radius of each, in cells. A cluster that they explain is none any more."""
    room = np.empty((2, _LONGEST_CONTOUR)), np.empty((_LONGEST_CONTOUR, 2))
    discs = np.empty((len(points) // (_SHORTEST_ARC) + _MOST_DISCS, 3))
    return discs[: _find_discs(points, starts, areas, is_cluster, mask, room, discs)]


@lean
def _find_discs(
    points: Whole,
    starts: NDArray[np.intp],
    areas: Doubles,
    is_cluster: NDArray[np.bool_],
    mask: Mask,
    room: Room,
    discs: Doubles,
) -> int:
    count = 0
    for index in range(len(is_cluster)):
        contour = points[starts[index] : starts[index + 1]]
        if is_cluster[index] and len(contour) <= _LONGEST_CONTOUR:
            own = discs[count : count + _MOST_DISCS]
            found = _cover(contour, mask, room, own)
            if found and _fill(own[:found], areas[index]):
                is_cluster[index], count = False, count + found
    return count


@inner
def _cover(contour: Whole, mask: Mask, room: Room, discs: Doubles) -> int:
    """How many circles cover the contour, or 0 if none do."""
    (rows, columns), length = mask.shape, len(contour)
    count, is_cut = 0, False
    kinds, weights, chosen = room[0][0, :length], room[0][1], room[1]
    for at in range(length):
        x, y = contour[at, 0], contour[at, 1]
        is_border = min(x, y) == 0 or x + 1 == columns or y + 1 == rows
        # Where the watershed has cut, a contour runs through the mask.
        is_hidden = (
            is_border or min(min(mask[y - 1, x], mask[y + 1, x]), min(mask[y, x - 1], mask[y, x + 1])) > 0
        )
        kinds[at] = _HIDDEN if is_hidden else _DENT if is_dent(contour, at, 3, 0.6) else _FREE
        weights[at], is_cut = 1, is_cut or is_border
    while count < _MOST_DISCS:
        start, size = _longest_arc(kinds)
        if size < _SHORTEST_ARC:
            break
        trim = min(2, size // 8)
        taken = size - 2 * trim
        for at in range(taken):
            place = (start + trim + at) % length
            chosen[at, 0], chosen[at, 1] = contour[place, 0], contour[place, 1]
        x = y = radius = spread = 0.0
        for _ in range(2):
            x, y, radius, spread = fit_circle(chosen[: max(1, taken)], weights[: max(1, taken)])
            taken = 0
            for at in range(length):
                if kinds[at] == _FREE and _is_on(contour[at, 0] - x, contour[at, 1] - y, radius):
                    chosen[taken, 0], chosen[taken, 1], taken = contour[at, 0], contour[at, 1], taken + 1
        is_inside = radius < min(x, y, columns - 1 - x, rows - 1 - y)
        # A contour has about 0.9 cells for each of its length.
        if not (spread < 0.55 and taken >= max(_SHORTEST_ARC, is_inside * _LEAST_SHOWN * 5.7 * radius)):
            return 0
        for at in range(length):
            if kinds[at] == _FREE and _is_on(contour[at, 0] - x, contour[at, 1] - y, radius):
                kinds[at] = _TAKEN
        discs[count, 0], discs[count, 1], discs[count, 2], count = x, y, radius, count + 1
    left = 0
    for at in range(length):
        left += kinds[at] == _FREE
    return count if count > 1 - is_cut and left <= _MOST_LEFT * length else 0


@inner
def _is_on(across: float, down: float, radius: float) -> bool:
    return (radius - _ON) ** 2 < across * across + down * down < (radius + _ON) ** 2


@inner
def _longest_arc(kinds: Doubles) -> tuple[int, int]:
    """Its start and its length."""
    start = size = run = 0
    for at in range(-len(kinds), len(kinds)):
        run = run + 1 if kinds[at] == _FREE else 0
        if size < run <= len(kinds):
            start, size = at + len(kinds) + 1 - run, run
    return start, size


@inner
def _fill(discs: Doubles, area: float) -> bool:
    """Whether they are apart, and leave no room within the contour for one that does not show on it."""
    smallest = np.inf
    for index in range(len(discs)):
        x, y, radius = discs[index, 0], discs[index, 1], discs[index, 2]
        area, smallest = area - math.pi * radius * radius, min(smallest, radius)
        for other in range(index):
            least = max(radius, discs[other, 2]) + _LEAST_APART * min(radius, discs[other, 2])
            if (x - discs[other, 0]) ** 2 + (y - discs[other, 1]) ** 2 < least * least:
                return False
    return area < 0.6 * math.pi * smallest * smallest


@inner
def fit_circle(points: Doubles, weights: Doubles) -> tuple[float, float, float, float]:
    """The centre, the radius and the RMS distance, by Kasa's least squares, reweighted so that strays count less."""
    x = y = radius = 0.0
    spread, left, top = np.inf, points[0, 0], points[0, 1]
    for _ in range(3):
        scale = 1 / (2 * spread + 0.05)
        total = su = sv = suu = suv = svv = sz = suz = svz = 0.0
        for at in range(len(points)):
            u, v = points[at, 0] - left, points[at, 1] - top
            miss = (math.sqrt((u - x) ** 2 + (v - y) ** 2) - radius) * scale
            weight, z = weights[at] / (1 + (miss * miss) * (miss * miss)), u * u + v * v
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
        spread = count = 0.0
        for at in range(len(points)):
            miss = math.sqrt((points[at, 0] - left - x) ** 2 + (points[at, 1] - top - y) ** 2) - radius
            spread, count = spread + weights[at] * abs(miss), count + weights[at]
        spread *= 1.25 / count
    return left + x, top + y, radius, spread
