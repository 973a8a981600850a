"""A frame's log-odds, one 16-bit number to a cell, within a border that copies the cells beside it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import BLOCK
from streamcell.operators.jit import inlined, lean

Field = NDArray[np.uint16]

UNIT = 4096
LIMIT = 8
"""A cell holds (log-odds + LIMIT) x UNIT."""
ANCHOR, RIDGE, TAKEN, RIM = 1, 2, 4, 8
FLAGS = 15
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
    """
    new, old, least = field.reshape(-1), before.reshape(-1), np.uint16(floor)
    for cell in range(len(new)):
        gap = min(_gap(new[cell], old[cell]), np.uint16(3 * PLAY))
        pull = min(gap, np.uint16(np.uint16(3 * PLAY - gap) >> 1)) if old[cell] > least else np.uint16(0)
        new[cell] = np.uint16(new[cell] + pull) if old[cell] > new[cell] else np.uint16(new[cell] - pull)


@lean
def mark_anchors(field: Field, columns: int, threshold: int, marked: Field) -> None:
    """A copy with flags in its lowest bits, and `OUTSIDE` around it.

    A ridge is a maximum along the axis in which the field falls faster. An anchor is one clearly above `threshold`.
    """
    rows, least = len(field) - 2, np.uint16(min(threshold + _ANCHOR_LEAD, 65535))
    for row in range(1, rows + 1):
        above, line, below, out = (
            field[max(1, row - 1), 1:],
            field[row],
            field[min(rows, row + 1), 1:],
            marked[row, 1:],
        )
        for cell in range(len(line) - 2):
            left, own, right, up, down = line[cell], line[cell + 1], line[cell + 2], above[cell], below[cell]
            across, along = _mean(left, right), _mean(up, down)
            is_upright = across < along
            higher = max(left, right) if is_upright else max(up, down)
            climb = _gap(up, down) if is_upright else _gap(left, right)
            crest = np.uint16(own - min(across, along))
            is_ridge = (own >= higher) & (crest > np.uint16(climb // (2 * FLANK)))
            flags = np.uint16(ANCHOR + RIDGE if own > least else RIDGE)
            out[cell] = np.uint16(own & ~FLAGS) | (flags if is_ridge else np.uint16(0))
        for cell in range(min(MARGIN, columns) if MARGIN < row <= rows - MARGIN else columns):
            out[cell] |= RIM
            out[columns - 1 - cell] |= RIM
        marked[row, 0] = OUTSIDE
        for cell in range(columns, len(out)):
            out[cell] = OUTSIDE
    for cell in range(marked.shape[1]):
        marked[0, cell] = marked[rows + 1, cell] = OUTSIDE


@inlined
def _mean(first: Any, second: Any) -> np.uint16:
    return np.uint16(np.uint32(first) + np.uint32(second) + np.uint32(1) >> np.uint32(1))


@inlined
def _gap(first: Any, second: Any) -> np.uint16:
    return np.uint16(max(first, second) - min(first, second))
