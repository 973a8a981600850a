"""Places an edge to a fraction of a pixel, in one profile or along many.

It lies where the second derivative of a Gaussian passes through zero, which no symmetric blur moves.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.frames import Floats, Samples
from streamcell.operators.measure.sampling import sample_ray
from streamcell.stream.jit import inlined, inner

Doubles = NDArray[np.float64]
Line = tuple[float, float, float, float, float, float]
"""Its start, its direction as a unit vector, its length and the band's width, in the frame's pixels."""

PRECISE = 0.017  # pixels
_MOST_STRIPS = 13  # to each side of the middle one; each is a third of the band
_STRIPS, _WIDTHS = 2 * _MOST_STRIPS + 1, 3
_REACH = 4.5  # widths of the Gaussian
_LONGEST_PROFILE = 192
FOLLOWING_ROOM = _WIDTHS * _STRIPS + (_WIDTHS + 3) * _LONGEST_PROFILE
_STRAY = 8.0  # times the band's error, which a strip may lie off the line of the others
_LEAST_STRAY = 0.3  # pixels
_BENT = 3.0  # deviations of the curvature


@inner
def place_error(strips: Doubles, place: float, width: float, clear: float, room: Doubles) -> float:
    """The deviation of an edge's place in the mean of three strips, which is their fourth.

    The filter that places it is run over what the strips do not share, on each side for as far as that is `clear`.
    """
    half = min(int(3 * width) + 1, _LONGEST_PROFILE // 2)
    first = min(max(int(place) + 1 - half, 0), strips.shape[1] - 2 * half)
    _shift_filter(strips[3, first : first + 2 * half], width, room)
    variance = 0.0
    for way in (-1, 1):
        squares, count = 0.0, 0
        for away in range(half + 1, max(2 * half, int(min(clear, strips.shape[1])) - half)):
            start = first + way * away
            for strip in range(3 * (0 <= start <= strips.shape[1] - 2 * half)):
                shift = 0.0
                for at in range(2 * half):
                    shift += room[at] * (strips[strip, start + at] - strips[3, start + at])
                squares, count = squares + shift * shift, count + 1
        variance += squares / max(count, 1) / 4
    return math.sqrt(variance)


@inner
def follow_edge(
    samples: Samples,
    gains: Floats,
    line: Line,
    place: float,
    slant: float,
    widths: tuple[float, float, float],
    error: float,
    room: Doubles,
) -> float:
    """A better `place` for an edge with that `error`, from strips to both sides, as far as it runs on smoothly.

    Of three `widths` of Gaussian, the one whose places scatter least is taken: a wide one averages a sensor's noise,
    and a narrow one passes over a belt's texture.
    """
    half, pitch = min(int(_REACH * widths[2]) + 1, _LONGEST_PROFILE // 2), line[5] / 3
    profile, mean = room[: 2 * half], room[_LONGEST_PROFILE : _LONGEST_PROFILE + 2 * half]
    spare = room[-_LONGEST_PROFILE:]
    filters, places = room[2 * _LONGEST_PROFILE :], room[(_WIDTHS + 2) * _LONGEST_PROFILE :]
    sample_strip(samples, gains, line, place - half + 0.5, 0.0, line[5], slant, mean, spare)
    for kind in range(_WIDTHS):
        _shift_filter(mean, widths[kind], filters[kind * _LONGEST_PROFILE :])
    height, middle, count = _height(mean, widths[1]), place, -1
    for strips in range(_MOST_STRIPS + 1):
        holds = strips < 2 or _has_room(samples, line, middle, (strips + 0.5) * pitch)
        for strip in range(-strips, strips + 1 if holds else -strips, max(1, 2 * strips)):
            expected = middle + slant * strip * pitch
            sample_strip(
                samples, gains, line, middle - half + 0.5, strip * pitch, pitch, slant, profile, spare
            )
            for kind in range(_WIDTHS):
                shift = 0.0
                for at in range(len(profile)):
                    shift += filters[kind * _LONGEST_PROFILE + at] * profile[at]
                places[kind * _STRIPS + _MOST_STRIPS + strip] = expected + shift
            stray = abs(places[_STRIPS + _MOST_STRIPS + strip] - expected)
            holds &= strips < 2 or (
                stray < max(_STRAY * error, _LEAST_STRAY) * (1 + 2 / strips)
                and 0.5 < _height(profile, widths[1]) / height < 2
            )
        if not holds:
            break
        count = strips
        if strips:
            middle, slope, _, _ = _fit(places[_STRIPS:], strips)
            slant = slope / pitch
        if strips > 3 and 3 * error * error < 0.5 * PRECISE * PRECISE * (2 * strips + 1):
            break
    if count < 3:
        return place
    best, least = place, np.inf
    for kind in range(_WIDTHS):
        middle, _, bent, variance = _fit(places[kind * _STRIPS :], count)
        if variance < least:
            best, least = bent, variance
    return best if abs(best - place) < 6 * error else place


@inner
def _fit(places: Doubles, count: int) -> tuple[float, float, float, float]:
    """A line's middle and slope; its middle again, or a parabola's if that clearly fits better; and the variance."""
    size, first = 2 * count + 1, places[_MOST_STRIPS]
    mean_square, middle, slope, bend, squares, of_bend = count * (count + 1) / 3, 0.0, 0.0, 0.0, 0.0, 0.0
    for strip in range(-count, count + 1):
        value, bow = places[_MOST_STRIPS + strip] - first, strip * strip - mean_square
        middle, slope, bend = (
            middle + value / size,
            slope + value * strip / (size * mean_square),
            bend + value * bow,
        )
        squares, of_bend = squares + value * value, of_bend + bow * bow
    variance = (squares - size * (middle**2 + mean_square * slope**2) - bend**2 / of_bend) / (size - 3)
    is_bent = bend**2 > _BENT**2 * variance * of_bend
    return first + middle, slope, first + middle - is_bent * mean_square * bend / of_bend, variance


@inner
def _shift_filter(mean: Doubles, width: float, weights: Doubles) -> None:
    """The weights that give how far from the middle of a profile like this one its edge lies."""
    curve, before = 0.0, 0.0
    for at in range(len(mean) - 1):
        away = (at + 1 - len(mean) / 2) / width
        gauss = math.exp(-away * away / 2)
        curve += (mean[at + 1] - mean[at]) * gauss * (1 - away * away)
        weights[at], before = before - gauss * away, gauss * away
    weights[len(mean) - 1] = before
    for at in range(len(mean)):
        weights[at] *= width / curve


@inlined
def _height(profile: Doubles, width: float) -> float:
    middle, reach = len(profile) // 2, min(int(2 * width), len(profile) // 2 - 1)
    return float(profile[middle + reach] - profile[middle - 1 - reach])


@inner
def _has_room(samples: Samples, line: Line, along: float, aside: float) -> bool:
    x, y = line[0] + along * line[2], line[1] + along * line[3]
    across, down = abs(aside * line[3]), abs(aside * line[2])
    return bool(across <= x + 0.5 <= samples[5] - across and down <= y + 0.5 <= len(samples[0]) - down)


@inner
def sample_strip(
    samples: Samples,
    gains: Floats,
    line: Line,
    start: float,
    middle: float,
    width: float,
    slant: float,
    profile: Doubles,
    spare: Doubles,
) -> None:
    """The mean profile of a strip, `middle` to the side of the line, sheared to follow an edge with that `slant`."""
    x, y, right, down = line[:4]
    lines = max(1, round(width))
    ray = spare[: len(profile)]
    for at in range(len(profile)):
        profile[at] = 0
    for index in range(lines):
        aside = middle + (index - (lines - 1) / 2) * (width / lines)
        along = start + slant * aside
        sample_ray(
            samples,
            gains,
            x + along * right - aside * down,
            y + along * down + aside * right,
            right,
            down,
            ray,
        )
        for at in range(len(profile)):
            profile[at] += ray[at] * (1 / lines)


@inner
def inflection(profile: Doubles, place: float, width: float, rise: float) -> tuple[float, float]:
    """By Newton's method from `place`, under a Gaussian of that `width`. Also gives the edge's own blur."""
    for _ in range(12):
        height = slope = curve = 0.0
        for at in range(
            max(0, int(place - _REACH * width)), min(len(profile) - 1, int(place + _REACH * width) + 1)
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
