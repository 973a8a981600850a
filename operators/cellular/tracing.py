"""From each cell's log-odds to thin, connected lines, by edge drawing (Topal and Akinlar, 2012).

A walk starts at an anchor, a cell above the threshold that tops its neighbours across a ridge, and goes both ways
to the highest cell ahead. Where they stop at a low threshold, a walk here carries a score, as X-drop sequence
alignment does: the sum of its log-odds less the threshold. It crosses a weak stretch if it can pay for it, is cut
back to its best score unless it meets another line, and is dropped if that score is small.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.field import ANCHOR, FLAGS, MARGIN, OUTSIDE, RIDGE, RIM, TAKEN, UNIT, Field
from streamcell.operators.cellular.lines import (
    Bytes,
    Pixel,
    Point,
    Points,
    draw_line,
    join,
    nearest_drawn,
    sample_segment,
    thin_crossings,
)
from streamcell.operators.cellular.simd import BLOCK, lowest_bit, odd_lanes
from streamcell.operators.jit import inlined, lean
from streamcell.operators.simd import load_one

Cells = NDArray[np.uint32]
Grid = tuple[Field, int, int, int]
"""A marked field laid flat, its stride, and its columns and rows."""

PATH_LENGTH = 1 << 13  # the rest of a longer line is left to another walk
_MIDDLE = PATH_LENGTH // 2
_HEADINGS = 8  # clockwise, from the right
_MOST_LOSS = 7 * UNIT // 2
_LEAST_SCORE = 4 * UNIT
_OFF_RIDGE = 3 * UNIT // 4
"""What a cell that is no ridge costs."""


@lean
def trace(
    marked: Field, columns: int, level: int, threshold: int, path: Cells, points: Points, result: Bytes
) -> None:
    """Draw the lines of a field, whose cells are 2^`level` pixels wide, on the blank `result`."""
    rows, stride, flat = len(marked) - 2, marked.shape[1], marked.reshape(-1)
    grid = flat, stride, columns, rows
    # The path's first places hold each heading's step, with the one before and after at either end.
    steps = path[: _HEADINGS + 2].view(np.int32)
    for heading in range(-1, _HEADINGS + 1):
        steps[heading + 1] = _down(heading) * stride + _right(heading)
    for row_start in range(stride + 1, (rows + 1) * stride, stride):
        for first in range(row_start, row_start + columns, BLOCK):
            anchors = odd_lanes(flat, first)
            while anchors:
                cell, anchors = first + lowest_bit(anchors), anchors & anchors - 1
                if not _is_beside_a_line(flat, stride, cell):
                    _follow(grid, steps, cell, level, threshold, path, points, result)
                    anchors &= odd_lanes(flat, first)
    thin_crossings(result)


@inlined
def _right(heading: int) -> int:
    return int(heading + 1 & 7 < 3) - int(heading + 5 & 7 < 3)


@inlined
def _down(heading: int) -> int:
    return _right(heading - 2)


@inlined
def _at(flat: Field, cell: int) -> int:
    return np.int64(load_one(flat, cell))  # type: ignore[return-value]


@inlined
def _is_beside_a_line(flat: Field, stride: int, cell: int) -> bool:
    flags = _at(flat, cell - 1) | _at(flat, cell + 1)
    flags |= _at(flat, cell - stride - 1) | _at(flat, cell - stride) | _at(flat, cell - stride + 1)
    flags |= _at(flat, cell + stride - 1) | _at(flat, cell + stride) | _at(flat, cell + stride + 1)
    return flags & TAKEN != 0


@inlined
def _follow(
    grid: Grid, steps: Any, cell: int, level: int, threshold: int, path: Cells, points: Points, result: Bytes
) -> None:
    flat, stride, value = grid[0], grid[1], _at(grid[0], cell)
    heading = 2 * _crest(flat, stride, cell)[0]
    if value & RIM and _is_along_the_rim(grid, cell, heading):
        return
    path[_MIDDLE], flat[np.uint64(cell)] = cell, value & ~ANCHOR | TAKEN
    last, ahead, met_ahead = _walk(grid, steps, cell, heading, threshold, path, 1)
    first, behind, met_behind = _walk(grid, steps, cell, heading + 4, threshold, path, -1)
    line = path[first : last + 1]
    if value - threshold + ahead + behind < _LEAST_SCORE:
        _release(flat, line)
        return
    vertex, count = _vertex(flat, stride, line[0]), 1
    points[0], points[1] = vertex[0] * (1 << level), vertex[1] * (1 << level)
    if met_behind and _at(flat, met_behind) == OUTSIDE:
        count = sample_segment(_beyond(stride, line[0], met_behind, vertex), vertex, 1 << level, points, 0)
    for cell in line[1:]:
        before, vertex = vertex, _vertex(flat, stride, cell)
        count = sample_segment(before, vertex, 1 << level, points, count)
    if met_ahead and _at(flat, met_ahead) == OUTSIDE:
        count = sample_segment(
            vertex, _beyond(stride, line[-1], met_ahead, vertex), 1 << level, points, count
        )
    # Another line is looked for before this one's pixels could be taken for it.
    goals = _pixel_of(grid, met_behind, line, level, result), _pixel_of(grid, met_ahead, line, level, result)
    ends = draw_line(points[: 2 * count], result)
    for end, goal, met in ((ends[0], goals[0], met_behind), (ends[1], goals[1], met_ahead)):
        join(end, goal if goal[0] >= 0 else _pixel_of(grid, met, line[:0], level, result), result)


@inlined
def _walk(
    grid: Grid, steps: Any, cell: int, heading: int, threshold: int, path: Cells, way: int
) -> tuple[int, int, int]:
    """Fill `path` from its middle one `way`.

    Gives the last place that is kept, its score, and the cell of a line or of the border that it met, or 0.
    """
    flat, place, kept, score, best = grid[0], _MIDDLE, _MIDDLE, 0, 0
    for _ in range(_MIDDLE - 2 * _HEADINGS):
        left, ahead = cell + load_one(steps, heading), cell + load_one(steps, heading + 1)
        right = cell + load_one(steps, heading + 2)
        # The lowest bits say which way, so that no branch has to guess where a ridge goes.
        to_left, straight, to_right = (
            _at(flat, left) << 2,
            _at(flat, ahead) << 2 | 1,
            _at(flat, right) << 2 | 2,
        )
        highest = max(straight, max(to_left, to_right))
        flags = (to_left | straight | to_right) >> 2
        if flags & (TAKEN | RIM):
            if flags & TAKEN:
                highest = max(_if_taken(straight), max(_if_taken(to_left), _if_taken(to_right)))
                return place, score, cell + load_one(steps, heading + (highest & 3))
            if straight >> 2 == OUTSIDE:
                return place, score, ahead
            turn = heading + (highest & 3)
            if _is_along_the_rim(grid, cell + load_one(steps, turn), turn - 1):
                break
        cell = ahead if highest == straight else left if highest == to_left else right
        heading, value = heading + (highest & 3) - 1 & 7, highest >> 2
        score += value - threshold - _OFF_RIDGE * (value & RIDGE == 0)
        if score < best - _MOST_LOSS:
            break
        place += way
        path[np.uint64(place)], flat[np.uint64(cell)] = cell, value & ~ANCHOR | TAKEN
        kept, best = place if score > best else kept, max(score, best)
    _release(flat, path[kept + 1 : place + 1] if way > 0 else path[place:kept])
    return kept, best, 0


@inlined
def _if_taken(choice: int) -> int:
    return choice if choice >> 2 & TAKEN else 0


@inlined
def _is_along_the_rim(grid: Grid, cell: int, heading: int) -> bool:
    _, stride, columns, rows = grid
    y, x = cell // stride, cell % stride
    return not (MARGIN < y <= rows - MARGIN or _down(heading)) or not (
        MARGIN < x <= columns - MARGIN or _right(heading)
    )


@inlined
def _release(flat: Field, cells: Cells) -> None:
    for cell in cells:
        flat[cell] &= ~TAKEN


@inlined
def _crest(flat: Field, stride: int, cell: int) -> tuple[bool, np.float32]:
    """Whether the ridge is upright, and how far across it lies the top of a parabola, in cells."""
    own = _at(flat, cell) | FLAGS
    left, right = _beside(flat, cell - 1, own), _beside(flat, cell + 1, own)
    up, down = _beside(flat, cell - stride, own), _beside(flat, cell + stride, own)
    is_upright, curvature = left + right < up + down, 2 * own - min(left + right, up + down)
    slope = down - up + is_upright * (right - left - down + up)
    shift = np.float32(slope) / np.float32(2 * max(curvature, 1))
    return is_upright, min(max(shift, np.float32(-0.6)), np.float32(0.6))


@inlined
def _beside(flat: Field, cell: int, own: int) -> int:
    value = _at(flat, cell)
    return own if value == OUTSIDE else value | FLAGS


@inlined
def _vertex(flat: Field, stride: int, cell: int) -> Point:
    """Where the ridge passes a cell, in cells from the frame's corner."""
    is_upright, shift = _crest(flat, stride, cell)
    y, across = np.uint32(cell) // np.uint32(stride), shift * np.float32(is_upright)
    x = cell - np.int64(y) * stride
    return np.float32(x) - np.float32(0.5) + across, np.float32(y) - np.float32(0.5) + (shift - across)


@inlined
def _beyond(stride: int, cell: int, outside: int, vertex: Point) -> Point:
    """A line that reaches the border goes on to the frame's last pixel."""
    across, down = outside % stride - cell % stride, outside // stride - cell // stride
    return vertex[0] + np.float32(across), vertex[1] + np.float32(down)


@inlined
def _pixel_of(grid: Grid, cell: int, undrawn: Cells, level: int, result: Bytes) -> Pixel:
    """Where a drawn line passes a cell, or (-1, -1)."""
    flat, stride = grid[:2]
    if not _at(flat, cell) & TAKEN:
        return -1, -1
    is_own = False
    for place in range(len(undrawn)):
        is_own |= undrawn[place] == np.uint32(cell)
    if is_own:
        return -1, -1
    x, y = _vertex(flat, stride, cell)
    return nearest_drawn(x * (1 << level), y * (1 << level), result)
