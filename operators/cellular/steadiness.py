"""What one frame of a video leaves to the next, so that its edges stand still where the scene does."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib

from streamcell.operators.cellular.exposure import Contrast, Exposure, expose, working_scale
from streamcell.operators.cellular.field import REMEMBERED, VALUE, Field, code_of, hold
from streamcell.operators.cellular.frames import Floats, Raster
from streamcell.operators.cellular.survey import Survey

_MEMORY = 2.0  # seconds
_MOST_LAG = 1.5
"""The gain is never further than this factor from the one that the frame would get by itself."""
_SCALE_PLAY = 1.2
_ALIKE, _MOST_CHANGE = 0.6, 0.06
"""A frame continues the last one if this share of it has changed by less than this share of the span."""


@dataclass
class SteadyExposure:
    last: Floats | None = None
    """The last frame's thumbnail."""
    size: int = 0
    middle: float = 0.0
    span: float = 0.0
    softness: float = math.nan
    halvings: int = 0

    def follow(
        self, raster: Raster, seen: Survey, contrast: Contrast, elapsed: float, least_halvings: int = 0
    ) -> tuple[Exposure, bool]:
        """This frame's exposure, and whether it continues the last frame. After a cut it is the frame's own."""
        last, self.last, size = self.last, seen.thumbnail, seen.size
        continues = False
        if last is not None and last.shape == seen.thumbnail.shape and size == self.size:
            alike = np.count_nonzero(np.abs(seen.thumbnail - last) < _MOST_CHANGE * self.span)
            continues = bool(alike > _ALIKE * seen.thumbnail.size)
        rate = 1 - math.exp(-elapsed / _MEMORY) if continues else 1.0
        if not (continues and self.softness > 0):
            self.softness, self.halvings = seen.softness, working_scale(raster, seen.softness)
        elif seen.softness > 0:
            self.softness *= (seen.softness / self.softness) ** rate
            fewest, most = (working_scale(raster, self.softness * _SCALE_PLAY**side) for side in (-1, 1))
            self.halvings = min(max(self.halvings, fewest), most)
        own = expose(raster, contrast, seen, max(self.halvings, least_halvings))
        middle, span = (own.black + own.white) / 2, own.white - own.black
        self.size = size
        if not continues or contrast != "auto":
            self.middle, self.span = middle, span
            return own, continues
        lag, slack = (self.span / span) ** (1 - rate), span * (_MOST_LAG - 1) / 2
        self.span = span * min(max(lag, 1 / _MOST_LAG), _MOST_LAG)
        self.middle = middle + min(max((self.middle - middle) * (1 - rate), -slack), slack)
        return own._replace(black=self.middle - self.span / 2, white=self.middle + self.span / 2), True


@dataclass
class SteadyField:
    held: Field | None = None
    floor: int = 0

    def follow(self, field: Field, threshold: float, continues: bool) -> None:
        """Steadies `field` in place, and keeps it. Of unrelated pictures, nothing is kept."""
        self.floor = code_of(threshold) - REMEMBERED
        if continues and self.held is not None and self.held.shape == field.shape:
            hold(field.ravel(), self.held.ravel(), self.floor)
        self.held = field if continues else None

    def dump(self) -> Any:
        if self.held is None:
            return None
        remembered = self.held & VALUE
        remembered *= remembered > self.floor
        return [self.held.shape, self.floor, isal_zlib.compress(remembered.astype("<u2", copy=False).data, 1)]

    @classmethod
    def load(cls, dumped: Any) -> "SteadyField":
        if dumped is None:
            return cls()
        shape, floor, data = dumped
        return cls(np.frombuffer(isal_zlib.decompress(data), "<u2").astype(np.uint16).reshape(shape), floor)
