"""The kernel that runs a pyramid's plan down a band of a frame. No whole plane of floats ever exists."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.cells import has_coarse_chroma, read_coarse_chroma, read_row
from streamcell.operators.cellular.emit import write_field, write_strength
from streamcell.operators.cellular.field import Field
from streamcell.operators.cellular.frames import Samples
from streamcell.operators.cellular.plan import (
    CONTROL,
    FEEDBACK,
    FIELD,
    LUMA,
    NONE,
    POOL,
    READ,
    READOUT,
    SPREAD,
    Stages,
)
from streamcell.operators.cellular.pyramid import FLOOR, GROUP, Weights
from streamcell.operators.cellular.simd import (
    BLOCK,
    Block,
    deinterleave,
    filled,
    interleave,
    load,
    root,
    saturate,
)
from streamcell.operators.cellular.tone import MOST_CHROMA, chroma_change, luma_change
from streamcell.operators.simd import fma, larger, load_one, smaller, store
from streamcell.stream.jit import inlined, inner, lean

Bytes = NDArray[np.uint8]
Stage = Any
Sums = tuple[Block, Block, Block, Block]


@lean
def sweep(
    stages: Stages,
    weights: Weights,
    samples: Samples,
    transfer: Weights,
    scratch: Weights,
    field: Field,
    strength: Bytes,
) -> None:
    """Write the band's rows of `field` or of `strength`, whichever the plan ends in."""
    start, first_planes = 0, 1 if has_coarse_chroma(samples) else 3
    for stage in stages:
        start = min(start, (stage.first << stage.level) - stage.lead)
    for count in range(start, stages[-1].stop << stages[-1].level, 2):
        for stage in stages:
            row = count + stage.lead >> stage.level
            if row << stage.level != count + stage.lead or not stage.first <= row < stage.stop:
                continue
            at = _row(stage, row)
            if stage.kind == READ:
                read_row(samples, transfer, row, first_planes, scratch[at:], stage.stride)
            elif stage.kind == POOL:
                planes = first_planes if stages[stage.source].kind == READ else stage.planes
                _pool(stage, stages[stage.source], row, planes, scratch)
                if planes < stage.planes:
                    read_coarse_chroma(samples, transfer, row, scratch[at + stage.stride :], stage.stride)
            elif stage.kind == SPREAD:
                _spread(stage, stages[stage.source], stages[stage.drive], row, scratch)
            elif stage.kind == CONTROL:
                _control(stage, stages, row, weights, scratch)
            elif stage.kind == FEEDBACK:
                _feed_back(stage, stages[stage.source], stages[stage.drive], row, weights, scratch)
            elif stage.kind == READOUT:
                _read_out(stage, stages[stage.previous], row, weights, scratch)
            elif stage.kind == FIELD:
                write_field(scratch, _row(stages[stage.source], row), row, stage.width, field)
                continue
            else:
                source = stages[stage.source]
                rows = _row(source, row - 1), _row(source, row), _row(source, row + 1)
                write_strength(scratch, rows, row, strength)
                continue
            if stage.tone:
                _tone(stage, at, scratch)
            for _ in range(stage.planes):  # cells beyond the border copy the last one inside
                scratch[at - 2] = scratch[at - 1] = scratch[at]
                scratch[at + stage.width] = scratch[at + stage.width + 1] = scratch[at + stage.width - 1]
                at += stage.stride


@inlined
def _row(stage: Stage, row: int) -> int:
    slot = np.uint32(min(max(row, 0), stage.height - 1)) % np.uint32(stage.depth)
    return int(stage.ring + np.int64(slot) * stage.ring_planes * stage.stride)


@inlined
def _accumulate(sums: Sums, term: Block, weights: Weights, weight: int) -> Sums:
    return (
        fma(term, load_one(weights, weight), sums[0]),
        fma(term, load_one(weights, weight + 1), sums[1]),
        fma(term, load_one(weights, weight + 2), sums[2]),
        fma(term, load_one(weights, weight + 3), sums[3]),
    )


@inlined
def _biases(weights: Weights, weight: int) -> Sums:
    return (
        filled(load_one(weights, weight)),
        filled(load_one(weights, weight + 1)),
        filled(load_one(weights, weight + 2)),
        filled(load_one(weights, weight + 3)),
    )


@inlined
def _weigh(
    sums: Sums, scratch: Weights, at: int, stride: int, count: int, weights: Weights, weight: int
) -> tuple[Sums, int]:
    """Add `count` terms, `stride` apart, and give the next weight's index."""
    for term in range(count):
        sums = _accumulate(sums, load(scratch, at + term * stride), weights, weight + GROUP * term)
    return sums, weight + GROUP * count


@inlined
def _filter(
    scratch: Weights,
    rows: tuple[int, int, int],
    at: int,
    stride: int,
    planes: int,
    weights: Weights,
    weight: int,
) -> tuple[Sums, int]:
    """The responses of a group of 3x3 filters, and the next weight's index."""
    sums = filled(0.0), filled(0.0), filled(0.0), filled(0.0)
    for _ in range(planes):
        for side in range(3):
            sums = _accumulate(sums, load(scratch, rows[side] + at - 1), weights, weight)
            sums = _accumulate(sums, load(scratch, rows[side] + at), weights, weight + GROUP)
            sums = _accumulate(sums, load(scratch, rows[side] + at + 1), weights, weight + 2 * GROUP)
            weight += 3 * GROUP
        at += stride
    return sums, weight


@inlined
def _filter_row(scratch: Weights, at: int, weights: Weights, weight: int) -> Block:
    total = load(scratch, at - 1) * load_one(weights, weight)
    total = fma(load(scratch, at), load_one(weights, weight + 1), total)
    return fma(load(scratch, at + 1), load_one(weights, weight + 2), total)


@inlined
def _load_group(scratch: Weights, at: int, stride: int) -> Sums:
    return (
        load(scratch, at),
        load(scratch, at + stride),
        load(scratch, at + 2 * stride),
        load(scratch, at + 3 * stride),
    )


@inner
def _control(stage: Stage, stages: Stages, row: int, weights: Weights, scratch: Weights) -> None:
    stride, luma, filters = stage.stride, stage.luma_filters, stage.luma_filters + stage.chroma_filters
    picture, drive = stages[stage.source], stages[stage.drive]
    rows = _row(picture, row - 1), _row(picture, row), _row(picture, row + 1)
    previous, skip = _row(stages[stage.previous], row), _row(stages[stage.skip], row)
    previous_planes = 0 if stage.previous == NONE else stages[stage.previous].planes
    skip_planes = 0 if stage.skip == NONE else stages[stage.skip].planes
    drive_row, own_row = _row(drive, row), _row(stage, row)
    for column in range(0, stage.width, BLOCK):
        weight = stage.weights
        for first in range(0, filters, GROUP):
            at, planes = (column, 1) if first < luma else (column + stride, 2)
            sums, weight = _filter(scratch, rows, at, stride, planes, weights, weight)
            for index in range(0, GROUP, 2):
                power = fma(sums[index], sums[index], fma(sums[index + 1], sums[index + 1], FLOOR))
                store(scratch, (first + index) // 2 * BLOCK, root(power))
        for first in range(0, stage.planes, GROUP):
            at = first * stride + column
            sums = _biases(weights, weight)
            if stage.drive != NONE:
                sums = _accumulate(_load_group(scratch, drive_row + at, stride), filled(1.0), weights, weight)
            sums, weight = _weigh(sums, scratch, 0, BLOCK, filters // 2, weights, weight + GROUP)
            sums, weight = _weigh(sums, scratch, previous + column, stride, previous_planes, weights, weight)
            sums, weight = _weigh(sums, scratch, skip + column, stride, skip_planes, weights, weight)
            if stage.state_at != NONE:
                for index in range(GROUP):
                    store(scratch, own_row + at + (stage.state_at + index) * stride, sums[index])
            if stage.output_at != NONE:
                for index in range(GROUP):
                    store(scratch, own_row + at + index * stride, saturate(sums[index]))


@inner
def _feed_back(
    stage: Stage, cells: Stage, drive: Stage, row: int, weights: Weights, scratch: Weights
) -> None:
    stride, planes = stage.stride, stage.planes
    rows = _row(cells, row - 1), _row(cells, row), _row(cells, row + 1)
    drive_row, own_row = _row(drive, row) + drive.state_at * stride, _row(stage, row)
    for column in range(0, stage.width, BLOCK):
        weight = stage.weights
        for plane in range(planes):
            at = plane * stride + column
            response = _filter_row(scratch, rows[0] + at, weights, weight)
            response += _filter_row(scratch, rows[1] + at, weights, weight + 3)
            response += _filter_row(scratch, rows[2] + at, weights, weight + 6)
            weight += 9
            store(scratch, plane * BLOCK, response)
            store(scratch, (planes + plane) * BLOCK, response * response)
            store(scratch, (2 * planes + plane) * BLOCK, response * load(scratch, rows[1] + at))
        for first in range(0, planes, GROUP):
            at = first * stride + column
            sums = _load_group(scratch, drive_row + at, stride)
            sums, weight = _weigh(sums, scratch, 0, BLOCK, 3 * planes, weights, weight)
            for index in range(GROUP):
                store(scratch, own_row + at + index * stride, saturate(sums[index]))


@inner
def _pool(stage: Stage, finer: Stage, row: int, planes: int, scratch: Weights) -> None:
    upper, lower, own = _row(finer, 2 * row), _row(finer, 2 * row + 1), _row(stage, row)
    for plane in range(planes):
        for column in range(0, stage.width, BLOCK):
            at = plane * finer.stride + 2 * column
            left = load(scratch, upper + at) + load(scratch, lower + at)
            right = load(scratch, upper + at + BLOCK) + load(scratch, lower + at + BLOCK)
            even, odd = deinterleave(left, right)
            store(scratch, own + plane * stage.stride + column, (even + odd) * 0.25)


_luma_change, _chroma_change = inlined(luma_change), inlined(chroma_change)


@inner
def _tone(stage: Stage, start: int, scratch: Weights) -> None:
    for at in range(start, start + stage.width, BLOCK):
        luma = load(scratch, at)
        if stage.tone == LUMA:
            store(scratch, at, luma + _luma_change(saturate(luma)))
            continue
        change = _chroma_change(saturate(luma))
        for place in (at + stage.stride, at + 2 * stage.stride):
            chroma = load(scratch, place)
            store(scratch, place, fma(smaller(larger(chroma, -MOST_CHROMA), MOST_CHROMA), change, chroma))


@inner
def _spread(stage: Stage, coarser: Stage, drive: Stage, row: int, scratch: Weights) -> None:
    """Bilinear interpolation: each cell is three parts its parent and one part the next, in both axes."""
    near, far, own = _row(coarser, row >> 1), _row(coarser, (row >> 1) + 2 * (row & 1) - 1), _row(stage, row)
    drive_row = _row(drive, row)
    for plane in range(stage.planes):
        for column in range(0, coarser.width, BLOCK):
            at = plane * coarser.stride + column
            left = fma(load(scratch, near + at - 1), 3.0, load(scratch, far + at - 1))
            centre = fma(load(scratch, near + at), 3.0, load(scratch, far + at)) * (3 / 16)
            right = fma(load(scratch, near + at + 1), 3.0, load(scratch, far + at + 1))
            first, second = interleave(fma(left, 1 / 16, centre), fma(right, 1 / 16, centre))
            at = plane * stage.stride + 2 * column
            if stage.drive != NONE:
                first += load(scratch, drive_row + at)
                second += load(scratch, drive_row + at + BLOCK)
            store(scratch, own + at, first)
            store(scratch, own + at + BLOCK, second)


@inner
def _read_out(stage: Stage, cells: Stage, row: int, weights: Weights, scratch: Weights) -> None:
    outputs, own = _row(cells, row), _row(stage, row)
    for column in range(0, stage.width, BLOCK):
        total = filled(weights[stage.weights + cells.planes])
        for plane in range(cells.planes):
            output = load(scratch, outputs + plane * cells.stride + column)
            total = fma(output, load_one(weights, stage.weights + plane), total)
        store(scratch, own + column, total)
