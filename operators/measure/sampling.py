"""Grey values anywhere in a frame. A pixel's centre has whole coordinates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamcell.operators.cellular.cells import grey_at
from streamcell.operators.cellular.frames import Floats, Frame, Raster, Samples, as_raster
from streamcell.operators.jit import inlined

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
    upper_left, lower_left = grey_at(samples, gains, row, column), grey_at(samples, gains, row + 1, column)
    upper = upper_left + right * (grey_at(samples, gains, row, column + 1) - upper_left)
    lower = lower_left + right * (grey_at(samples, gains, row + 1, column + 1) - lower_left)
    return float(upper + down * (lower - upper))
