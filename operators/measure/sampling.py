"""Grey values anywhere in a frame. A pixel's centre has whole coordinates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamcell.operators.cellular.cells import grey_at
from streamcell.operators.cellular.frames import RGB, Floats, Frame, Raster, Samples, as_raster
from streamcell.operators.jit import inlined
from streamcell.operators.simd import load_one

Point = tuple[float, float]
LEAST_STEPS = 6
"""In a whole-numbered format, a rise of fewer levels may be rounding or compression."""


@dataclass
class View:
    """A frame, and how its pixels relate to those in which tools are placed and to the unit of the readings."""

    raster: Raster
    gains: Floats
    """From a pixel's samples to its grey value."""
    scales: tuple[float, float]
    unit: float

    @classmethod
    def of(cls, frame: Frame, unit: float = 1.0, scales: tuple[float, float] = (1.0, 1.0)) -> "View":
        raster = as_raster(frame)
        return cls(raster, raster.colour[0].astype(np.float32), scales, unit)

    @property
    def size(self) -> tuple[int, int]:
        return self.raster.width, self.raster.height

    def release(self) -> None:
        """Let the pixels go. Marks need only the size and the scales, and a batch holds them for long."""
        nothing = np.empty((0, 0), np.uint8)
        self.raster = self.raster._replace(samples=(nothing, nothing, nothing, *self.raster.samples[3:]))

    def in_frame(self, point: tuple[Any, Any]) -> Point:
        return (point[0] + 0.5) * self.scales[0] - 0.5, (point[1] + 0.5) * self.scales[1] - 0.5


@inlined
def grey_between(samples: Samples, gains: Floats, x: float, y: float) -> float:
    """By bilinear interpolation."""
    column, row = math.floor(x), math.floor(y)
    right, down = x - column, y - row
    if is_plain(samples) and 0 <= column < samples[5] - 1 and 0 <= row < len(samples[0]) - 1:
        stride = samples[0].shape[1]
        at, plane = row * stride + column, samples[0]
        upper_left, upper_right = np.float32(load_one(plane, at)), np.float32(load_one(plane, at + 1))
        lower_left, lower_right = (
            np.float32(load_one(plane, at + stride)),
            np.float32(load_one(plane, at + stride + 1)),
        )
        gain, offset = gains[0], gains[3]
    else:
        upper_left, upper_right = (
            grey_at(samples, gains, row, column),
            grey_at(samples, gains, row, column + 1),
        )
        lower_left, lower_right = (
            grey_at(samples, gains, row + 1, column),
            grey_at(samples, gains, row + 1, column + 1),
        )
        gain, offset = np.float32(1), np.float32(0)
    upper, lower = (
        upper_left + right * (upper_right - upper_left),
        lower_left + right * (lower_right - lower_left),
    )
    return float((upper + down * (lower - upper)) * gain + offset)


@inlined
def is_plain(samples: Samples) -> bool:
    """Whether a pixel's grey is one byte, as in nearly all video."""
    return samples[4] == 1 and samples[3] != RGB
