"""Draws lines that are one pixel thin, and connected through sides or corners, on a `Bitmap`'s rows.

A pixel is the number of its bit, counted along the rows. Their blank first byte keeps the end of one row from
touching the start of the next.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.simd import load_one
from streamcell.pictures.bitmap import FIRST_BIT
from streamcell.stream.jit import inlined, inner

Canvas = tuple[NDArray[np.uint8], int, int, int]
"""The rows laid flat, the bits of a row, and the picture's width and height."""
Pixels = NDArray[np.int32]

NOWHERE = -1
_FAR = 1 << 30


@inlined
def draw_line(pixels: Pixels, count: int, canvas: Canvas) -> None:
    """Through the first `count` pixels. One is left out if its two neighbours on the line touch."""
    pixel: Any = np.int64(pixels[0])
    before, place = NOWHERE - 2 * canvas[1], 1
    while place < count:
        after: Any = np.int64(load_one(pixels, place))
        if _touch(pixel, after, canvas[1]):
            place += 1
        else:
            after = _towards(pixel, after, canvas[1])
        is_needed = int(not _touch(before, after, canvas[1]))
        _draw(canvas, pixel, is_needed)
        before, pixel = before + (-is_needed & pixel - before), after
    _draw(canvas, pixel, 1)


@inlined
def join(pixel: int, goal: int, canvas: Canvas) -> None:
    """From one drawn pixel until it touches another, if there is one."""
    while goal != NOWHERE and not _touch(pixel, goal, canvas[1]):
        pixel = _towards(pixel, goal, canvas[1])
        _draw(canvas, pixel, 1)


@inlined
def nearest_drawn(x: int, y: int, reach: int, canvas: Canvas) -> int:
    """Within `reach` of the upper left corner of the pixel (x, y), or else `NOWHERE`."""
    found, least = NOWHERE, _FAR
    for row in range(max(0, y - reach), min(canvas[3], y + reach)):
        for column in range(max(0, x - reach), min(canvas[2], x + reach)):
            pixel = row * canvas[1] + FIRST_BIT + column
            across, down = 2 * (column - x) + 1, 2 * (row - y) + 1
            distance = across * across + down * down + _FAR * (1 - _is_drawn(canvas, pixel))
            found, least = pixel if distance < least else found, min(distance, least)
    return found


@inner
def thin_crossings(canvas: Canvas) -> None:
    """Where lines meet or turn sharply, four pixels may form a square. Take one away, and keep all connected."""
    flat, stride = canvas[0], canvas[1] >> 3
    for start in range(0, len(flat) - 2 * stride + 1, stride):
        squares = np.uint8(0)
        for byte in range(start, start + stride - 1):
            squares = np.uint8(squares | _squares(flat, byte, stride))
        for byte in range(start, start + stride - 1 if squares else 0):
            for bit in range(8 if _squares(flat, byte, stride) else 0):
                if _squares(flat, byte, stride) << bit & 128:
                    _open_square(canvas, 8 * byte + 7 + bit)


@inlined
def _squares(flat: NDArray[np.uint8], byte: int, stride: int) -> np.uint8:
    """The upper right corners of those that end in the next byte."""
    before = load_one(flat, byte) & load_one(flat, byte + stride)
    own = load_one(flat, byte + 1) & load_one(flat, byte + stride + 1)
    return np.uint8(own & (own >> 1 | before << 7))


@inlined
def _open_square(canvas: Canvas, upper_left: int) -> None:
    for corner in range(4):
        pixel = upper_left + (corner & 1) + (corner >> 1) * canvas[1]
        right, down = (corner & 1) * 2 - 1, ((corner & 2) - 1) * canvas[1]
        beside, below = _is_drawn(canvas, pixel + right), _is_drawn(canvas, pixel + down)
        # Its neighbours at the sides touch the rest of the square, and the one at its corner touches those.
        is_spare = beside != below or not (beside or _is_drawn(canvas, pixel + right + down))
        if is_spare or corner == 3:
            canvas[0][pixel >> 3] ^= 128 >> (pixel & 7)
            if not is_spare:  # each corner holds a line, and the last one's goes round it
                _draw(canvas, pixel + down, 1)
            return


@inlined
def _touch(first: int, second: int, stride: int) -> bool:
    apart = abs(first - second)
    return min(apart, abs(apart - stride)) <= 1


@inner
def _towards(pixel: int, goal: int, stride: int) -> int:
    right, down = goal % stride - pixel % stride, goal // stride - pixel // stride
    pixel += min(max(right, -1), 1) * (2 * abs(right) > abs(down))
    return pixel + min(max(down, -1), 1) * (2 * abs(down) > abs(right)) * stride


@inlined
def _draw(canvas: Canvas, pixel: int, ink: int) -> None:
    canvas[0][np.uint64(pixel >> 3)] |= ink << (~pixel & 7)


@inlined
def _is_drawn(canvas: Canvas, pixel: int) -> int:
    is_inside = np.uint64(pixel >> 3) < np.uint64(len(canvas[0]))
    return int(load_one(canvas[0], pixel >> 3)) >> (~pixel & 7) & 1 if is_inside else 0
