"""Grey values anywhere in a frame. A pixel's centre has whole coordinates."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamcell.operators.cellular.cells import grey_at
from streamcell.operators.cellular.frames import RGB, Floats, Raster, Samples
from streamcell.operators.cellular.survey import Survey, survey
from streamcell.operators.simd import load_one
from streamcell.stream.jit import inlined, inner, kernel
from streamcell.stream.jit_compilers import InnerCompiler

Point = tuple[float, float]
LEAST_STEPS = 6
"""In a whole-numbered format, a rise of fewer levels may be rounding or compression."""
FAINTEST_STEPS = 2 * LEAST_STEPS
"""Compression turns a belt's texture into patches with sharp outlines, which differ by up to so many levels."""
SOFTEST = 10.0
"""The sigma in pixels beyond which a change of grey is a shadow or glare, and no edge."""
_BITS = 20  # after the point
_NO_SAMPLES: Any = None

allocating = kernel(no_cfunc_wrapper=True, no_cpython_wrapper=True, pipeline_class=InnerCompiler)
"""As `inner`, for a kernel that makes arrays."""


@dataclass
class View:
    """A frame, and how its pixels relate to those in which tools are placed and to the unit of the readings."""

    raster: Raster
    gains: Floats
    """From a pixel's samples to its grey value."""
    scales: tuple[float, float]
    unit: float

    @classmethod
    def of(cls, raster: Raster, unit: float) -> "View":
        return cls(raster, raster.colour[0].astype(np.float32), (1.0, 1.0), unit)

    @property
    def size(self) -> tuple[int, int]:
        return self.raster.width, self.raster.height

    @functools.cached_property
    def survey(self) -> Survey:
        return survey(self.raster)

    def release(self) -> None:
        """Let the pixels go. Marks need only the size and the scales, and a batch holds them for long."""
        vars(self).pop("survey", None)
        self.raster = self.raster._replace(samples=_NO_SAMPLES)

    def in_frame(self, point: tuple[Any, Any]) -> Point:
        return (point[0] + 0.5) * self.scales[0] - 0.5, (point[1] + 0.5) * self.scales[1] - 0.5


@inner
def grey_between(samples: Samples, gains: Floats, x: float, y: float) -> float:
    """By bilinear interpolation."""
    column, row = math.floor(x), math.floor(y)
    right, down = x - column, y - row
    upper_left, upper_right = grey_at(samples, gains, row, column), grey_at(samples, gains, row, column + 1)
    lower_left, lower_right = (
        grey_at(samples, gains, row + 1, column),
        grey_at(samples, gains, row + 1, column + 1),
    )
    upper, lower = (
        upper_left + right * (upper_right - upper_left),
        lower_left + right * (lower_right - lower_left),
    )
    return float(upper + down * (lower - upper))


@inlined
def sample_ray(
    samples: Samples, gains: Floats, x: float, y: float, right: float, down: float, out: Any
) -> None:
    """Fill `out` from (x, y) on, in those steps. Bytes within the frame are interpolated in fixed point."""
    plane, last_x, last_y = samples[0], x + (len(out) - 1) * right, y + (len(out) - 1) * down
    is_inside = max(x, last_x) < samples[5] - 1.01 and max(y, last_y) < len(plane) - 1.01
    if not (is_plain(samples) and is_inside and min(min(x, last_x), min(y, last_y)) > 0.01):
        for index in range(len(out)):
            out[index] = grey_between(samples, gains, x + index * right, y + index * down)
        return
    column, row, stride, one = int(x * (1 << _BITS)), int(y * (1 << _BITS)), plane.shape[1], 1 << _BITS
    across, along, gain, offset = int(right * one), int(down * one), gains[0] / one / one, float(gains[3])
    for index in range(len(out)):
        at, part = (row >> _BITS) * stride + (column >> _BITS), column & one - 1
        upper, lower = np.int64(load_one(plane, at)), np.int64(load_one(plane, at + stride))
        upper = upper * one + part * (np.int64(load_one(plane, at + 1)) - upper)
        lower = lower * one + part * (np.int64(load_one(plane, at + stride + 1)) - lower)
        out[index] = (upper * one + (row & one - 1) * (lower - upper)) * gain + offset
        column, row = column + across, row + along


@inlined
def is_plain(samples: Samples) -> bool:
    """Whether a pixel's grey is one byte, as in nearly all video."""
    return samples[4] == 1 and samples[3] != RGB
