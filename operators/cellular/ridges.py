"""From a path of cells to the pixels along its ridge.

Each cell gives a vertex, at the top of a parabola across the ridge. From one vertex to the next, the line gets a pixel
for each column that it crosses, or each row if it is steep: grid intersection (Freeman, 1961). Both are worked out a
block of cells at a time, in a table with a column for each cell.
"""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.field import OUTSIDE, Grid
from streamcell.operators.cellular.lines import Canvas, Pixels
from streamcell.operators.cellular.simd import BLOCK, Block, if_greater, load, store_whole
from streamcell.operators.simd import absolute, fma, larger, load_one, smaller, store
from streamcell.pictures.bitmap import FIRST_BIT
from streamcell.stream.jit import inlined, inner

Table = NDArray[np.float32]

PATH_LENGTH = 1 << 13  # the rest of a longer line is left to another walk
LONGEST_STEP = 3  # cells, from one vertex to the next
_PITCH = PATH_LENGTH + 2 * BLOCK
_X, _Y, _OWN, _LEFT, _RIGHT, _UP, _DOWN = range(0, 7 * _PITCH, _PITCH)
TABLE_SIZE = 7 * _PITCH
_START_X, _START_Y, _STEP_X, _STEP_Y, _COUNT = range(0, 5 * _PITCH, _PITCH)
SEGMENTS_SIZE = 5 * _PITCH

_MOST_SHIFT = 0.6  # cells
_BITS = 16  # after the point
_AT_ONCE = 3
"""Pixels that are worked out together, also past a segment's end, so that no branch has to guess its length."""


@inlined
def note_cell(grid: Grid, cell: int, like: int, table: Table, column: int) -> None:
    """A cell's place, with the log-odds around the cell that it is `like`: itself, unless it is outside."""
    flat, stride, at = grid[0], grid[1], np.uint64(column)
    row = np.uint32(cell) // np.uint32(stride)
    table[at + np.uint64(_X)], table[at + np.uint64(_Y)] = cell - np.int64(row) * stride, row
    table[at + np.uint64(_OWN)] = load_one(flat, like)
    table[at + np.uint64(_LEFT)] = load_one(flat, like - 1)
    table[at + np.uint64(_RIGHT)] = load_one(flat, like + 1)
    table[at + np.uint64(_UP)] = load_one(flat, like - stride)
    table[at + np.uint64(_DOWN)] = load_one(flat, like + stride)


@inner
def rasterise(table: Table, cells: int, level: int, canvas: Canvas, segments: Pixels, pixels: Pixels) -> int:
    """Fill `pixels` along so many noted cells, each 2^`level` pixels wide, and give their count."""
    for at in range(0, cells, BLOCK):
        _place_vertices(table, at, np.float32(1 << level), canvas)
    for at in range(0, cells - 1, BLOCK):
        _cut_segments(table, at, segments)
    stride, count = canvas[1], 1
    for at in range(cells - 1):
        x, y = np.int64(load_one(segments, _START_X + at)), np.int64(load_one(segments, _START_Y + at))
        across, down = load_one(segments, _STEP_X + at), load_one(segments, _STEP_Y + at)
        end = count + load_one(segments, _COUNT + at)
        while True:
            for index in range(_AT_ONCE):
                pixels[np.uint64(count + index)] = (y >> _BITS) * stride + (x >> _BITS)
                x, y = x + across, y + down
            count += _AT_ONCE
            if count >= end:
                break
        count = end
    pixels[0] = int(table[_Y]) * stride + int(table[_X])
    pixels[count] = int(table[_Y + cells - 1]) * stride + int(table[_X + cells - 1])
    return count + 1


@inlined
def _place_vertices(table: Table, at: int, scale: np.float32, canvas: Canvas) -> None:
    """In the canvas's columns of bits and rows, where the middle of a pixel lies at halves."""
    own = load(table, _OWN + at)
    left, right = _beside(load(table, _LEFT + at), own), _beside(load(table, _RIGHT + at), own)
    up, down = _beside(load(table, _UP + at), own), _beside(load(table, _DOWN + at), own)
    sideways, upright = left + right, up + down
    curvature = larger(own + own - smaller(sideways, upright), 1.0)
    shift = if_greater(upright, sideways, right - left, down - up) / (curvature + curvature)
    shift = smaller(larger(shift, -_MOST_SHIFT), _MOST_SHIFT)
    across = if_greater(upright, sideways, shift, 0.0)
    x, y = (
        (load(table, _X + at) + across - 0.5) * scale,
        (load(table, _Y + at) + shift - across - 0.5) * scale,
    )
    store(table, _X + at, smaller(larger(x, 0.5), canvas[2] - 0.5) + FIRST_BIT)
    store(table, _Y + at, smaller(larger(y, 0.5), canvas[3] - 0.5))


@inlined
def _beside(neighbour: Block, own: Block) -> Block:
    return if_greater(neighbour, OUTSIDE, neighbour, own)


@inlined
def _cut_segments(table: Table, at: int, segments: Pixels) -> None:
    """Each one's first pixel and the step to the next, in fixed point, and how many there are."""
    x, y = load(table, _X + at), load(table, _Y + at)
    next_x, next_y = load(table, _X + at + 1), load(table, _Y + at + 1)
    across, down = next_x - x, next_y - y
    wide, tall = absolute(across), absolute(down)
    first, run = if_greater(tall, wide, y, x), if_greater(tall, wide, down, across)
    border, share = _rounded(first), (1 << _BITS) / larger(absolute(run), 1e-3)
    lead = if_greater(run, 0.0, border - first, first - border) + 0.5
    across, down = across * share, down * share
    store_whole(segments, _START_X + at, fma(lead, across, x * (1 << _BITS)))
    store_whole(segments, _START_Y + at, fma(lead, down, y * (1 << _BITS)))
    store_whole(segments, _STEP_X + at, across)
    store_whole(segments, _STEP_Y + at, down)
    store_whole(segments, _COUNT + at, absolute(_rounded(if_greater(tall, wide, next_y, next_x)) - border))


@inlined
def _rounded(values: Block) -> Block:
    """A float32 of 2^23 has no room for a fraction."""
    return values + 2.0**23 - 2.0**23
