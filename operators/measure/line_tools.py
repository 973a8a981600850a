"""The calipers: `edge` and `width`."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from streamcell.operators.measure import caliper
from streamcell.operators.measure.following import Line
from streamcell.operators.measure.reading import Reading
from streamcell.operators.measure.sampling import LEAST_STEPS, Point, View
from streamcell.operators.measure.tool import End, Positive, Start, Tool, line_in_frame, require_length
from streamcell.pictures.marks import Mark
from streamcell.stream.settings import settings

BAND = 21
_SIGNS = {"any": 0, "rising": 1, "falling": -1}
_PICKS = {"first": caliper.FIRST, "last": caliper.LAST, "strongest": caliper.STRONGEST}
_REASONS = {
    caliper.NO_EDGE: "no edge on the line",
    caliper.NONE_FACING: "no {} edge on the line",
    caliper.NO_SECOND: "no second edge on the line",
    caliper.RUNS_OFF: "only one end of the line lies outside what it measures",
    caliper.UNCLEAR: "an edge is too soft or unclear to place",
    caliper.TOO_SHORT: "no edge crosses the whole band; for a small feature, narrow `band`",
}


@settings
class _Caliper(Tool):
    start: Start
    end: End
    band: Annotated[float, Field(ge=3, le=1000)] | None = None
    """The pixels across the line that are averaged. By default `BAND`, and more at a noisy, smooth edge."""
    polarity: Literal["any", "rising", "falling"] = "any"
    """Whether grey rises or falls at the edge, on the way from `start` to `end`; for a width, at its first edge."""
    min_contrast: Positive | None = None
    """The least step in grey that is an edge. By default, one that is not weak beside the line's strongest."""

    def __post_init__(self) -> None:
        require_length(self.start, self.end)
        self._last_line: tuple[Any, Any] = None, None

    def place_marks(self, view: View) -> Iterator[Mark]:
        line = self._line(view)
        length, half = line[4], line[5] / 2
        corners = ((0, -half), (length, -half), (length, half), (0, half), (0, -half))
        yield Mark("tool", [_point(line, *corner) for corner in corners])
        yield Mark("tool", [_point(line, *corner) for corner in ((0, -half), (half, 0), (0, half))])

    def _line(self, view: View) -> Line:
        key, line = self._last_line
        if key != (now := (view.size, view.scales, self.start, self.end, self.band)):
            self._last_line = now, (line := self._new_line(view))
        return cast(Line, line)

    def _new_line(self, view: View) -> Line:
        start, end = line_in_frame(view, self.start, self.end)
        length = math.dist(start, end)
        right, down = (end[0] - start[0]) / length, (end[1] - start[1]) / length
        return *start, right, down, length, (self.band or BAND) * math.sqrt(view.scales[0] * view.scales[1])

    def _read(self, view: View, pick: int) -> Reading:
        line, least = self._line(view), self.min_contrast or LEAST_STEPS * view.raster.step
        outcome, first, last = caliper.read_caliper(
            view.raster.samples,
            view.gains,
            line,
            least,
            not self.min_contrast,
            _SIGNS[self.polarity],
            pick,
            not self.band,
        )
        if outcome != caliper.FOUND:
            return self.nothing(_REASONS[outcome].format(self.polarity))
        unit, reach = view.unit * math.dist(self.start, self.end) / line[4], line[5] / 2 + 6 * view.scales[0]
        values = {"width": unit * (last - first)} if pick == caliper.PAIR else {}
        values["position"] = unit * (first + last) / 2
        return Reading(
            values,
            lambda: (
                Mark("found", [_point(line, at, -reach), _point(line, at, reach)]) for at in {first, last}
            ),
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
        return self._read(view, _PICKS[self.pick])


@settings
class WidthTool(_Caliper):
    """From the first edge on the line to the last, and where the middle between them lies: a strip, or a gap."""

    type: Literal["width"] = "width"

    @property
    def outputs(self) -> Sequence[str]:
        return "width", "position"

    def read(self, view: View) -> Reading:
        return self._read(view, caliper.PAIR)


def _point(line: Line, along: float, aside: float) -> Point:
    x, y, right, down = line[:4]
    return x + along * right - aside * down, y + along * down + aside * right
