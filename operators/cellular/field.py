"""A frame's log-odds, one 16-bit number to a cell, with flags in its lowest bits and a border around all."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import BLOCK
from streamcell.operators.simd import load_one
from streamcell.stream.jit import inlined, lean

Field = NDArray[np.uint16]
Grid = tuple[Field, int, int, int]
"""A field laid flat, its stride, and its columns and rows."""

UNIT = 4096
LIMIT = 8
"""A cell holds (log-odds + LIMIT) x UNIT."""
ANCHOR, RIDGE, TAKEN, RIM = 1, 2, 4, 8
FLAGS = 15
VALUE = 0xFFFF - FLAGS
OUTSIDE = RIM
MARGIN = 2
"""Cells this close to the border are on the rim. A ridge along it is the picture's own frame, and no edge."""
FLANK = 4
"""A crest that curves less than its climb over this is a wrinkle on the side of another ridge."""
_ANCHOR_LEAD = UNIT // 3
PLAY = 3 * UNIT // 8
REMEMBERED = UNIT
"""How far below the threshold cells are still held from frame to frame."""


def field_shape(rows: int, columns: int) -> tuple[int, int]:
    """Wide enough that the last block of a row fits whole."""
    return rows + 2, -(-columns // BLOCK) * BLOCK + 2


def code_of(threshold: float) -> int:
    return round((math.log(threshold / (1 - threshold)) + LIMIT) * UNIT)


@lean
def hold(field: Field, before: Field, floor: int) -> None:
    """A dead band: a cell keeps its value from `before`, if above `floor`, until it differs by `PLAY`.

    At three times that it has its own value again. So noise moves no line, and what moves leaves no trail.
    Another thread may still be changing the flags of `before`.
    """
    least = np.uint16(floor)
    for cell in range(field.size):
        new, old = _value(field, cell), _value(before, cell)
        gap = min(_gap(new, old), np.uint16(3 * PLAY))
        pull = min(gap, np.uint16(np.uint16(3 * PLAY - gap) >> 1)) if old > least else np.uint16(0)
        field[cell] = np.uint16(new + pull) if old > new else np.uint16(new - pull)


@lean
def mark_anchors(field: Field, stride: int, columns: int, threshold: int, line: Field) -> None:
    """Set the flags of a field laid flat, and put `OUTSIDE` around it. `line` is room for a row.

    A ridge is a maximum along the axis in which the field falls faster. An anchor is one clearly above `threshold`.
    """
    rows, least = len(field) // stride - 2, np.uint16(min(threshold + _ANCHOR_LEAD, 65535))
    for row in range(1, rows + 1):
        start, above, below = row * stride + 1, max(1, row - 1) * stride + 1, min(rows, row + 1) * stride + 1
        field[start - 1], field[start + columns] = field[start], field[start + columns - 1]
        for cell in range(stride - 2):
            left, right = _value(field, start + cell - 1), _value(field, start + cell + 1)
            own, up, down = (
                _value(field, start + cell),
                _value(field, above + cell),
                _value(field, below + cell),
            )
            across, along = _mean(left, right), _mean(up, down)
            is_upright = across < along
            higher = max(left, right) if is_upright else max(up, down)
            climb = _gap(up, down) if is_upright else _gap(left, right)
            crest = np.uint16(own - min(across, along))
            is_ridge = (own >= higher) & (crest > np.uint16(climb // (2 * FLANK)))
            flags = np.uint16(ANCHOR + RIDGE if own > least else RIDGE)
            line[cell] = own | (flags if is_ridge else np.uint16(0))
        rim = np.uint16(0 if MARGIN < row <= rows - MARGIN else RIM)
        for cell in range(stride - 2):
            field[np.uint64(start + cell)] = line[cell] | rim
        for cell in range(columns, stride - 1):
            field[np.uint64(start + cell)] = OUTSIDE
        for cell in range(MARGIN):
            field[start + min(cell, columns - 1)] |= RIM
            field[start + max(columns - 1 - cell, 0)] |= RIM
        field[start - 1] = OUTSIDE


@inlined
def _value(field: Field, cell: int) -> np.uint16:
    return np.uint16(load_one(field, cell) & VALUE)


@inlined
def _mean(first: Any, second: Any) -> np.uint16:
    return np.uint16(np.uint32(first) + np.uint32(second) + np.uint32(1) >> np.uint32(1))


@inlined
def _gap(first: Any, second: Any) -> np.uint16:
    return np.uint16(max(first, second) - min(first, second))
