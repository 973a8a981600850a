"""A large block of plain CSV lines, whose numbers and times Polars parses. It rounds as float() does."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamcell.connectors.tables.frames import instants
from streamcell.connectors.tables.grid import Grid, GridPiece
from streamcell.connectors.tables.piece import Piece
from streamcell.connectors.tables.plain import PlainLines, without_quotes
from streamcell.stream.times import TimeField


class TypedPiece(GridPiece):
    """Whatever Polars would read otherwise than the rest of this package is left to that."""

    def __init__(self, grid: Grid, data: bytes, separator: str, frame: pl.DataFrame, progress: float) -> None:
        Piece.__init__(self, frame.height, {}, progress)
        self._grid, self._data, self._separator, self._frame = grid, data, separator, frame

    @classmethod
    def of(cls, grid: Grid, text: bytes, separator: str, progress: float) -> Self | None:
        """None unless each line is one whole row of data, with a number or a known word in each numeric cell."""
        width = grid.layout.width
        if b"\0" in text or not (data := without_quotes(text, separator)):
            return None
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=separator,
                quote_char=None,
                schema={str(p): pl.Float64 if p in grid.bare_numbers else pl.String for p in range(width)},
                null_values=grid.words or None,
                decimal_comma=grid.likely_mark == ",",
            )
        except pl.exceptions.PolarsError:
            return None
        # Polars fills a short row with nulls, and reads a point as a decimal mark beside the comma.
        if frame[:, -1].has_nulls() and _count(data, separator) != (width - 1) * frame.height:
            return None
        if b"\r" in data and _has_lone_return(data):
            return None
        if grid.likely_mark == "," and b"." in data:
            texts = (series for series in frame if series.dtype == pl.String)
            if _count(data, ".") != sum(text.str.count_matches(".", literal=True).sum() for text in texts):
                return None
        lead = frame[:, grid.lead]
        if lead.has_nulls() or (lead.dtype == pl.String and _has_odd(lead, grid)):
            return None
        return cls(grid, data, separator, frame, progress)

    @cached_property
    def cells(self) -> PlainLines:  # type: ignore[override]
        data = self._data.replace(b"\r\n", b"\n") if b"\r" in self._data else self._data
        lines = PlainLines.of(data.removesuffix(b"\n") + b"\n", self._separator, self._grid.layout.width)
        assert lines
        return lines

    def column(self, name: str) -> list[Any]:
        place = self._grid.layout.places[name]
        if (series := self._frame[:, place]).dtype != pl.String or series.has_nulls():
            return super().column(name)
        return self._grid.values(series.to_list(), place)

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        grid = self._grid
        places = [grid.layout.places[name] for name in names]
        if not (places and grid.bare_numbers.issuperset(places)) or (
            grid.likely_mark.encode() in self._data and any(grid.mark(p) != grid.likely_mark for p in places)
        ):
            return super().numbers(names)
        columns = pl.DataFrame({str(order): self._frame[:, place] for order, place in enumerate(places)})
        return self._usable(columns.to_numpy(order="c", writable=True))

    def times(self, time: TimeField) -> list[Any]:
        return instants(self._frame[:, self._grid.layout.places[time.field]], time) or super().times(time)


def _count(data: bytes, letter: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(letter)))


def _has_lone_return(data: bytes) -> bool:
    letters = np.frombuffer(data, np.uint8)
    return data.endswith(b"\r") or bool(
        (letters[np.flatnonzero(letters == ord("\r")) + 1] != ord("\n")).any()
    )


def _has_odd(lead: pl.Series, grid: Grid) -> bool:
    if grid.odd_leads_are_words and str(lead.min()) >= "-" and str(lead.max()) < ":":
        return False
    return not grid.odd_leads.isdisjoint(map(str.strip, lead.unique()))
