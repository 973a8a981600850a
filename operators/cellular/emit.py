"""From log-odds at half size to the frame's own pixels: their strength, or their one-pixel ridges.

A pixel is the bilinear interpolation of the four cells nearest to it. It is a ridge if it is a maximum along
the axis in which the field falls off faster. Ties go to the first pixel, so ridges are never two thick.
"""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import (
    BLOCK,
    Block,
    any_greater,
    filled,
    if_greater,
    interleave,
    load,
    prefetch,
    store_bytes,
)
from streamcell.operators.jit import inlined, inner
from streamcell.operators.simd import absolute, fma, larger, smaller, store

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Pair = tuple[Block, Block]

FLANK = 0.25
"""A crest that curves less than this share of its climb is a wrinkle on the side of another ridge."""
MARGIN = 4
"""A ridge that runs along the frame this close to it is the picture's own border, not an edge."""


@inner
def emit(
    scratch: Floats,
    rows: tuple[int, int, int],
    row: int,
    log_odds: float,
    floors: int,
    is_first: bool,
    result: Bytes,
) -> None:
    """Fill the two rows of `result` under one row of cells. `floors` is room for a value per column."""
    height, width = result.shape
    cells = (width + 1) // 2
    threshold = np.float32(16 * log_odds)  # interpolation leaves out its division by 16
    if is_first:
        for column in range(2 * cells):
            scratch[floors + column // 2 + column % 2 * cells] = _floor(threshold, column, width)
    top_floor, bottom_floor = _floor(threshold, 2 * row, height), _floor(threshold, 2 * row + 1, height)
    top_row, bottom_row = result[2 * row], result[min(2 * row + 1, height - 1)]
    for cell in range(0, cells, BLOCK):
        above, centre, below = rows[0] + cell, rows[1] + cell, rows[2] + cell
        prefetch(top_row, 2 * (cell + width))
        prefetch(bottom_row, 2 * (cell + width))
        up, own, down = load(scratch, above), load(scratch, centre), load(scratch, below)
        left, right = load(scratch, centre - 1), load(scratch, centre + 1)
        if np.isnan(log_odds):
            top = _strengths(_between(scratch, centre, above))
            bottom = _strengths(_between(scratch, centre, below))
        elif any_greater(larger(larger(larger(up, down), larger(left, right)), own), log_odds):
            sideways, upright = left + right, up + down
            slope = absolute(if_greater(sideways, upright, left - right, up - down))
            flank = fma(slope, FLANK, smaller(sideways, upright))
            veto = if_greater(flank, own + own, np.inf, 0.0)
            column_floors = load(scratch, floors + cell) + veto, load(scratch, floors + cells + cell) + veto
            top = _peak(_between(scratch, centre, above), *column_floors)
            bottom = _peak(_between(scratch, centre, below), *column_floors)
            even = _peak(_beside(scratch, rows, cell, -1), veto + top_floor, veto + bottom_floor)
            odd = _peak(_beside(scratch, rows, cell, 1), veto + top_floor, veto + bottom_floor)
            top = (
                if_greater(sideways, upright, even[0], top[0]),
                if_greater(sideways, upright, odd[0], top[1]),
            )
            bottom = (
                if_greater(sideways, upright, even[1], bottom[0]),
                if_greater(sideways, upright, odd[1], bottom[1]),
            )
        else:
            nothing = filled(0.0), filled(0.0)
            _write(bottom_row, 2 * cell, nothing, scratch)
            _write(top_row, 2 * cell, nothing, scratch)
            continue
        _write(bottom_row, 2 * cell, bottom, scratch)  # first, since an odd height gives both the same row
        _write(top_row, 2 * cell, top, scratch)


@inlined
def _floor(threshold: np.float32, place: int, size: int) -> np.float32:
    return threshold if MARGIN <= place < size - MARGIN else np.float32(np.inf)


@inlined
def _between(scratch: Floats, near: int, far: int) -> tuple[Block, Block, Block]:
    """The cells to the left, here and to the right, each taken a quarter of the way to another row."""
    return (
        fma(load(scratch, near - 1), 3.0, load(scratch, far - 1)),
        fma(load(scratch, near), 3.0, load(scratch, far)),
        fma(load(scratch, near + 1), 3.0, load(scratch, far + 1)),
    )


@inlined
def _beside(scratch: Floats, rows: tuple[int, int, int], cell: int, side: int) -> tuple[Block, Block, Block]:
    """The cells above, here and below, each taken a quarter of the way to one side."""
    return (
        fma(load(scratch, rows[0] + cell), 3.0, load(scratch, rows[0] + cell + side)),
        fma(load(scratch, rows[1] + cell), 3.0, load(scratch, rows[1] + cell + side)),
        fma(load(scratch, rows[2] + cell), 3.0, load(scratch, rows[2] + cell + side)),
    )


@inlined
def _peak(line: tuple[Block, Block, Block], first_floor: Block, second_floor: Block) -> Pair:
    """Where the middle cell tops the line, its pixel that lies nearer the higher neighbour is the maximum."""
    before, middle, after = line
    higher = larger(before, after)
    peak = if_greater(middle, before, if_greater(after, middle, -np.inf, fma(middle, 3.0, higher)), -np.inf)
    return (
        if_greater(after, before, 0.0, if_greater(peak, first_floor, 1.0, 0.0)),
        if_greater(after, before, if_greater(peak, second_floor, 1.0, 0.0), 0.0),
    )


@inlined
def _strengths(line: tuple[Block, Block, Block]) -> Pair:
    return _strength(fma(line[1], 3.0, line[0])), _strength(fma(line[1], 3.0, line[2]))


@inlined
def _strength(sixteenfold_log_odds: Block) -> Block:
    """255 / (1 + exp(-log_odds)), rounded. The exponential is the 64th power of a short series."""
    small = larger(smaller(sixteenfold_log_odds, 256.0), -256.0) * (-1 / 1024)
    odds_against = fma(fma(small, 0.5, 1.0), small, 1.0)
    for _ in range(6):
        odds_against = odds_against * odds_against
    return 255.0 / (odds_against + 1.0) + 0.5


@inlined
def _write(row: Bytes, column: int, pixels: Pair, scratch: Floats) -> None:
    first, second = interleave(pixels[0], pixels[1])
    if column + 2 * BLOCK <= len(row):
        store_bytes(row, column, first)
        store_bytes(row, column + BLOCK, second)
    else:
        store(scratch, 0, first)
        store(scratch, BLOCK, second)
        for index in range(len(row) - column):
            row[column + index] = scratch[index]
