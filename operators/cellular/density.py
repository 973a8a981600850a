"""How much of a picture is edge: numbers from which a later step can learn."""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.jit import lean


def densities(edges: NDArray[np.bool_], rows: int, columns: int) -> tuple[float, list[float | None]]:
    """The share of edge pixels in the whole, and in each cell row by row; None where a cell has no pixels."""
    height, width = edges.shape
    tops, lefts = height * np.arange(rows + 1) // rows, width * np.arange(columns + 1) // columns
    counts = np.zeros((rows, columns), np.int64)
    _count(np.ascontiguousarray(edges).view(np.uint8), tops, lefts, np.empty(width, np.uint8), counts)
    cells = zip(
        counts.ravel().tolist(), np.outer(np.diff(tops), np.diff(lefts)).ravel().tolist(), strict=True
    )
    return int(counts.sum()) / edges.size, [count / size if size else None for count, size in cells]


@lean
def _count(
    edges: NDArray[np.uint8],
    tops: NDArray[np.int64],
    lefts: NDArray[np.int64],
    sums: NDArray[np.uint8],
    counts: NDArray[np.int64],
) -> None:
    """Sums down whole rows first, as many as a byte can count, which vectorises."""
    for row in range(len(tops) - 1):
        for top in range(tops[row], tops[row + 1], 255):
            for x in range(len(sums)):
                sums[x] = 0
            for y in range(top, min(top + 255, tops[row + 1])):
                line = edges[y]
                for x in range(len(sums)):
                    sums[x] += line[x]
            for column in range(len(lefts) - 1):
                for x in range(lefts[column], lefts[column + 1]):
                    counts[row, column] += sums[x]
