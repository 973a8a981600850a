"""What the sweep writes: each cell's log-odds for the tracer, or each pixel's strength."""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.field import LIMIT, UNIT, Field
from streamcell.operators.cellular.simd import BLOCK, Block, interleave, load, prefetch, store_whole
from streamcell.operators.simd import fma, larger, smaller, store
from streamcell.stream.jit import inlined, inner

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Pair = tuple[Block, Block]


@inner
def write_field(scratch: Floats, start: int, row: int, cells: int, field: Field) -> None:
    for cell in range(0, cells, BLOCK):
        log_odds = larger(smaller(load(scratch, start + cell), LIMIT - 1), 1 - LIMIT)
        store_whole(field, (row + 1) * field.shape[1] + cell + 1, fma(log_odds, UNIT, LIMIT * UNIT))


@inner
def write_strength(scratch: Floats, rows: tuple[int, int, int], row: int, result: Bytes) -> None:
    """The two rows under one row of cells. A pixel is the bilinear interpolation of the four nearest cells."""
    height, width = result.shape
    top_row, bottom_row = result[2 * row], result[min(2 * row + 1, height - 1)]
    for cell in range(0, (width + 1) // 2, BLOCK):
        above, centre, below = rows[0] + cell, rows[1] + cell, rows[2] + cell
        prefetch(top_row, 2 * (cell + width))
        prefetch(bottom_row, 2 * (cell + width))
        # The bottom first, since an odd height gives both the same row.
        _write(bottom_row, 2 * cell, _strengths(_between(scratch, centre, below)), scratch)
        _write(top_row, 2 * cell, _strengths(_between(scratch, centre, above)), scratch)


@inlined
def _between(scratch: Floats, near: int, far: int) -> tuple[Block, Block, Block]:
    """The cells to the left, here and to the right, each taken a quarter of the way to another row."""
    return (
        fma(load(scratch, near - 1), 3.0, load(scratch, far - 1)),
        fma(load(scratch, near), 3.0, load(scratch, far)),
        fma(load(scratch, near + 1), 3.0, load(scratch, far + 1)),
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
        store_whole(row, column, first)
        store_whole(row, column + BLOCK, second)
    else:
        store(scratch, 0, first)
        store(scratch, BLOCK, second)
        for index in range(len(row) - column):
            row[column + index] = scratch[index]
