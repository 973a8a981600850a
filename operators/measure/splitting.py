"""Tells touching objects apart, by a watershed of their distance transform.

Cells are flooded from the deepest outwards. Two basins stay apart if the neck between them is clearly narrower than
the smaller one, which is the usual test of a maximum's dynamic (Grimaud, 1992) taken relative to its height.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.measure.sampling import allocating
from streamcell.stream.jit import inlined, inner, kernel, lean

Whole = NDArray[np.int32]

BORDER = 2
"""Empty cells that a mask needs around it."""
_CELL, _DIAGONAL, _KNIGHT = 5, 7, 11  # Borgefors's chamfer distances
_NECK = 0.92
_SLACK = 1.5  # what the grid alone can take from a neck
_DENT = 1.0  # cells


@kernel()
def shapes(
    points: Whole, starts: NDArray[np.intp], parents: NDArray[np.intp]
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """Each contour's area, negative for a hole; whether it has a dent; and whether it is a pocket of ground.

    A hole may be an object's own, such as a bubble's bright middle. Ground between objects that touch is not round,
    and lies nearest to one of the dents between them. OpenCV gives an outline anticlockwise, and before its holes.
    """
    count = len(parents)
    areas, dents, pockets = np.zeros(count), np.zeros(count, np.bool_), np.zeros(count, np.bool_)
    for index in range(count):
        own = points[starts[index] : starts[index + 1]]
        for at in range(len(own)):
            areas[index] += (own[at, 0] * own[at - 1, 1] - own[at - 1, 0] * own[at, 1]) / 2
        reach = 2
        while areas[index] > 0 and 5 * reach <= len(own) and not dents[index]:
            for at in range(0, len(own), max(1, reach // 4)):
                dents[index] |= is_dent(own, at, reach, _DENT)
            reach *= 2
    for index, parent in enumerate(parents):
        if parent >= 0 and dents[parent]:
            pockets[index] = _is_pocket(
                points[starts[index] : starts[index + 1]], points[starts[parent] : starts[parent + 1]]
            )
    return areas, dents, pockets


@inlined
def is_dent(contour: Whole, at: int, reach: int, depth: float) -> bool:
    before, after = at - reach, at + reach - len(contour)  # below 0 they count from the end
    across, down = contour[after, 0] - contour[before, 0], contour[after, 1] - contour[before, 1]
    inward = (contour[at, 0] - contour[before, 0]) * down - (contour[at, 1] - contour[before, 1]) * across
    return bool(inward > 0 and inward * inward > depth * depth * (across * across + down * down))


@inner
def _is_pocket(hole: Whole, outline: Whole) -> bool:
    x = y = radius = square = 0.0
    for at in range(len(hole)):
        x, y = x + hole[at, 0] / len(hole), y + hole[at, 1] / len(hole)
    for at in range(len(hole)):
        distance = (hole[at, 0] - x) ** 2 + (hole[at, 1] - y) ** 2
        radius, square = radius + math.sqrt(distance) / len(hole), square + distance / len(hole)
    if radius > 3 and square - radius * radius < 0.09 + (0.06 * radius) ** 2:
        return False
    nearest, least = 0, np.inf
    for at in range(len(outline)):
        distance = (outline[at, 0] - x) ** 2 + (outline[at, 1] - y) ** 2
        if distance < least:
            nearest, least = at, distance
    return len(outline) > 4 and is_dent(outline, nearest, 4, 0.7)


def cut_necks(
    mask: NDArray[np.uint8], cells: NDArray[np.intp], depth: NDArray[np.uint16], basin: Whole
) -> None:
    """Clear a line across each neck. `cells` are the mask's in reading order, `depth` is zero and stays so."""
    _chamfer(mask.ravel(), cells, mask.shape[1], depth)
    cut_basins(mask, cells, depth, basin, _NECK, _SLACK)


@kernel()
def cut_basins(
    mask: NDArray[np.uint8],
    cells: NDArray[np.intp],
    depth: NDArray[np.uint16],
    basin: Whole,
    share: float,
    slack: float,
) -> None:
    """Label each `basin`, and clear a line between two whose pass is `slack` below a `share` of the shallower."""
    stride, flat = mask.shape[1], mask.reshape(-1)
    order = _deepest_first(cells, depth)
    around = (-1, 1, -stride, stride, -stride - 1, -stride + 1, stride - 1, stride + 1)
    parents, peaks, count = np.empty(len(cells), np.int32), np.empty(len(cells), np.int32), 0
    for cell in cells:
        basin[cell] = -1
    for cell in order:
        own, highest = -1, 0
        for step in around:
            near = np.uint64(cell + step)
            if not depth[near] or basin[near] < 0:
                continue
            other = own if basin[near] == own else _root(parents, basin[near])
            if own >= 0 and other != own:
                lower, higher = (own, other) if peaks[own] < peaks[other] else (other, own)
                if depth[cell] + slack > share * peaks[lower]:
                    parents[lower] = own = other = higher
            if depth[near] > highest:
                own, highest = other, depth[near]
        if own < 0:
            own = parents[count] = count
            peaks[count], count = depth[cell], count + 1
        basin[cell] = own
    for cell in cells:
        basin[cell] = _root(parents, basin[cell])
    for cell in cells:
        for step in (-1, -stride - 1, -stride, -stride + 1):
            near = np.uint64(cell + step)
            if depth[near] and basin[near] != basin[cell]:
                flat[cell] = 0
    for cell in cells:
        depth[cell] = 0


@lean
def _chamfer(
    mask: NDArray[np.uint8], cells: NDArray[np.intp], stride: int, depth: NDArray[np.uint16]
) -> None:
    for way in (-1, 1):
        row = way * stride
        for cell in cells[::-way]:
            straight = min(depth[cell + way], depth[cell + row])
            diagonal = min(depth[cell + row - 1], depth[cell + row + 1])
            knight = min(
                depth[cell + row - 2],
                depth[cell + row + 2],
                depth[cell + 2 * row - 1],
                depth[cell + 2 * row + 1],
            )
            least, outside = np.int64(depth[cell]) if way > 0 else 65535, np.int64(mask[cell]) - _CELL
            for other, step in ((straight, _CELL), (diagonal, _DIAGONAL), (knight, _KNIGHT)):
                least = min(least, step + (np.int64(other) if other else outside))
            depth[cell] = least


@allocating
def _deepest_first(cells: NDArray[np.intp], depth: NDArray[np.uint16]) -> NDArray[np.intp]:
    """A counting sort."""
    deepest = 0
    for cell in cells:
        deepest = max(deepest, depth[cell])
    places, order = np.zeros(deepest + 2, np.intp), np.empty_like(cells)
    for cell in cells:
        places[deepest - depth[cell] + 1] += 1
    places = np.cumsum(places)
    for cell in cells:
        order[places[deepest - depth[cell]]] = cell
        places[deepest - depth[cell]] += 1
    return order


@inlined
def _root(parents: Whole, basin: int) -> int:
    while parents[basin] != basin:
        parents[basin] = parents[parents[basin]]
        basin = parents[basin]
    return basin
