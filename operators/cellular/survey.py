"""A quick look at a frame, from a few of its rows: its range, its noise and how soft its edges are."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.cells import grey_at, read_row
from streamcell.operators.cellular.frames import Floats, Raster, Samples
from streamcell.operators.cellular.simd import BLOCK, deinterleave, filled, if_greater, load
from streamcell.operators.simd import absolute, first_equal, fma, larger, largest, of_width, store, total
from streamcell.operators.simd import first as first_lanes
from streamcell.stream.jit import inlined, inner, lean, quick

MOST_HALVINGS = 4
_THUMBNAIL = 10_000  # the most values
_TAIL = 0.005  # of the values, at each end of the range
_STRETCH = 32  # cells that give one estimate of the noise
_CALM = 0.1  # the share of stretches that are taken to hold nothing but noise
_TO_DEVIATION = 1.13  # from a stretch's mean second difference to a pixel's deviation, for white noise
_NOISELESS = 1e-18  # but not blank
_NOISY = np.array([1e-20, np.inf], np.float32)
_ZONE = 12  # values of the thumbnail, each way, that give one edge to measure
_ZONE_LANES = 16
_load_zone, _ = of_width(_ZONE_LANES)
_RISEN = 0.6
_TO_SIGMA = 0.55  # from the span at which a Haar filter sees `_RISEN` of a Gaussian edge
_SHARP = 0.25  # the share of the strong edges that set the softness


class Survey(NamedTuple):
    """All in the frame's own grey values and pixels."""

    thumbnail: Floats
    """The mean of `step` x 2 pixels, every `step` pixels each way."""
    step: int
    size: int
    """The frame's pixels."""
    resolution: float
    """The least difference of two greys."""
    darkest: float
    low: float
    median: float
    high: float
    brightest: float
    roughness: Floats
    """For each number of halvings, an estimate of the noise from each stretch of the rows; then NaN."""
    softness: float
    """The sigma of the blur on the sharper strong edges, or NaN if there are none."""

    def noise(self, halvings: int = 0) -> float:
        """The deviation of a pixel that is as calm as most, after halvings that average noise away."""
        return _calm(self.roughness[halvings])


def survey(raster: Raster) -> Survey:
    height, width = raster.height, raster.width
    step = 2 << max(0, math.ceil(math.log2(height * width / _THUMBNAIL) / 2) - 1)
    shape = max(1, height // step), max(1, width // step)
    transfer, stride = raster.transfer(), width // 2 + 4 * BLOCK
    thumbnail = np.ndarray(shape, np.float32, np.zeros(math.prod(shape) + _ZONE_LANES, np.float32))
    roughness = np.empty((MOST_HALVINGS + 1, shape[0] * max(1, width // 2 // _STRETCH)), np.float32)
    roughness.fill(np.nan)
    _scan(raster.samples, transfer, step, np.zeros(3 * stride, np.float32), thumbnail, roughness)
    roughness.sort()
    values, tail = thumbnail.flatten(), int(_TAIL * thumbnail.size)
    values.sort()
    darkest, low, median, high, brightest = map(values.item, (0, tail, len(values) // 2, -1 - tail, -1))
    edges = np.zeros((2, -(-shape[0] // _ZONE), -(-shape[1] // _ZONE)), np.float32)
    _measure_edges(raster.samples, transfer[0], step, thumbnail, np.empty(8 * step + 40, np.float32), edges)
    return Survey(
        thumbnail,
        step,
        height * width,
        raster.step,
        darkest,
        low,
        median,
        high,
        brightest,
        roughness,
        _softness(edges, roughness[0]),
    )


def _calm(roughness: Floats) -> float:
    """Black bars and burnt-out skies have no noise, and say nothing of the rest unless they are most of it."""
    flat, count = roughness.searchsorted(_NOISY).tolist()
    if flat >= 0.75 * count:
        return 0.0
    return float(roughness.item(flat + int(_CALM * (count - flat))))


def _softness(edges: Floats, roughness: Floats) -> float:
    heights, sigmas = edges.reshape(2, -1).tolist()
    least, noise = 0.4 * max(heights), _calm(roughness)
    # The largest step of noise alone looks like a very sharp edge, and would pass for an empty scene's focus.
    strong = sorted(
        sigma
        for height, sigma in zip(heights, sigmas, strict=True)
        if height > max(least, (4 if sigma > 0.6 else 7) * noise)
    )
    return strong[int(_SHARP * len(strong))] if strong else math.nan


@lean
def _scan(
    samples: Samples, transfer: Floats, step: int, line: Floats, thumbnail: Floats, roughness: Floats
) -> None:
    rows, columns = thumbnail.shape
    for row in range(rows):
        read_row(
            samples, transfer, min(row * step + step // 2, len(samples[0]) - 1) // 2, 1, line, len(line) // 3
        )
        cells, halvings = samples[5] + 1 >> 1, 0
        while halvings <= MOST_HALVINGS or 2 << halvings <= step:
            if 2 << halvings == step:
                for column in range(columns):
                    thumbnail[row, column] = line[column]
            if halvings <= MOST_HALVINGS:
                _roughen(line, cells, roughness[halvings, row * (roughness.shape[1] // rows) :])
            if cells > 1:
                cells >>= 1
                for cell in range(0, cells, BLOCK):
                    even, odd = deinterleave(load(line, 2 * cell), load(line, 2 * cell + BLOCK))
                    store(line, cell, (even + odd) * 0.5)
            halvings += 1


@inlined
def _roughen(line: Floats, cells: int, out: Floats) -> None:
    """Second differences, which a slope of the light does not raise. Where most are 0, the rest are edges."""
    for stretch in range((cells - 2) // _STRETCH):
        sums = rough = filled(0.0)
        for at in range(stretch * _STRETCH, (stretch + 1) * _STRETCH, BLOCK):
            bends = absolute(fma(load(line, at + 1), -2.0, load(line, at) + load(line, at + 2)))
            sums, rough = sums + bends, rough + if_greater(bends, 0.0, 1.0, 0.0)
        out[stretch] = _deviation(total(sums), total(rough), _STRETCH)
    if 2 < cells < _STRETCH + 2:
        sum_ = count = 0.0
        for at in range(cells - 2):
            bend = abs(line[at] - 2 * line[at + 1] + line[at + 2])
            sum_, count = sum_ + bend, count + (bend > 0)
        out[0] = _deviation(sum_, count, cells - 2)


@inlined
def _deviation(bends: float, rough: float, count: int) -> float:
    return bends * _TO_DEVIATION / count if 2 * rough > count else _NOISELESS * (rough > 0)


@quick
def _measure_edges(
    samples: Samples, gains: Floats, step: int, thumbnail: Floats, sums: Floats, edges: NDArray[np.float32]
) -> None:
    """The height and the blur of the steepest edge in each zone of the thumbnail."""
    rows, columns = thumbnail.shape
    for zone_row in range(edges.shape[1]):
        for zone_column in range(edges.shape[2]):
            first, stop = max(1, zone_column * _ZONE), min(columns - 2, (zone_column + 1) * _ZONE)
            steepest, top = np.float32(0), 0
            for row in range(
                max(1, zone_row * _ZONE), min(rows - 2, (zone_row + 1) * _ZONE) * (stop > first)
            ):
                own = largest(larger(*_steps(thumbnail, row * columns + first, stop - first)))
                steepest, top = max(steepest, own), row if own > steepest else top
            if steepest > 0:
                across, along = _steps(thumbnail, top * columns + first, stop - first)
                left, below = first_equal(across, steepest), first_equal(along, steepest)
                left, down = first + min(left, below), int(below < left)
                y, x = top * step + step // 2 + down * step // 2, left * step + step - down * step // 2
                height, sigma = _profile(samples, gains, y, x, down, step, sums)
                edges[0, zone_row, zone_column], edges[1, zone_row, zone_column] = height, sigma


@inlined
def _steps(thumbnail: Floats, at: int, count: int) -> tuple[Any, Any]:
    """To the right and down, from so many values of a row."""
    own, right, below = (
        _load_zone(thumbnail, at),
        _load_zone(thumbnail, at + 1),
        _load_zone(thumbnail, at + thumbnail.shape[1]),
    )
    return first_lanes(absolute(right - own), count), first_lanes(absolute(below - own), count)


@inner
def _profile(
    samples: Samples, gains: Floats, y: int, x: int, down: int, step: int, sums: Floats
) -> tuple[float, float]:
    """Haar filters of halving spans along a line through (y, x), until one sees much less than the best."""
    span = max(16, 2 * step)
    reach, right = span + step, 1 - down
    sums[0], base = 0, 2 * grey_at(samples, gains, y, x)
    for index in range(2 * reach):
        row, column = y + down * (index - reach), x + right * (index - reach)
        pair = grey_at(samples, gains, row, column) + grey_at(samples, gains, row + right, column + down)
        sums[index + 1] = sums[index] + (pair - base)
    height, wider, place, slack = 0.0, 0.0, reach, step
    while span:
        best, first = -1.0, max(place - slack, reach - step)
        for at in range(first, min(place + slack, reach + step) + 1):
            rise = abs(sums[at + span] - 2 * sums[at] + sums[at - span]) / (2 * span)
            if rise > best:
                best, place = rise, at
        height = max(height, best)
        if best < _RISEN * height:
            break
        wider, span, slack = best, span >> 1, span
    width = (
        span * 2 ** ((_RISEN * height - best) / (wider - best))
        if span
        else _RISEN * height / max(best, 1e-30)
    )
    # A line that crosses an edge at a slant sees it wider.
    y, x, span = y + down * (place - reach), x + right * (place - reach), max(2, span)
    ahead = aside = np.float32(0)
    for side in (-span, 0, span):
        row, column = y + right * side, x + down * side
        ahead += grey_at(samples, gains, row + down * span, column + right * span)
        ahead -= grey_at(samples, gains, row - down * span, column - right * span)
        row, column = y + down * side, x + right * side
        aside += grey_at(samples, gains, row + right * span, column + down * span)
        aside -= grey_at(samples, gains, row - right * span, column - down * span)
    return height, _TO_SIGMA * width * max(0.7, float(abs(ahead)) / (math.hypot(ahead, aside) + 1e-30))
