"""How a frame is shown to a network: which greys are black and white, and how often it is halved first."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from streamcell.operators.cellular.frames import Floats, Raster
from streamcell.operators.cellular.survey import MOST_HALVINGS, Survey, survey
from streamcell.stream.errors import InputError

Contrast = Literal["auto", "off"] | tuple[float, float]

_MARGIN = 1.3
"""From black to white, over the picture's range."""
_MOST_NOISE = 20 / 255  # of the span from black to white
_MOST_TEXTURE = 26 / 255
"""The same at half the size, where the grain of an empty belt shows."""
_LEAST_SPAN = 32
"""In steps of a whole-numbered format. With less, rounding and compression would show as edges."""
_SMALLEST_SIDE = 32  # pixels, after halving
_SOFT, _SOFT_AGAIN, _SOFT_WHEN_SMALL = 1.2, 0.95, 2.6
"""The blur, in its pixels so far, from which a picture is halved. A good lens gives up to 1, and shows small holes."""
_LARGE = 400_000  # pixels
_TINY = 1000  # pixels, among which noise cannot be told from edges


class Exposure(NamedTuple):
    black: float
    white: float
    halvings: int = 0
    overshoot: float = math.inf
    """How far past black or white a grey may lie before it is clipped, in spans from one to the other."""


def checked(contrast: object) -> Contrast:
    if isinstance(contrast, str) and contrast in ("auto", "off"):
        return "auto" if contrast == "auto" else "off"
    if isinstance(contrast, Sequence | np.ndarray) and len(contrast) == 2:
        black, white = contrast
        if isinstance(black, Real) and isinstance(white, Real) and 1e-15 < float(white) - float(black) < 1e15:
            return float(black), float(white)
    raise InputError(
        f'contrast must be "auto", "off" or [black, white] with black below white, not {contrast!r}'
    )


def expose(
    raster: Raster, contrast: Contrast, seen: Survey | None = None, halvings: int | None = None
) -> Exposure:
    seen = seen or survey(raster)
    halvings = working_scale(raster, seen.softness) if halvings is None else halvings
    if contrast == "off":
        return Exposure(0.0, raster.white, halvings)
    if contrast != "auto":
        return Exposure(*contrast, halvings, overshoot=0.0)
    size = max(abs(seen.darkest), abs(seen.brightest))
    grain = max(
        seen.noise(halvings) / _MOST_NOISE, seen.noise(min(halvings + 1, MOST_HALVINGS)) / _MOST_TEXTURE
    )
    if raster.height * raster.width < _TINY:
        grain = 0.0
    least = max(grain, _LEAST_SPAN * raster.step, 1e-4 * size, 1e-15)
    low, high, extent = seen.low, seen.high, seen.brightest - seen.darkest
    # A few small parts lie outside the range. A lamp or a hot spot does too, but must not dim all the rest.
    is_plain = high - low < least / 4
    span = max(least, _MARGIN * (high - low))
    span = max(span, extent / 1.5 if is_plain else min(extent / 1.5, 4 * span))
    middle = (low + high) / 2
    return Exposure(middle - span / 2, middle + span / 2, halvings, 1.5 if extent > 2 * span else math.inf)


def working_scale(raster: Raster, softness: float) -> int:
    """The halvings that leave edges about as sharp as those which the networks learned from."""
    halvings, pixels, side = 0, raster.height * raster.width, min(raster.height, raster.width)
    while halvings < MOST_HALVINGS and side >> halvings >= 2 * _SMALLEST_SIDE:
        limit = _SOFT_WHEN_SMALL if pixels >> 2 * halvings <= _LARGE else _SOFT_AGAIN if halvings else _SOFT
        if not softness > limit * 2**halvings:
            break
        halvings += 1
    return halvings


def transfer(raster: Raster, exposure: Exposure) -> Floats:
    """For `read_row`, so that black is -1 and white 1."""
    gain, limit = 2 / (exposure.white - exposure.black), 1 + 2 * exposure.overshoot
    matrix = np.empty((4, 4), np.float32)
    matrix[:3] = raster.colour * gain
    matrix[0, 3] = (raster.colour[0, 3] - exposure.black) * gain - 1
    matrix[3] = -limit, limit, 0, 0
    return matrix
