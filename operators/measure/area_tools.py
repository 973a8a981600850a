"""The tools that look for objects in a region: `circle`, `objects` and `counter`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from streamcell.operators.cellular.frames import Frame
from streamcell.operators.measure.counting import Crossings
from streamcell.operators.measure.objects import find_objects, percentiles
from streamcell.operators.measure.outlines import Objects, is_round
from streamcell.operators.measure.packed import find_packed
from streamcell.operators.measure.reading import Reading
from streamcell.operators.measure.sampling import View
from streamcell.operators.measure.tool import (
    End,
    Place,
    Positive,
    Start,
    Tool,
    line_in_frame,
    require_length,
    view_of,
)
from streamcell.pictures.marks import Mark, Role
from streamcell.pictures.regions import Region, scaled_region
from streamcell.pictures.sequence import FrameClock, time_of
from streamcell.stream.errors import InputError
from streamcell.stream.settings import settings

_SIGNS = {"any": 0, "bright": 1, "dark": -1}
_SMALLEST_SIDE = 8  # pixels
_MOST_LISTED = 400
"""With outlines, that many fit Kafka's default limit as JSON."""


@settings
class _AreaTool(Tool):
    region: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    """Left, top, width and height."""
    polarity: Literal["any", "bright", "dark"] = "any"
    """Of the objects, against their ground."""
    min_diameter: Positive | None = None
    max_diameter: Positive | None = None
    """Both in the unit of the readings."""
    min_contrast: Positive | None = None
    """The difference in grey of the faintest object from its ground. By default, it follows the usual object's."""
    split: bool = True
    """Whether a shape with a neck is two objects that touch."""

    def __post_init__(self) -> None:
        if (self.min_diameter or 0) >= (self.max_diameter or math.inf):
            raise InputError("`min_diameter` must be below `max_diameter`")

    def place_marks(self, view: View) -> Iterator[Mark]:
        left, top, width, height = self._region(view)
        right, bottom = left + width - 1, top + height - 1
        yield Mark("tool", [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])

    def _region(self, view: View) -> Region:
        region = scaled_region(self.region, view.scales, view.size)
        if min(region[2:]) < _SMALLEST_SIDE:
            raise InputError(f"a region must be at least {_SMALLEST_SIDE} pixels each way")
        return region

    def _find(self, view: View) -> Objects:
        return find_objects(view, self._region(view), _SIGNS[self.polarity], self.split, self.min_contrast)

    def _objects(self, view: View) -> tuple[Objects, NDArray[np.bool_]]:
        """All of them, and which have a wanted size. One that is cut may be larger than it looks."""
        objects = self._find(view)
        sizes = objects.found["diameter"] * view.unit
        is_large_enough = (sizes >= (self.min_diameter or 0)) | (
            objects.found["is_cut"] & ~objects.found["is_circle"]
        )
        return objects, is_large_enough & (sizes <= (self.max_diameter or math.inf))

    def _why_none(self, objects: Objects, is_wanted: NDArray[np.bool_]) -> str:
        if not len(is_wanted):
            return "no object in the region"
        if np.all(objects.found["is_cut"]):
            return "every object is cut by the region's border"
        return "no whole object has a diameter within the limits"


@settings
class ObjectsTool(_AreaTool):
    """The count, cover and sizes of the closed outlines in a region.

    >>> down, across = np.mgrid[:80, :160]
    >>> frame = np.where(np.hypot(down - 40, across % 80 - 40) < 15, 60, 200).astype(np.uint8)
    >>> reading = ObjectsTool().measure(frame)
    >>> reading.count, round(reading.d50)
    (2, 30)
    """

    type: Literal["objects"] = "objects"
    each: bool = False
    """Also list each object's centre, size and outline."""
    packed: bool = False
    """They fill the region, as froth does, and only seams part them. Those are dark, unless the objects are."""

    @property
    def outputs(self) -> Sequence[str]:
        return "count", "cover", "d10", "d50", "d90", *["objects"] * self.each

    def _find(self, view: View) -> Objects:
        if self.packed:
            return find_packed(view, self._region(view), _SIGNS[self.polarity] or 1, self.min_contrast)
        return super()._find(view)

    def read(self, view: View) -> Reading:
        objects, is_wanted = self._objects(view)
        is_counted = is_wanted & ~objects.found["is_cut"]
        if not is_counted.any():
            reading = self.nothing(self._why_none(objects, is_wanted))
            reading.marks = lambda: _outlines(view, objects, is_counted)
            return reading
        region = tuple(side / scale for side, scale in zip(self._region(view), 2 * view.scales, strict=True))
        sizes = percentiles(objects.found.compress(is_wanted), region, (0.1, 0.5, 0.9))
        cover = min(1.0, float(objects.found["area"][is_wanted].sum()) / (region[2] * region[3]))
        values = [int(is_counted.sum()), cover, *(size * view.unit for size in sizes)]
        listed = [_listed(objects, np.flatnonzero(is_counted), view.unit)] if self.each else []
        named = dict(zip(self.outputs, [*values, *listed], strict=True))
        return Reading(named, lambda: _outlines(view, objects, is_counted))


@settings
class CircleTool(_AreaTool):
    """The centre and diameter of the largest round object or hole that lies whole in a region."""

    type: Literal["circle"] = "circle"

    @property
    def outputs(self) -> Sequence[str]:
        return "x", "y", "diameter"

    def _find(self, view: View) -> Objects:
        found, points = find_objects(
            view, self._region(view), 0, self.split, self.min_contrast, is_for_circle=True
        )
        return Objects(found[found["rise"] * _SIGNS[self.polarity] >= 0], points)

    def read(self, view: View) -> Reading:
        objects, is_wanted = self._objects(view)
        is_circle = is_wanted & ~objects.found["is_cut"] & is_round(objects.found)
        if not is_circle.any():
            is_whole = is_wanted & ~objects.found["is_cut"]
            return self.nothing(
                "no object is round" if is_whole.any() else self._why_none(objects, is_wanted)
            )
        circle = objects.found[np.argmax(objects.found["diameter"] * is_circle)]
        x, y, diameter = (float(circle[name]) for name in self.outputs)

        def marks() -> Iterator[Mark]:
            turns = np.linspace(0, 2 * np.pi, 65)
            yield Mark(
                "found",
                np.c_[view.in_frame((x + diameter / 2 * np.cos(turns), y + diameter / 2 * np.sin(turns)))],
            )
            for right, down in ((3, 0), (0, 3)):
                yield Mark("found", [view.in_frame((x + way * right, y + way * down)) for way in (-1, 1)])

        return Reading({"x": x * view.unit, "y": y * view.unit, "diameter": diameter * view.unit}, marks)


@settings
class CounterTool(_AreaTool):
    """Counts each object once, as its centre crosses the line. In Python, the tool itself keeps the count."""

    type: Literal["counter"] = "counter"
    start: Start
    end: End
    towards: Place | None = None
    """A point on the side to which objects must go. By default, either."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_length(self.start, self.end)
        if self.region:
            corner, ends = np.array(self.region[:2]), np.array([self.start, self.end])
            if np.any((ends.max(axis=0) <= corner) | (ends.min(axis=0) >= corner + self.region[2:])):
                raise InputError("the line must pass through `region`")
        self._side, self._crossings, self._clock = 0, Crossings(), FrameClock()
        if self.towards:
            (right, down), (x, y) = np.subtract(self.end, self.start), np.subtract(self.towards, self.start)
            self._side = int(np.sign(right * y - down * x))
            if not self._side:
                raise InputError("`towards` must lie to one side of the line")

    @property
    def outputs(self) -> Sequence[str]:
        return "count", "crossed"

    def place_marks(self, view: View) -> Iterator[Mark]:
        yield Mark("tool", line_in_frame(view, self.start, self.end))
        if self.region:
            yield from super().place_marks(view)

    def measure(self, frame: Frame, *, mm_per_pixel: float = 1.0, seconds: float | None = None) -> Reading:
        """Give a camera's frames in order. Without `seconds`, a decoded frame has its own time."""
        view = view_of(frame, mm_per_pixel)
        seen = self.look(view)
        return self.count(view, seen, self._crossings, self._clock.advance(time_of(frame, seconds)))

    def read(self, view: View) -> Reading:
        return self.count(view, self.look(view), Crossings(), 1.0)

    def look(self, view: View) -> tuple[Objects, NDArray[np.bool_]]:
        line_in_frame(view, self.start, self.end)
        objects, is_wanted = self._objects(view)
        return objects, is_wanted & (objects.found["diameter"] * view.unit >= (self.min_diameter or 0))

    def count(
        self, view: View, seen: tuple[Objects, NDArray[np.bool_]], crossings: Crossings, elapsed: float
    ) -> Reading:
        objects, is_wanted = seen
        crossed = crossings.follow(
            objects.found.compress(is_wanted), elapsed, self.start, self.end, self._side
        )
        return Reading(
            {"count": crossings.total, "crossed": crossed}, lambda: _outlines(view, objects, is_wanted)
        )


def _outlines(view: View, objects: Objects, is_counted: NDArray[np.bool_]) -> Iterator[Mark]:
    for index, counts in enumerate(is_counted):
        outline = objects.outline(index)
        role: Role = "found" if counts else "left out"
        yield Mark(role, (np.vstack([outline, outline[:1]]) + 0.5) * view.scales - 0.5)


def _listed(objects: Objects, numbers: NDArray[np.intp], unit: float) -> list[dict[str, Any]]:
    """From the largest down. The smallest of very many have no outline."""
    digits, listed = 2 - math.floor(math.log10(unit)), []
    for rank, index in enumerate(numbers[np.argsort(-objects.found["diameter"][numbers], kind="stable")]):
        own = {
            name: round(float(objects.found[name][index]) * unit, digits) for name in ("x", "y", "diameter")
        }
        outline = (objects.outline(index) * unit).round(digits).tolist() if rank < _MOST_LISTED else None
        listed.append(own | {"outline": outline})
    return listed
