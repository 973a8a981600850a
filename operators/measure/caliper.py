"""Edges along a line, in the profile of grey that is averaged across a band.

Haar filters of several spans find them. Each then lies where the second derivative of a Gaussian, as wide as the
edge is soft, passes through zero. Three strips of the band measure the noise, and show if the edge is curved.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.cells import grey_at
from streamcell.operators.cellular.frames import Floats, Samples
from streamcell.operators.jit import inlined, inner, kernel
from streamcell.operators.measure.sampling import grey_between, is_plain
from streamcell.operators.simd import load_one

Doubles = NDArray[np.float64]
Line = tuple[float, float, float, float, float, float]
"""Its start, its direction as a unit vector, its length and the band's width, in the frame's pixels."""

Edges = tuple[Doubles, int, float]
"""Each one's place and rise, in two rows; the span that found them; and its noise. Records are slow to pass."""

_SPANS = (2, 4, 8, 16)
_BITS = 16
_ONE = 1 << _BITS  # in fixed point
_LINES = 3  # of each strip, while edges are sought
_SURE, _CERTAIN = 5.5, 12.0  # deviations of the noise
_STRONG, _WEAK = 0.45, 0.25
"""Of the line's largest rise: what an edge needs if it is `_SURE`, and if it has a calm side."""
_TO_ERROR = 1.6  # from noise over rise to the deviation of a sharp edge's place
_PRECISE = 0.02  # pixels
_RISEN = 0.72
"""A span is long enough if it sees this share of the rise that any does."""


@kernel()
def find_edges(samples: Samples, gains: Floats, line: Line, least_rise: float, is_relative: bool) -> Edges:
    """In order, to the nearest pixel. `is_relative` leaves out those that are weak beside the strongest."""
    sums = _running_sums(samples, gains, line)
    count = sums.shape[1] - 1
    rises, tops, noises = (
        np.zeros((len(_SPANS), count + 1), np.float32),
        np.zeros(len(_SPANS)),
        np.zeros(len(_SPANS)),
    )
    for index, span in enumerate(_SPANS):
        if count >= 2 * span + 2:
            tops[index], noises[index] = _filter(sums, span, rises[index])
    is_clear = tops > np.maximum(_SURE * noises, least_rise)
    edges = np.empty((2, count))
    if not is_clear.any():
        return np.empty((2, 0)), 0, 0.0
    # The shortest span that will do keeps edges apart, but one that is barely clear would miss the weaker ones.
    index, most = 0, (tops * is_clear).max()
    while not (is_clear[index] and tops[index] >= _RISEN * most):
        index += 1
    while index + 1 < len(_SPANS) and tops[index] < _CERTAIN * noises[index]:
        if not tops[index + 1] * noises[index] > 1.15 * tops[index] * noises[index + 1]:
            break
        index += 1
    span, rise, noise, found = _SPANS[index], rises[index], noises[index], 0
    sure = max(_SURE * noise, least_rise, _STRONG * tops[index] * is_relative)
    weak = max(least_rise, _WEAK * tops[index] * is_relative)
    for at in range(span + 1, count - span):
        size = abs(rise[at])
        if size > weak and _is_peak(rise, at, span) and (size > sure or _is_beside_calm(rise, at, span)):
            edges[0, found], edges[1, found] = at - 0.5, rise[at]
            found += 1
    return edges[:, :found].copy(), span, noise


@kernel()
def _running_sums(samples: Samples, gains: Floats, line: Line) -> Doubles:
    """Of the profiles of the first strip, the whole band and the last strip, from the nearest pixels."""
    x, y, right, down, length, band = line
    count, base, plane = int(length) + 1, grey_at(samples, gains, int(y), int(x)), samples[0]
    sums, profiles = np.zeros((3, count + 1)), np.zeros((3, count), np.float32)
    across, along = round(right * _ONE), round(down * _ONE)
    for index in range(3 * _LINES):
        aside, own = ((index + 0.5) / (3 * _LINES) - 0.5) * band, profiles[index // _LINES]
        column, row = int((x - aside * down + 0.5) * _ONE), int((y + aside * right + 0.5) * _ONE)
        last_column, last_row = column + (count - 1) * across, row + (count - 1) * along
        is_inside = max(column, last_column) < samples[5] * _ONE and max(row, last_row) < len(plane) * _ONE
        if is_plain(samples) and is_inside and min(column, last_column, row, last_row) >= 0:
            gain, offset, stride = gains[0], gains[3] - base, plane.shape[1]
            for at in range(count):
                pixel = (row + at * along >> _BITS) * stride + (column + at * across >> _BITS)
                own[at] += np.float32(load_one(plane, pixel)) * gain + offset
        else:
            for at in range(count):
                own[at] += (
                    grey_at(samples, gains, row + at * along >> _BITS, column + at * across >> _BITS) - base
                )
    first = middle = last = 0.0
    for at in range(count):
        first, middle, last = first + profiles[0, at], middle + profiles[1, at], last + profiles[2, at]
        sums[0, at + 1], sums[2, at + 1] = first * (1 / _LINES), last * (1 / _LINES)
        sums[1, at + 1] = (first + middle + last) * (1 / (3 * _LINES))
    return sums


@kernel()
def _filter(sums: Doubles, span: int, rise: Floats) -> tuple[float, float]:
    """Fill `rise`, less the slope of the light. Gives its largest peak and its noise."""
    places, own = sums.shape[1] - 2 * span, rise[span:]
    before, middle, after = sums[1], sums[1, span:], sums[1, 2 * span :]
    pitch = max(1, places // 48)
    unlike, slopes = np.empty(places // pitch, np.float32), np.empty(places // pitch, np.float32)
    for index in range(len(unlike)):
        unlike[index] = abs(_haar(sums[0], index * pitch, span) - _haar(sums[2], index * pitch, span))
        slopes[index] = _haar(before, index * pitch, span)
    # Three strips' mean has a sixth of the variance of two strips' difference. On a long line, a rough belt may
    # be only a part, and edges are few enough to look further up than the median.
    noise = _quantile(unlike, 0.5) * 1.48 / math.sqrt(6)
    if places > 24 * span:
        noise = max(noise, _quantile(unlike, 0.85) / 1.44 / math.sqrt(6))
    slope, top = _quantile(slopes, 0.5) if places > 8 * span else 0.0, np.float32(0)
    for at in range(places):
        own[at] = (after[at] - 2 * middle[at] + before[at]) * (1 / span) - slope
    for at in range(1, places - 1):
        size = abs(own[at])
        if size > top and size >= abs(own[at + 1]) and size >= abs(own[at - 1]):
            top = size
    return float(top), noise


@inner
def _quantile(values: Floats, share: float) -> float:
    """By counting ranks, which for so few is quicker than a sort, to run and to compile."""
    found = -np.inf
    for value in values:
        below = 0
        for index in range(len(values)):
            below += values[index] < value
        found = max(found, value if below <= share * len(values) else -np.inf)
    return found


@inlined
def _haar(sums: Doubles, start: int, span: int) -> float:
    return float(sums[start + 2 * span] - 2 * sums[start + span] + sums[start]) * (1 / span)


@inner
def _is_beside_calm(rise: Floats, at: int, span: int) -> bool:
    """Whether it stands far above the ripple on one side, as a dull part's outline does on a plain ground."""
    for way in (-1, 1):
        square, count = 0.0, 0
        for other in range(at + way * 2 * span, at + way * 18 * span, way):
            if span <= other < len(rise) - span:
                square, count = square + rise[other] ** 2, count + 1
        if count >= 3 * span and rise[at] ** 2 * count > (7 + 30 * span / count) ** 2 * square:
            return True
    return False


@inner
def _is_peak(rise: Floats, at: int, reach: int) -> bool:
    sign = 1 if rise[at] > 0 else -1
    for other in range(max(0, at - reach), min(len(rise), at + reach + 1)):
        if sign * rise[other] > sign * rise[at] or (rise[other] == rise[at] and other < at):
            return False
    return True


@kernel()
def locate(samples: Samples, gains: Floats, line: Line, edges: Edges, index: int, may_widen: bool) -> float:
    """How far along the line one of the edges lies, or NaN if it does not hold up.

    If it `may_widen`, a noisy edge that runs on straight is averaged over three times the band.
    """
    found, span, noise = edges
    rough, rise, room, band = found[0, index], found[1, index], np.inf, line[5]
    for other in (index - 1, index + 1):
        if 0 <= other < found.shape[1]:
            room = min(room, abs(found[0, other] - rough))
    widest = max(1.0, min(0.75 * span, room / 5))
    reach = int(4 * widest + span) + 1
    start, strips = int(rough) - reach, np.empty((3, 2 * reach + 2))
    for strip in range(3):
        _sample(samples, gains, line, start, (strip - 1) * band / 3, band / 3, 0.0, strips[strip])
    whole = (strips[0] + strips[1] + strips[2]) / 3
    place, softness = _inflection(whole, rough - start, widest, rise)
    if not abs(place + start - rough) <= span:
        return math.nan
    width = min(max(softness, 1.0), widest)
    place = _inflection(whole, place, width, rise)[0]
    if math.isnan(place):
        return math.nan
    error = _TO_ERROR * max(1.0, softness) * noise / abs(rise)
    before, after = (
        _inflection(strips[0], place, widest, rise)[0],
        _inflection(strips[2], place, widest, rise)[0],
    )
    bend = (before + after) / 2 - _inflection(strips[1], place, widest, rise)[0]
    # A bend that stands clear of the noise has pulled the band's mean aside by three quarters of itself.
    if abs(bend) > max(0.03, 8 * error):
        return float(start + place - 0.75 * bend)
    slant, beyond = (after - before) / (2 * band / 3), 0.0
    if (
        may_widen
        and error > _PRECISE
        and abs(slant) < 1
        and _has_room(samples, line, start + place, 1.5 * band)
    ):
        first = max(0, int(place - 5 * width) - 2)
        near = whole[first : int(place + 5 * width) + 4]
        for side in (-1, 1):
            _sample(samples, gains, line, start + first, side * band, band, slant, near)
            beyond += (first + _inflection(near, place - first, width, rise)[0]) / 2
        if abs(beyond - place) < 4.5 * error:
            place = (place + 2 * beyond) / 3
    return float(start + place)


@inner
def _has_room(samples: Samples, line: Line, along: float, aside: float) -> bool:
    x, y = line[0] + along * line[2], line[1] + along * line[3]
    across, down = abs(aside * line[3]), abs(aside * line[2])
    return bool(across <= x + 0.5 <= samples[5] - across and down <= y + 0.5 <= len(samples[0]) - down)


@inner
def _sample(
    samples: Samples,
    gains: Floats,
    line: Line,
    start: int,
    middle: float,
    width: float,
    slant: float,
    profile: Doubles,
) -> None:
    """The mean profile of a strip, `middle` to the side of the line, sheared to follow an edge with that `slant`."""
    x, y, right, down = line[:4]
    lines = max(1, round(width))
    profile.fill(0)
    for index in range(lines):
        aside = middle + (index - (lines - 1) / 2) * width / lines
        for at in range(len(profile)):
            along = start + at + slant * aside
            profile[at] += grey_between(
                samples, gains, x + along * right - aside * down, y + along * down + aside * right
            )
    for at in range(len(profile)):
        profile[at] /= lines


@inner
def _inflection(profile: Doubles, place: float, width: float, rise: float) -> tuple[float, float]:
    """By Newton's method from `place`, under a Gaussian of that `width`. Also gives the edge's own blur."""
    for _ in range(12):
        height = slope = curve = 0.0
        for at in range(
            max(0, int(place - 4.5 * width)), min(len(profile) - 1, int(place + 4.5 * width) + 1)
        ):
            away = (at + 0.5 - place) / width
            weight = math.copysign(1, rise) * (profile[at + 1] - profile[at]) * math.exp(-away * away / 2)
            height, slope, curve = height + weight, slope + weight * away, curve + weight * (1 - away * away)
        if height <= 0:
            break
        move = min(max(width * slope / max(curve, 0.1 * height), -width), width)
        place += move
        if abs(move) < 2e-3:
            return place, width * math.sqrt(max(0.0, height / max(curve, 0.05 * height) - 1))
    return math.nan, math.nan
