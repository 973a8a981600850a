"""From each cell's log-odds to thin, connected lines, by edge drawing (Topal and Akinlar, 2012).

A walk starts at an anchor, a cell above the threshold that tops its neighbours across a ridge, and goes both ways
to the highest cell ahead. Where they stop at a low threshold, a walk here carries a score, as X-drop sequence
alignment does: the sum of its log-odds less the threshold. It crosses a weak stretch if it can pay for it, is cut
back to its best score unless it meets another line, and is dropped if that score is small.
"""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.field import ANCHOR, MARGIN, OUTSIDE, RIDGE, RIM, TAKEN, UNIT, Field, Grid
from streamcell.operators.cellular.lines import (
    NOWHERE,
    Canvas,
    Pixels,
    draw_line,
    join,
    nearest_drawn,
    thin_crossings,
)
from streamcell.operators.cellular.ridges import PATH_LENGTH, Table, note_cell, rasterise
from streamcell.operators.cellular.simd import BLOCK, lowest_bit, odd_lanes
from streamcell.operators.simd import load_one
from streamcell.stream.jit import inlined, inner, lean

Cells = NDArray[np.int32]
Room = tuple[Cells, Table, Pixels, Pixels]
"""For a path, and for the table, the segments and the pixels of `rasterise`."""

_MIDDLE = PATH_LENGTH // 2
_HEADINGS = 8  # clockwise, from the right
_MOST_LOSS = 7 * UNIT // 2
_LEAST_SCORE = 4 * UNIT
_OFF_RIDGE = 3 * UNIT // 4
"""What a cell that is no ridge costs."""


@lean
def trace(grid: Grid, level: int, threshold: int, room: Room, canvas: Canvas) -> None:
    """Draw the lines of a field, whose cells are 2^`level` pixels wide, on a blank canvas."""
    flat, stride, columns, rows = grid
    # The path's first places hold each heading's step, with the one before and after at either end.
    for heading in range(-1, _HEADINGS + 1):
        room[0][heading + 1] = _down(heading) * stride + _right(heading)
    for row_start in range(stride + 1, (rows + 1) * stride, stride):
        for first in range(row_start, row_start + columns, BLOCK):
            anchors = odd_lanes(flat, first)
            while anchors:
                cell, anchors = first + lowest_bit(anchors), anchors & anchors - 1
                if not _is_beside_a_line(flat, stride, cell):
                    _follow(grid, cell, level, threshold, room, canvas)
                    anchors &= odd_lanes(flat, first)
    thin_crossings(canvas)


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
def _follow(grid: Grid, cell: int, level: int, threshold: int, room: Room, canvas: Canvas) -> None:
    path, table, segments, pixels = room
    flat, stride, value = grid[0], grid[1], _at(grid[0], cell)
    heading = 2 * _is_upright(flat, stride, cell)
    if value & RIM and _is_along_the_rim(grid, cell, heading):
        return
    path[_MIDDLE], flat[np.uint64(cell)] = cell, value & ~ANCHOR | TAKEN
    last, ahead, met_ahead = _walk(grid, cell, heading, threshold, path, 1)
    first, behind, met_behind = _walk(grid, cell, heading + 4, threshold, path, -1)
    if value - threshold + ahead + behind < _LEAST_SCORE:
        _release(flat, path, first, last + 1)
        return
    # Another line is looked for before this one's pixels could be taken for it.
    goals = (
        _goal(grid, met_behind, path, first, last + 1, level, canvas),
        _goal(grid, met_ahead, path, first, last + 1, level, canvas),
    )
    # A line that reaches the border goes straight on to the frame's last pixel.
    cells = int(met_behind != 0 and _at(flat, met_behind) == OUTSIDE)
    note_cell(grid, met_behind, _step(path, first), table, 0)
    for place in range(first, last + 1):
        note_cell(grid, _step(path, place), _step(path, place), table, cells)
        cells += 1
    note_cell(grid, met_ahead, _step(path, last), table, cells)
    cells += met_ahead != 0 and _at(flat, met_ahead) == OUTSIDE
    count = rasterise(table, cells, level, canvas, segments, pixels)
    draw_line(pixels, count, canvas)
    for end, goal, met in ((pixels[0], goals[0], met_behind), (pixels[count - 1], goals[1], met_ahead)):
        own = goal if goal != NOWHERE else _goal(grid, met, path, first, first, level, canvas)
        join(int(end), own, canvas)


@inlined
def _step(path: Cells, place: int) -> int:
    return np.int64(load_one(path, place))  # type: ignore[return-value]


@inlined
def _walk(grid: Grid, cell: int, heading: int, threshold: int, path: Cells, way: int) -> tuple[int, int, int]:
    """Fill `path` from its middle one `way`.

    Gives the last place that is kept, its score, and the cell of a line or of the border that it met, or 0.
    """
    flat, place, kept, score, best = grid[0], _MIDDLE, _MIDDLE, 0, 0
    for _ in range(_MIDDLE - 2 * _HEADINGS):
        left, ahead = cell + _step(path, heading), cell + _step(path, heading + 1)
        right = cell + _step(path, heading + 2)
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
                return place, score, cell + _step(path, heading + (highest & 3))
            if straight >> 2 == OUTSIDE:
                return place, score, ahead
            turn = heading + (highest & 3)
            if _is_along_the_rim(grid, cell + _step(path, turn), turn - 1):
                break
        cell = ahead if highest == straight else left if highest == to_left else right
        heading, value = heading + (highest & 3) - 1 & 7, highest >> 2
        score += value - threshold - _OFF_RIDGE * (value & RIDGE == 0)
        if score < best - _MOST_LOSS:
            break
        place += way
        path[np.uint64(place)], flat[np.uint64(cell)] = cell, value & ~ANCHOR | TAKEN
        kept, best = place if score > best else kept, max(score, best)
    _release(flat, path, kept + 1 if way > 0 else place, place + 1 if way > 0 else kept)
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
def _release(flat: Field, path: Cells, start: int, stop: int) -> None:
    for place in range(start, stop):
        flat[np.uint64(_step(path, place))] &= ~TAKEN


@inlined
def _is_upright(flat: Field, stride: int, cell: int) -> bool:
    sideways = _beside(flat, cell, -1) + _beside(flat, cell, 1)
    return sideways < _beside(flat, cell, -stride) + _beside(flat, cell, stride)


@inlined
def _beside(flat: Field, cell: int, step: int) -> int:
    return _at(flat, cell if _at(flat, cell + step) == OUTSIDE else cell + step)


@inner
def _goal(grid: Grid, cell: int, path: Cells, start: int, stop: int, level: int, canvas: Canvas) -> int:
    """The pixel at which a drawn line passes a cell. A part of the path is not drawn yet."""
    if not _at(grid[0], cell) & TAKEN:
        return NOWHERE
    is_undrawn = False
    for place in range(start, stop):
        is_undrawn |= load_one(path, place) == np.int32(cell)
    if is_undrawn:
        return NOWHERE
    size = 1 << level
    return nearest_drawn(cell % grid[1] * size - size // 2, cell // grid[1] * size - size // 2, size, canvas)
