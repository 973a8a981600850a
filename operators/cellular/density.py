"""How much of a picture is edge: numbers from which a later step can learn."""

import functools

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import count_bits
from streamcell.operators.simd import load_one
from streamcell.pictures.bitmap import FIRST_BIT, Bitmap
from streamcell.stream.jit import lean

Counts = NDArray[np.int64]


def densities(edges: Bitmap, rows: int, columns: int) -> tuple[float, list[float | None]]:
    """The share of edge pixels in the whole, and in each cell row by row; None where a cell has no pixels."""
    tops, lefts, sizes = _grid(len(edges.rows), edges.width, rows, columns)
    counts = np.zeros(rows * columns, np.int64)
    _count(edges.rows, tops, lefts, np.zeros(edges.rows.shape[1], np.uint32), counts)
    cells = counts.tolist()
    return sum(cells) / sum(sizes), [
        count / size if size else None for count, size in zip(cells, sizes, strict=True)
    ]


@functools.lru_cache(64)
def _grid(height: int, width: int, rows: int, columns: int) -> tuple[Counts, Counts, list[int]]:
    """The cells' borders, in rows and in bits, and their pixels."""
    tops, lefts = height * np.arange(rows + 1) // rows, width * np.arange(columns + 1) // columns
    return tops, lefts + FIRST_BIT, np.outer(np.diff(tops), np.diff(lefts)).ravel().tolist()


@lean
def _count(
    bits: NDArray[np.uint8], tops: Counts, lefts: Counts, sums: NDArray[np.uint32], counts: Counts
) -> None:
    """Sums down each column of bytes first, which vectorises. A border may lie within a byte."""
    stride, columns = len(sums), len(lefts) - 1
    for row in range(len(tops) - 1):
        start, stop, before = tops[row] * stride, tops[row + 1] * stride, 0
        for first in range(start, stop, stride):
            for byte in range(stride):
                sums[byte] += count_bits(load_one(bits, first + byte))
        for column in range(columns):
            whole, part, total = lefts[column + 1] >> 3, lefts[column + 1] & 7, 0
            for byte in range(whole):
                total += sums[byte]
            for at in range(start + whole, stop if part else 0, stride):
                total += count_bits(np.uint8(load_one(bits, at) >> 8 - part))
            counts[row * columns + column], before = total - before, total
        for byte in range(stride):
            sums[byte] = 0
