"""Draws lines that are one pixel thin, and connected through sides or corners. Pixels are (x, y)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.jit import inlined, inner
from streamcell.operators.simd import load_one

Bytes = NDArray[np.uint8]
Pixel = tuple[Any, Any]
Point = tuple[np.float32, np.float32]
Points = NDArray[np.int32]
"""x and y by turns."""


@inlined
def sample_segment(start: Point, stop: Point, scale: int, points: Points, count: int) -> int:
    """Add a point for each pixel from one vertex to the next, which are `scale` pixels to a unit."""
    across, down, half = stop[0] - start[0], stop[1] - start[1], np.float32(0.5)
    x, y = start[0] * np.float32(scale) + half * across, start[1] * np.float32(scale) + half * down
    for place in range(np.uint64(2 * count), np.uint64(2 * (count + scale)), np.uint64(2)):
        points[place], points[place + np.uint64(1)] = np.int32(x), np.int32(y)
        x, y = x + across, y + down
    return count + scale


@inner
def draw_line(points: Points, result: Bytes) -> tuple[Pixel, Pixel]:
    """Through the points, or the nearest pixels inside. Gives the first pixel and the last."""
    height, width = result.shape
    flat = result.reshape(-1)
    for place in range(len(points) // 2):
        points[2 * place] = min(max(points[2 * place], 0), width - 1)
        points[2 * place + 1] = min(max(points[2 * place + 1], 0), height - 1)
    x, y = first = np.int64(points[0]), np.int64(points[1])
    before_x, before_y, place = np.int64(-2), np.int64(-2), 2
    while place < len(points):
        right, down = load_one(points, place) - x, load_one(points, place + 1) - y
        next_x, next_y = x + _sign(right), y + _sign(down)
        place += 2 * ((right + 1 | down + 1 | 1 - right | 1 - down) >= 0)
        # A pixel is left out if its two neighbours on the line touch. Signs stand for branches, which would miss.
        right, down = next_x - before_x, next_y - before_y
        is_far = (right + 1 | down + 1 | 1 - right | 1 - down) >> 63
        flat[np.uint64(y * width + x)] |= is_far & 1
        before_x, before_y = before_x ^ is_far & (x ^ before_x), before_y ^ is_far & (y ^ before_y)
        x, y = next_x, next_y
    result[y, x] = 1
    return first, (x, y)


@inner
def join(start: Pixel, goal: Pixel, result: Bytes) -> None:
    """From one drawn pixel until it touches another, if there is one."""
    x, y = start
    while goal[0] >= 0 and max(abs(goal[0] - x), abs(goal[1] - y)) > 1:
        reach_x, reach_y = abs(goal[0] - x), abs(goal[1] - y)
        x, y = (
            x + _sign(goal[0] - x) * (2 * reach_x > reach_y),
            y + _sign(goal[1] - y) * (2 * reach_y > reach_x),
        )
        result[y, x] = 1


@inner
def nearest_drawn(x: Any, y: Any, result: Bytes) -> Pixel:
    """Within two pixels, or else (-1, -1)."""
    height, width = result.shape
    middle_x, middle_y = _inside(x, y, result)
    found, least = (-1, -1), np.inf
    for row in range(max(0, middle_y - 2), min(height, middle_y + 3)):
        for column in range(max(0, middle_x - 2), min(width, middle_x + 3)):
            distance = (column + 0.5 - x) ** 2 + (row + 0.5 - y) ** 2
            if result[row, column] and distance < least:
                found, least = (column, row), distance
    return found


@inner
def thin_crossings(result: Bytes) -> None:
    """Where lines meet or turn sharply, four pixels may form a square. Take one away, and keep all connected."""
    for y in range(len(result) - 1):
        upper, lower, has_square = result[y], result[y + 1], np.uint8(0)
        for x in range(len(upper) - 1):
            has_square = np.uint8(has_square | upper[x] & upper[x + 1] & lower[x] & lower[x + 1])
        for x in range(len(upper) - 1 if has_square else 0):
            if upper[x] and upper[x + 1] and lower[x] and lower[x + 1]:
                _open_square(result, x, y)


@inner
def _open_square(result: Bytes, left: int, top: int) -> None:
    for corner in range(4):
        x, y, right, down = left + corner % 2, top + corner // 2, corner % 2 * 2 - 1, corner // 2 * 2 - 1
        beside, below = _is_drawn(result, x + right, y), _is_drawn(result, x, y + down)
        # Its neighbours at the sides touch the rest of the square, and the one at its corner touches those.
        if beside != below or not (beside or _is_drawn(result, x + right, y + down)):
            result[y, x] = 0
            return
    # Each corner holds a line. The last one's goes round it.
    result[y, x], result[y + down, x] = 0, 1


@inlined
def _is_drawn(result: Bytes, x: int, y: int) -> bool:
    return bool(0 <= y < result.shape[0] and 0 <= x < result.shape[1] and result[y, x])


@inlined
def _inside(x: Any, y: Any, result: Bytes) -> Pixel:
    return min(max(int(x), 0), result.shape[1] - 1), min(max(int(y), 0), result.shape[0] - 1)


@inlined
def _sign(value: int) -> int:
    return min(max(value, -1), 1)
