"""Edges along a line, in the profile of grey that is averaged across a band.

Haar filters of several spans find them. Each then lies where the second derivative of a Gaussian, as wide as the
edge is soft, passes through zero. Three strips of the band measure the noise, and show if the edge is curved.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.cells import grey_at
from streamcell.operators.cellular.frames import Floats, Samples
from streamcell.operators.jit import kernel
from streamcell.operators.measure.sampling import grey_between

Doubles = NDArray[np.float64]
Line = tuple[float, float, float, float, float, float]
"""Its start, its direction as a unit vector, its length and the band's width, in the frame's pixels."""

EDGE = np.dtype([("place", np.float64), ("rise", np.float64), ("span", np.float64), ("noise", np.float64)])
_SPANS = (2, 4, 8, 16)
_LINES = 3  # of each strip, while edges are sought
_SURE, _CERTAIN = 5.5, 12.0  # deviations of the noise
_STRONG, _WEAK = 0.45, 0.2
"""Of the line's largest rise: what an edge needs if it is `_SURE`, and if it is `_CERTAIN`."""
_TO_ERROR = 1.6  # from noise over rise to the deviation of a sharp edge's place
_PRECISE = 0.015  # pixels
_RISEN = 0.72
"""A span is long enough if it sees this share of the rise that any does."""


@kernel()
def find_edges(
    samples: Samples, gains: Floats, line: Line, least_rise: float, is_relative: bool
) -> NDArray[np.void]:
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
    edges = np.empty(count, EDGE)
    if not is_clear.any():
        return edges[:0]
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
    least = min(sure, max(_CERTAIN * noise, least_rise, _WEAK * tops[index] * is_relative))
    for at in range(span + 1, count - span):
        if abs(rise[at]) > least and _is_peak(rise, at, span):
            edge = edges[found]
            edge.place, edge.rise, edge.span, edge.noise = at - 0.5, rise[at], span, noise
            found += 1
    return edges[:found]


@kernel()
def _running_sums(samples: Samples, gains: Floats, line: Line) -> Doubles:
    """Of each strip's profile, from the nearest pixels."""
    x, y, right, down, length, band = line
    sums, base = np.zeros((3, int(length) + 2)), grey_at(samples, gains, int(y), int(x))
    for index in range(3 * _LINES):
        aside, own = ((index + 0.5) / (3 * _LINES) - 0.5) * band, sums[index // _LINES]
        # Fixed point, with 16 bits of fraction.
        column, row = int((x - aside * down + 0.5) * 65536), int((y + aside * right + 0.5) * 65536)
        across, along = round(right * 65536), round(down * 65536)
        for at in range(len(own) - 1):
            own[at + 1] += grey_at(samples, gains, row + at * along >> 16, column + at * across >> 16) - base
    for own in sums:
        total = 0.0
        for at in range(len(own)):
            total += own[at]
            own[at] = total / _LINES
    return sums


@kernel()
def _filter(sums: Doubles, span: int, rise: Floats) -> tuple[float, float]:
    """Fill `rise`, less the slope of the light. Gives its largest peak and its noise."""
    places = sums.shape[1] - 2 * span
    first, middle, last = sums[0], sums[1], sums[2]
    for at in range(places):
        rise[at + span] = (_haar(first, at, span) + _haar(middle, at, span) + _haar(last, at, span)) / 3
    picks = np.arange(0, places, max(1, places // 64))
    unlike, slopes = np.empty(len(picks), np.float32), np.empty(len(picks), np.float32)
    for index, at in enumerate(picks):
        unlike[index], slopes[index] = abs(_haar(first, at, span) - _haar(last, at, span)), rise[at + span]
    unlike.sort()
    # Three strips' mean has a sixth of the variance of two strips' difference. On a long line, a rough belt may
    # be only a part, and edges are few enough to look further up than the median.
    noise = unlike[len(picks) // 2] * 1.48 / math.sqrt(6)
    if places > 24 * span:
        noise = max(noise, unlike[int(0.85 * len(picks))] / 1.44 / math.sqrt(6))
    if places > 8 * span:
        rise[span : span + places] -= np.median(slopes)
    top = 0.0
    for at in range(span + 1, span + places - 1):
        if abs(rise[at]) > top and _is_peak(rise, at, 1):
            top = abs(rise[at])
    return top, noise


@kernel(inline="always")
def _haar(sums: Doubles, start: int, span: int) -> float:
    return float(sums[start + 2 * span] - 2 * sums[start + span] + sums[start]) * (1 / span)


@kernel()
def _is_peak(rise: Floats, at: int, reach: int) -> bool:
    sign = 1 if rise[at] > 0 else -1
    for other in range(max(0, at - reach), min(len(rise), at + reach + 1)):
        if sign * rise[other] > sign * rise[at] or (rise[other] == rise[at] and other < at):
            return False
    return True


@kernel()
def locate(
    samples: Samples, gains: Floats, line: Line, edges: NDArray[np.void], index: int, may_widen: bool
) -> float:
    """How far along the line one of the edges lies, or NaN if it does not hold up.

    If it `may_widen`, a noisy edge that runs on straight is averaged over three times the band.
    """
    edge, room, band = edges[index], np.inf, line[5]
    for other in (index - 1, index + 1):
        if 0 <= other < len(edges):
            room = min(room, abs(edges[other].place - edge.place))
    widest = max(1.0, min(0.75 * edge.span, room / 5))
    reach = int(4 * widest + edge.span) + 1
    start, strips = int(edge.place) - reach, np.empty((3, 2 * reach + 2))
    for strip in range(3):
        _sample(samples, gains, line, start, (strip - 1) * band / 3, band / 3, 0.0, strips[strip])
    whole = (strips[0] + strips[1] + strips[2]) / 3
    place, softness = _inflection(whole, edge.place - start, widest, edge.rise)
    if not abs(place + start - edge.place) <= edge.span:
        return math.nan
    width = min(max(softness, 1.0), widest)
    place = _inflection(whole, place, width, edge.rise)[0]
    if math.isnan(place):
        return math.nan
    error = _TO_ERROR * max(1.0, softness) * edge.noise / abs(edge.rise)
    before, after = (
        _inflection(strips[0], place, widest, edge.rise)[0],
        _inflection(strips[2], place, widest, edge.rise)[0],
    )
    bend = (before + after) / 2 - _inflection(strips[1], place, widest, edge.rise)[0]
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
        for side in (-1, 1):
            _sample(samples, gains, line, start, side * band, band, slant, whole)
            beyond += _inflection(whole, place, width, edge.rise)[0] / 2
        if abs(beyond - place) < 4.5 * error:
            place = (place + 2 * beyond) / 3
    return float(start + place)


@kernel()
def _has_room(samples: Samples, line: Line, along: float, aside: float) -> bool:
    x, y = line[0] + along * line[2], line[1] + along * line[3]
    across, down = abs(aside * line[3]), abs(aside * line[2])
    return bool(across <= x + 0.5 <= samples[5] - across and down <= y + 0.5 <= len(samples[0]) - down)


@kernel()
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
    profile[:] = 0
    for index in range(lines):
        aside = middle + (index - (lines - 1) / 2) * width / lines
        for at in range(len(profile)):
            along = start + at + slant * aside
            profile[at] += grey_between(
                samples, gains, x + along * right - aside * down, y + along * down + aside * right
            )
    profile /= lines


@kernel()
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
