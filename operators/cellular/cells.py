"""From a frame's samples to the inputs of cells, each of which covers 2x2 pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.frames import GREY, RGB, YUV420, YUV444, Bytes, Floats, Samples
from streamcell.operators.cellular.simd import (
    BLOCK,
    load,
    load_byte_squares,
    load_bytes,
    load_colour_squares,
    load_float,
    load_word,
    prefetch,
)
from streamcell.operators.simd import fma, larger, smaller, store
from streamcell.stream.jit import inlined, inner, lean

Rows = tuple[Any, Any]


@inner
def read_row(samples: Samples, transfer: Floats, row: int, planes: int, out: Floats, stride: int) -> None:
    """One row of Y, or of Y, U and V `stride` apart in `out`, which has room for whole blocks.

    `transfer` is 4 x 4: a raster's `colour` in the wanted units, and below it the lowest and highest Y.
    """
    layout, depth, width = samples[3:]
    cells = width + 1 >> 1
    for plane in range(1 if layout == RGB else planes):
        source, cells_out = (samples[0], samples[1], samples[2])[plane], out[plane * stride :]
        top = row if plane and layout == YUV420 else 2 * row
        upper, lower = (
            source[top],
            source[top if plane and layout == YUV420 else min(top + 1, len(source) - 1)],
        )
        gain, offset, is_paired = transfer[plane, plane], transfer[plane, 3], not plane or layout == YUV444
        if plane and layout == GREY:
            for cell in range(cells):
                cells_out[cell] = 0
        elif depth == 2:
            rows = upper.view(np.uint16), lower.view(np.uint16)
            _read_plainly(rows, layout, is_paired, 0, width, transfer, plane, cells_out, stride)
        elif depth == 4:
            floats = upper.view(np.float32), lower.view(np.float32)
            _read_plainly(floats, layout, is_paired, 0, width, transfer, plane, cells_out, stride)
        else:
            whole = width // (2 * BLOCK) * BLOCK
            if layout == RGB:
                _read_colours(upper, lower, whole, transfer, out, stride)
            elif is_paired:
                _read_pairs(upper, lower, whole, gain, offset, cells_out)
            else:
                _read_singles(upper, lower, whole, gain, offset, cells_out)
            _read_plainly((upper, lower), layout, is_paired, whole, width, transfer, plane, cells_out, stride)
    low, high = transfer[3, 0], transfer[3, 1]
    if high < np.inf:
        for cell in range(0, cells, BLOCK):
            store(out, cell, smaller(larger(load(out, cell), low), high))


@inlined
def has_coarse_chroma(samples: Samples) -> bool:
    """Whether `read_coarse_chroma` can spare the first level, which no layer reads colour from, its U and V."""
    return samples[3] == GREY or (samples[3] == YUV420 and samples[4] == 1)


@inner
def read_coarse_chroma(samples: Samples, transfer: Floats, row: int, out: Floats, stride: int) -> None:
    """One row of U and V at a quarter of the frame's size."""
    width = samples[5] + 1 >> 1
    whole = width // (2 * BLOCK) * BLOCK
    for plane in range(1, 3):
        source, cells_out = samples[1] if plane == 1 else samples[2], out[(plane - 1) * stride :]
        if samples[3] == GREY:
            for cell in range(width + 1 >> 1):
                cells_out[cell] = 0
        else:
            upper, lower = source[2 * row], source[min(2 * row + 1, len(source) - 1)]
            _read_pairs(upper, lower, whole, transfer[plane, plane], transfer[plane, 3], cells_out)
            _read_plainly((upper, lower), YUV420, True, whole, width, transfer, plane, cells_out, stride)


@inlined
def _read_colours(upper: Bytes, lower: Bytes, cells: int, transfer: Floats, out: Floats, stride: int) -> None:
    for cell in range(0, cells, BLOCK):
        for at in range(6 * cell, 6 * (cell + BLOCK), 64):
            prefetch(upper, at + 2 * len(upper))
            prefetch(lower, at + 2 * len(upper))
        sums = load_colour_squares(upper, 6 * cell, lower)
        for plane in range(3):
            store(out, plane * stride + cell, _mixed(sums, transfer, plane))


@inlined
def _mixed(sums: tuple[Any, Any, Any], transfer: Floats, plane: int) -> Any:
    """Green comes last, so that RGB and BGR round alike."""
    total = sums[0] * transfer[plane, 0] + sums[2] * transfer[plane, 2] + sums[1] * transfer[plane, 1]
    return total * np.float32(0.25) + transfer[plane, 3]


@inlined
def _read_pairs(upper: Bytes, lower: Bytes, cells: int, gain: float, offset: float, out: Floats) -> None:
    for cell in range(0, cells, BLOCK):
        prefetch(upper, 2 * cell + 2 * len(upper))
        prefetch(lower, 2 * cell + 2 * len(upper))
        store(out, cell, fma(load_byte_squares(upper, 2 * cell, lower), gain / 4, offset))


@inlined
def _read_singles(upper: Bytes, lower: Bytes, cells: int, gain: float, offset: float, out: Floats) -> None:
    for cell in range(0, cells, BLOCK):
        prefetch(lower, cell + len(upper))
        store(out, cell, fma(load_bytes(upper, cell) + load_bytes(lower, cell), gain / 2, offset))


@inner
def _read_plainly(
    rows: Rows,
    layout: int,
    is_paired: bool,
    first: int,
    width: int,
    transfer: Floats,
    plane: int,
    out: Floats,
    stride: int,
) -> None:
    """Samples of any type, from the cell `first` on. Unsigned indices let the compiler vectorise."""
    cells, one, two = width + 1 >> 1, np.uint64(1), np.uint64(2)
    gain, offset = transfer[plane, plane] * np.float32(0.25), transfer[plane, 3]
    if layout == RGB:
        for cell in range(first, cells):
            at, step = np.uint64(6 * cell), np.uint64(3 * min(1, width - 1 - 2 * cell))
            sums = _sum(rows, at, step), _sum(rows, at + one, step), _sum(rows, at + two, step)
            for index in range(3):
                out[index * stride + cell] = _mixed(sums, transfer, index)
    elif is_paired:
        for place in range(np.uint64(first), np.uint64(width >> 1)):
            out[place] = _sum(rows, two * place, one) * gain + offset
        if width & 1:
            out[cells - 1] = _sum(rows, np.uint64(width - 1), np.uint64(0)) * gain + offset
    else:
        for place in range(np.uint64(first), np.uint64(cells)):
            out[place] = _sum(rows, place, np.uint64(0)) * gain + offset


@inlined
def _sum(rows: Rows, at: Any, step: Any) -> np.float32:
    upper, lower = rows
    left = np.float32(upper[at]) + np.float32(lower[at])
    return left + (np.float32(upper[at + step]) + np.float32(lower[at + step]))


@inlined
def grey_at(samples: Samples, gains: Floats, row: int, column: int) -> np.float32:
    """One pixel, or the nearest one inside. `gains` is the first row of a transfer."""
    plane, _, _, layout, depth, width = samples
    line, at = plane[np.uint64(min(max(row, 0), len(plane) - 1))], min(max(column, 0), width - 1)
    if layout != RGB:
        return np.float32(_sample(line, depth, at) * gains[0] + gains[3])
    total = _sample(line, depth, 3 * at) * gains[0] + _sample(line, depth, 3 * at + 2) * gains[2]
    return np.float32(total + _sample(line, depth, 3 * at + 1) * gains[1] + gains[3])


@inlined
def _sample(line: Bytes, depth: int, index: int) -> np.float32:
    if depth == 1:
        return np.float32(line[np.uint64(index)])
    return np.float32(load_word(line, 2 * index)) if depth == 2 else np.float32(load_float(line, 4 * index))


def half_size(samples: Samples, transfer: Floats) -> Floats:
    """Height x width x (Y, U, V), exactly as a pyramid's first level receives it."""
    cells = (samples[5] + 1) // 2
    rows = np.empty(((len(samples[0]) + 1) // 2, 3, cells + BLOCK), np.float32)
    _read_rows(samples, transfer, rows)
    return rows[..., :cells].transpose(0, 2, 1)


@lean
def _read_rows(samples: Samples, transfer: Floats, rows: NDArray[np.float32]) -> None:
    for row in range(len(rows)):
        read_row(samples, transfer, row, 3, rows[row].reshape(-1), rows.shape[2])
