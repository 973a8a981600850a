"""The calipers: `edge` and `width`."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from streamcell.operators.measure.caliper import Edges, Line, find_edges, locate
from streamcell.operators.measure.reading import Reading
from streamcell.operators.measure.sampling import LEAST_STEPS, Point, View
from streamcell.operators.measure.tool import End, Positive, Start, Tool, line_in_frame, require_length
from streamcell.pictures.marks import Mark
from streamcell.stream.settings import settings

BAND = 21
_SIGNS = {"any": 0, "rising": 1, "falling": -1}


@settings
class _Caliper(Tool):
    start: Start
    end: End
    band: Annotated[float, Field(ge=3, le=1000)] | None = None
    """The pixels across the line that are averaged. By default `BAND`, or thrice that at a noisy, straight edge."""
    polarity: Literal["any", "rising", "falling"] = "any"
    """Whether grey rises or falls at the edge, on the way from `start` to `end`; for a width, at its first edge."""
    min_contrast: Positive | None = None
    """The least step in grey that is an edge. By default, one that is not weak beside the line's strongest."""

    def __post_init__(self) -> None:
        require_length(self.start, self.end)

    def place_marks(self, view: View) -> Iterator[Mark]:
        line = self._line(view)
        length, half = line[4], line[5] / 2
        corners = ((0, -half), (length, -half), (length, half), (0, half), (0, -half))
        yield Mark("tool", [_point(line, *corner) for corner in corners])
        yield Mark("tool", [_point(line, *corner) for corner in ((0, -half), (half, 0), (0, half))])

    def _line(self, view: View) -> Line:
        start, end = line_in_frame(view, self.start, self.end)
        length = math.dist(start, end)
        right, down = (end[0] - start[0]) / length, (end[1] - start[1]) / length
        return *start, right, down, length, (self.band or BAND) * math.sqrt(view.scales[0] * view.scales[1])

    def _edges(self, view: View, line: Line) -> Edges:
        least = self.min_contrast or float(LEAST_STEPS * view.raster.step)
        return find_edges(view.raster.samples, view.gains, line, least, self.min_contrast is None)

    def _facing(self, edges: Edges, way: int = 1) -> list[int]:
        """The numbers of the edges with the wanted polarity or, the other `way`, with its opposite."""
        sign = way * _SIGNS[self.polarity]
        return [index for index, rise in enumerate(edges[0][1].tolist()) if sign * rise >= 0]

    def _located(self, view: View, line: Line, edges: Edges, numbers: Sequence[int]) -> Reading:
        places = [
            locate(view.raster.samples, view.gains, line, edges, number, not self.band) for number in numbers
        ]
        if any(map(math.isnan, places)):
            return self.nothing("an edge is too unclear to place")
        unit = view.unit * math.dist(self.start, self.end) / line[4]
        values = {"width": unit * (places[-1] - places[0]), "position": unit * (places[0] + places[-1]) / 2}
        reach = line[5] / 2 + 6 * view.scales[0]
        return Reading(
            {name: values[name] for name in self.outputs},
            lambda: (
                Mark("found", [_point(line, place, -reach), _point(line, place, reach)]) for place in places
            ),
        )

    def _no_edge(self, edges: Edges) -> Reading:
        return self.nothing(
            f"no {self.polarity} edge on the line" if edges[0].size else "no edge on the line"
        )


@settings
class EdgeTool(_Caliper):
    """How far from `start` an edge crosses the line: a web's edge, or a fill level.

    >>> import numpy as np
    >>> frame = np.full((40, 100), 30, np.uint8)
    >>> frame[:, 60:] = 200
    >>> round(EdgeTool(start=(10, 20), end=(90, 20)).measure(frame, mm_per_pixel=0.5).position, 2)
    24.75
    """

    type: Literal["edge"] = "edge"
    pick: Literal["first", "last", "strongest"] = "first"

    @property
    def outputs(self) -> Sequence[str]:
        return ("position",)

    def read(self, view: View) -> Reading:
        edges = self._edges(view, line := self._line(view))
        if not (numbers := self._facing(edges)):
            return self._no_edge(edges)
        if self.pick == "strongest":
            numbers.sort(key=lambda number: -abs(edges[0][1, number]))
        return self._located(view, line, edges, [numbers[-(self.pick == "last")]])


@settings
class WidthTool(_Caliper):
    """From the first edge on the line to the last, and where the middle between them lies: a strip, or a gap."""

    type: Literal["width"] = "width"

    @property
    def outputs(self) -> Sequence[str]:
        return "width", "position"

    def read(self, view: View) -> Reading:
        edges = self._edges(view, line := self._line(view))
        if not (firsts := self._facing(edges)):
            return self._no_edge(edges)
        if not (lasts := self._facing(edges, -1)) or lasts[-1] <= firsts[0]:
            return self.nothing("no second edge on the line")
        return self._located(view, line, edges, [firsts[0], lasts[-1]])


def _point(line: Line, along: float, aside: float) -> Point:
    x, y, right, down = line[:4]
    return x + along * right - aside * down, y + along * down + aside * right
