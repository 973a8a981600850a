"""Edges along a line, in the profile of grey that is averaged across a band.

Haar filters of several spans find them. Each then lies where the second derivative of a Gaussian, as wide as the
edge is soft, passes through zero. Three strips of the band measure the noise, and show if the edge is curved.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.cells import grey_at
from streamcell.operators.cellular.frames import Bytes, Floats, Samples
from streamcell.operators.measure.following import (
    FOLLOWING_ROOM,
    PRECISE,
    Line,
    follow_edge,
    inflection,
    place_error,
    sample_strip,
)
from streamcell.operators.measure.sampling import SOFTEST, allocating, is_plain
from streamcell.operators.simd import load_one
from streamcell.stream.jit import inlined, inner, kernel

Doubles = NDArray[np.float64]

Edges = tuple[Doubles, int]
"""Each one's place, its rise and whether it crosses the band, in three rows; and the span that found them."""

FIRST, LAST, STRONGEST, PAIR = range(4)
FOUND, NO_EDGE, NONE_FACING, NO_SECOND, UNCLEAR, TOO_SHORT, RUNS_OFF = range(7)

_SPANS = (2, 4, 8, 16)
_BITS = 16
_ONE = 1 << _BITS  # in fixed point
_LINES = 3  # of each strip, while edges are sought
_SURE, _CERTAIN = 5.5, 12.0  # deviations of the noise
_STRONG, _WEAK = 0.45, 0.25
"""Of the line's largest rise: what an edge needs if it is `_SURE`, and if it has a calm side."""
_FLANK = 16  # pixels beyond the reach of an edge, which show its noise
_SIDE = 3 / 7  # of the band, from its middle to that of its outermost seventh
_STEEPEST, _BEND = 4.0, 0.3
"""Of that distance: how far along the line an edge may lie at each side, and at both in the same direction."""
_AT_SIDES = 0.4  # of the steepest strip's rise
_STEEP = 0.6  # pixels along the line, for each across
_RISEN = 0.72
"""A span is long enough if it sees this share of the rise that any does."""


@kernel()
def read_caliper(
    samples: Samples,
    gains: Floats,
    line: Line,
    least_rise: float,
    is_relative: bool,
    sign: int,
    pick: int,
    may_widen: bool,
) -> tuple[int, float, float]:
    """How it went, and where along the line the picked edge lies, twice, or the two of a `PAIR`.

    Its rise has that `sign`, or either if that is 0. A pair's second edge has the opposite.
    """
    edges, first, last = _find_edges(samples, gains, line, least_rise, is_relative), -1, -1
    rises, crosses = edges[0][1], edges[0][2]
    if len(rises) and not crosses.any():
        return TOO_SHORT, 0.0, 0.0
    first_rise = last_rise = 0.0
    has_turned = False
    for index, rise in enumerate(rises):
        if not crosses[index]:
            continue
        first_rise, last_rise = first_rise or rise, rise
        has_turned |= rise * first_rise < 0
        if sign * rise >= 0 and (
            first < 0 or pick == LAST or (pick == STRONGEST and abs(rise) > abs(rises[first]))
        ):
            first = index
        if sign * rise <= 0:
            last = index
    if first < 0 or (pick == PAIR and last <= first):
        return NO_SECOND if first >= 0 else NONE_FACING if len(rises) else NO_EDGE, 0.0, 0.0
    if pick == PAIR and has_turned and first_rise * last_rise > 0:
        return RUNS_OFF, 0.0, 0.0
    start = _locate(samples, gains, line, edges, first, may_widen)
    stop = _locate(samples, gains, line, edges, last, may_widen) if pick == PAIR else start
    return UNCLEAR if math.isnan(start + stop) else FOUND, start, stop


@allocating
def _find_edges(samples: Samples, gains: Floats, line: Line, least_rise: float, is_relative: bool) -> Edges:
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
    edges = np.empty((3, count))
    if not is_clear.any():
        return np.empty((3, 0)), 0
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
            least = _AT_SIDES * _steepest_strip(sums, at, span) - 3 * noise
            edges[2, found] = _crosses_band(samples, gains, line, at, span, rise[at], least)
            found += 1
    return edges[:, :found].copy(), span


@inner
def _steepest_strip(sums: Doubles, at: int, span: int) -> float:
    first, last = _haar(sums[0], at - span, span), _haar(sums[2], at - span, span)
    return max(abs(first), abs(last), abs(3 * _haar(sums[1], at - span, span) - first - last))


@allocating
def _crosses_band(
    samples: Samples, gains: Floats, line: Line, at: int, span: int, rise: float, least: float
) -> bool:
    """Whether the band's middle and sides rise by the `least`, at any slant but nearly in line. A crumb's do not."""
    aside = _SIDE * line[5]
    reach, bend = int(_STEEPEST * aside) + span, int(_BEND * aside) + 1
    start, width = float(at - reach - span), (1 - 2 * _SIDE) * line[5]
    profile, spare = np.empty(2 * (reach + span)), np.empty(2 * (reach + span))
    is_risen = np.empty((3, 2 * reach + 1), np.bool_)
    for side in range(3):
        sample_strip(samples, gains, line, start, (side - 1) * aside, width, 0.0, profile, spare)
        for place in range(2 * reach + 1):
            step = 0.0
            for index in range(place, place + span):
                step += profile[index + span] - profile[index]
            is_risen[side, place] = math.copysign(1, rise) * step > least * span
    # The band's mean of a slanted edge may peak anywhere between its two ends.
    for one in range(2 * reach + 1):
        for other in range((2 * reach + 1) * is_risen[0, one]):
            if is_risen[2, other] and min(one, other) - bend <= reach <= max(one, other) + bend:
                middle = (one + other) // 2
                if is_risen[1, max(0, middle - bend) : middle + bend + 1].any():
                    return True
    return False


@allocating
def _running_sums(samples: Samples, gains: Floats, line: Line) -> Doubles:
    """Of the profiles of the first strip, the whole band and the last strip, from the nearest pixels."""
    x, y, right, down, length, band = line
    count, base, plane = int(length) + 1, grey_at(samples, gains, int(y), int(x)), samples[0]
    sums, steps = np.zeros((3, count + 1)), np.empty((3, 3 * _LINES), np.int64)
    for index in range(3 * _LINES):
        aside = ((index + 0.5) / (3 * _LINES) - 0.5) * band
        steps[0, index], steps[1, index] = round(-aside * down), round(aside * right)
        steps[2, index] = steps[1, index] * plane.shape[1] + steps[0, index]
    across, along, column, row = (
        round(right * _ONE),
        round(down * _ONE),
        int((x + 0.5) * _ONE),
        int((y + 0.5) * _ONE),
    )
    wide, tall, offset = abs(steps[0, 0]), abs(steps[1, 0]), _LINES * (gains[3] - base)
    first = whole = last = 0.0
    for at in range(count):
        left, top = column + at * across >> _BITS, row + at * along >> _BITS
        if is_plain(samples) and wide <= left < samples[5] - wide and tall <= top < len(plane) - tall:
            pixel = top * plane.shape[1] + left
            one = _bytes_of(plane, pixel, steps, 0) * gains[0] + offset
            two = _bytes_of(plane, pixel, steps, 1) * gains[0] + offset
            three = _bytes_of(plane, pixel, steps, 2) * gains[0] + offset
        else:
            one = _greys_of(samples, gains, left, top, steps, 0) - _LINES * base
            two = _greys_of(samples, gains, left, top, steps, 1) - _LINES * base
            three = _greys_of(samples, gains, left, top, steps, 2) - _LINES * base
        first, whole, last = first + one, whole + (one + two + three), last + three
        sums[0, at + 1], sums[2, at + 1] = first * (1 / _LINES), last * (1 / _LINES)
        sums[1, at + 1] = whole * (1 / (3 * _LINES))
    return sums


@inlined
def _bytes_of(plane: Bytes, pixel: int, steps: NDArray[np.int64], strip: int) -> float:
    total = 0
    for index in range(_LINES):
        total += load_one(plane, pixel + load_one(steps, (6 + strip) * _LINES + index))
    return float(total)


@inner
def _greys_of(
    samples: Samples, gains: Floats, left: int, top: int, steps: NDArray[np.int64], strip: int
) -> float:
    total = 0.0
    for index in range(strip * _LINES, (strip + 1) * _LINES):
        total += float(grey_at(samples, gains, top + steps[1, index], left + steps[0, index]))
    return total


@allocating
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


@allocating
def _locate(samples: Samples, gains: Floats, line: Line, edges: Edges, index: int, may_widen: bool) -> float:
    """How far along the line one of the edges lies, or NaN if it does not hold up.

    If it `may_widen`, a noisy edge is followed beyond the band.
    """
    found, span = edges
    rough, rise, room, band = found[0, index], found[1, index], np.inf, line[5]
    for other in (index - 1, index + 1):
        if 0 <= other < found.shape[1]:
            room = min(room, abs(found[0, other] - rough))
    widest = max(1.0, min(0.75 * span, room / 5))
    reach = int(4 * widest + span) + 1 + _FLANK
    start, strips = int(rough) - reach, np.zeros((4, 2 * reach + 2))
    whole, space = strips[3], np.empty(FOLLOWING_ROOM)
    _sample_strips(samples, gains, line, float(start), 0.0, strips, space)
    for strip in range(3):
        space[strip] = inflection(strips[strip], rough - start, widest, rise)[0]
    # An edge at a steep slant is smeared in the band's mean, unless the band is sheared to follow it.
    shear = (space[2] - space[0]) / (2 * band / 3)
    if abs(shear) > _STEEP and abs(space[1] + start - rough) <= span:
        rough = start + space[1]
        _sample_strips(samples, gains, line, float(start), shear, strips, space)
    else:
        shear = 0.0
    place, softness = inflection(whole, rough - start, widest, rise)
    if not (abs(place + start - rough) <= span and softness < SOFTEST):
        return math.nan
    # Texture beside an edge makes it look soft to a wide filter, and less so to the next.
    for _ in range(2):
        width = min(max(softness, 1.0), widest)
        place, softness = inflection(whole, place, width, rise)
        if math.isnan(place):
            return math.nan
    error = place_error(strips, place, width, room, space)
    for strip in range(3):
        near = inflection(strips[strip], place, widest, rise)[0]
        space[strip] = near if math.isnan(near) else inflection(strips[strip], near, width, rise)[0]
    before, after, bend = space[0], space[2], (space[0] + space[2]) / 2 - space[1]
    # A bend that stands clear of the noise has pulled the band's mean aside by three quarters of itself.
    if abs(bend) > max(0.03, 9 * error):
        return float(start + place - 0.75 * bend)
    slant = shear + (after - before) / (2 * band / 3)
    if may_widen and error > PRECISE and abs(slant) < 1:
        widths = 0.7 * width, width, min(1.6 * width, max(width, room / 5))
        return follow_edge(samples, gains, line, start + place, slant, widths, error, space)
    return float(start + place)


@inner
def _sample_strips(
    samples: Samples, gains: Floats, line: Line, start: float, shear: float, strips: Doubles, space: Doubles
) -> None:
    """The profiles of the band's thirds, and their mean."""
    third = line[5] / 3
    for strip in range(3):
        sample_strip(samples, gains, line, start, (strip - 1) * third, third, shear, strips[strip], space)
    for at in range(strips.shape[1]):
        strips[3, at] = (strips[0, at] + strips[1, at] + strips[2, at]) / 3
