"""What all measuring tools share. Each is its own settings, in a `measure` step's `tools` or in Python."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, Field

from streamcell.operators.cellular.frames import Frame, as_raster
from streamcell.operators.measure.reading import Reading
from streamcell.operators.measure.sampling import Point, View
from streamcell.pictures.limits import LONGEST_SIDE
from streamcell.pictures.marks import Mark
from streamcell.stream.errors import InputError

_Coordinate = Annotated[float, Field(ge=0, le=LONGEST_SIDE)]
Place = tuple[_Coordinate, _Coordinate]
Start = Annotated[Place, Field(validation_alias=AliasChoices("from", "start", "from_"))]
End = Annotated[Place, Field(validation_alias=AliasChoices("to", "end"))]
Positive = Annotated[float, Field(gt=0, lt=math.inf)]
_SHORTEST = 8  # pixels


class Tool(ABC):
    @property
    @abstractmethod
    def outputs(self) -> Sequence[str]:
        """The names of its values."""

    def measure(self, frame: Frame, *, mm_per_pixel: float = 1.0) -> Reading:
        """Lengths are in millimetres, or without `mm_per_pixel` in pixels."""
        return self.read(view_of(frame, mm_per_pixel))

    @abstractmethod
    def read(self, view: View) -> Reading:
        """Raises InputError if the tool does not fit in the picture."""

    @abstractmethod
    def place_marks(self, view: View) -> Iterator[Mark]:
        """Where it looks. The first point is where its readings are written."""

    def nothing(self, reason: str) -> Reading:
        return Reading(dict.fromkeys(self.outputs), tuple, reason)


def view_of(frame: Frame, mm_per_pixel: Any) -> View:
    if not (isinstance(mm_per_pixel, int | float | np.number) and 0 < mm_per_pixel < math.inf):
        raise InputError(f"mm_per_pixel must be a number above 0, not {mm_per_pixel!r}")
    return View.of(as_raster(frame), float(mm_per_pixel))


def require_length(start: Point, end: Point) -> None:
    if math.dist(start, end) < _SHORTEST:
        raise InputError(f"`from` and `to` must be at least {_SHORTEST} pixels apart")


def line_in_frame(view: View, start: Point, end: Point) -> tuple[Point, Point]:
    width, height = round(view.size[0] / view.scales[0]), round(view.size[1] / view.scales[1])
    if max(start[0], end[0]) > width or max(start[1], end[1]) > height:
        raise InputError(
            f"the line from [{start[0]:g}, {start[1]:g}] to [{end[0]:g}, {end[1]:g}] does not fit in a picture of "
            f"{width}x{height}; change `from` or `to`"
        )
    return view.in_frame(start), view.in_frame(end)
