"""What text tables and sheets share: rows of cells below a header."""

import struct
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, repeat, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.connectors.tables.cells import (
    Mark,
    decimal_votes,
    mostly_numbers,
    text_of,
    values_of,
    without_unit,
)
from streamcell.connectors.tables.layout import Kind, Layout, Row, kind_of
from streamcell.connectors.tables.piece import Piece, Reader
from streamcell.connectors.tables.plain import PlainLines
from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, UnreadableRecord, counted

_SUMMARIES = "Total|Totals|Grand Total|Sum|Summe|Gesamt|Average|Mean|Итого|合计|合計"
_SUMMARY_CELLS = {
    form + end
    for word in _SUMMARIES.split("|")
    for form in (word, word.upper(), word.lower())
    for end in ("", ":")
}


Columns = Sequence[Sequence[Any]] | PlainLines
"""The cells at each place in a row."""


class GridPiece(Piece):
    def __init__(
        self,
        grid: "Grid",
        cells: Columns,
        lines: Sequence[int],
        problems: dict[int, UnreadableRecord],
        progress: float,
    ) -> None:
        super().__init__(len(lines), problems, progress)
        self._grid = grid
        self.cells, self.lines = cells, lines

    def column(self, name: str) -> list[Any]:
        place = self._grid.layout.places[name]
        return self._grid.values(self.cells[place], place)

    def may_have(self, name: str) -> bool:
        return name in self._grid.layout.places

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        together, values = self._read_together(names, as_floats=True)
        if not together or len(together) < len(set(names)):
            return super().numbers(names)
        # This is twice as fast as NumPy's own reading of a list.
        numbers = np.frombuffer(struct.pack(f"{len(values)}d", *values)).reshape(len(self), -1)
        order = {name: place for place, name in enumerate(together)}
        return self._usable(numbers.take([order[name] for name in names], axis=1))

    def records(self) -> list[Record | UnreadableRecord]:
        names = self._grid.columns
        together, values = self._read_together(names, as_floats=False)
        columns = {name: values[place :: len(together)] for place, name in enumerate(together)}
        rows = zip(*(columns.get(name) or self.column(name) for name in names), strict=True)
        records: list[Record | UnreadableRecord] = list(map(dict, map(zip, repeat(names), rows)))
        for row, problem in self.problems.items():
            records[row] = problem
        return records

    def _read_together(self, names: Sequence[str], as_floats: bool) -> tuple[list[str], list[Any]]:
        """Those of the columns that one call can parse, and their values row after row."""
        grid, places = self._grid, self._grid.layout.places
        numeric = sorted(
            {name for name in names if places[name] in grid.bare_numbers}, key=places.__getitem__
        )
        if not (numeric and isinstance(self.cells, PlainLines)):
            return [], []
        own = [places[name] for name in numeric]
        text = self.cells.cells(own)
        if (b"." in text or b"," in text) and len(set(map(grid.mark, own))) > 1:
            return [], []
        values = mostly_numbers(text, len(self) * len(own), partial(grid.mark, own[0]), as_floats)
        return ([], []) if values is None else (numeric, values)

    def as_written(self) -> Iterator[bytes]:
        for row in zip(*self.cells, strict=True):
            yield ",".join(map(str, row)).rstrip(",").encode(errors="replace")


class Grid(Reader):
    def __init__(self, name: str, layout: Layout, decimal: Mark | None, doubts_points: bool) -> None:
        """With `doubts_points`, 1.234 alone does not show that the point is the decimal mark."""
        self.layout = layout
        self.columns = list(layout.places)
        self.unnamed = [
            name for name, place in layout.places.items() if layout.header[place : place + 1] == [""]
        ]
        self._name = name
        self._decimal = decimal
        self._doubts_points = doubts_points
        self._marks: dict[int, Mark] = {}
        self.bare_numbers = {p for p in layout.places.values() if not (self.is_text(p) or p in layout.units)}
        """The places of the columns of numbers that carry no unit."""
        self.lead = min(layout.places.values())
        self._needed = max(layout.places.values()) + 1
        self._head = list(zip_longest(*(row.cells for row in layout.head), fillvalue=""))
        leads = Counter(str(cell).strip() for cell in self._head_cells(self.lead))
        self._summaries = {cell for cell in _SUMMARY_CELLS if leads[cell] < 2}
        self.odd_leads = {"", *self._summaries, *layout.header[self.lead : self.lead + 1]}
        self.odd_leads |= {f"\ufeff{cell}" for cell in self.odd_leads}
        self.odd_leads_are_words = not any("-" <= cell[:1] <= "9" for cell in self.odd_leads)

    @cached_property
    def likely_mark(self) -> Mark:
        """By the first rows alone."""
        cells = chain.from_iterable(row.cells for row in self.layout.head[:20])
        return self._decimal or decimal_votes(cells)[0] or "."

    @cached_property
    def words(self) -> list[str]:
        """What the first rows have in place of a number, such as "Bad"."""
        cells = set(chain.from_iterable(map(self._head_cells, self.bare_numbers)))
        words = (cell for cell in cells if not "0" <= cell[-1:] <= "9")
        return sorted(word for word in words if kind_of(word) in (Kind.TEXT, Kind.NO_VALUE))

    @abstractmethod
    def pieces(self) -> Iterator[GridPiece]: ...

    def is_text(self, place: int) -> bool:
        return self.layout.kinds.get(place, Kind.NUMBER) is not Kind.NUMBER

    def values(self, cells: Sequence[Any], place: int) -> list[Any]:
        return values_of(self._bare(cells, place), partial(self.mark, place), self.is_text(place))

    def _head_cells(self, place: int) -> Sequence[Any]:
        return self._head[place] if place < len(self._head) else ()

    def _bare(self, cells: Sequence[Any], place: int) -> Sequence[Any]:
        return without_unit(cells, self.layout.units[place]) if place in self.layout.units else cells

    def are_all_data(self, cells: Columns) -> bool:
        """Whether whole columns can be taken as they are: no row is empty, a comment, a header or a total."""
        if self.layout.annotations and not self.layout.annotations.isdisjoint(cells[0]):
            return False
        if isinstance(cells, PlainLines) and self.odd_leads_are_words and cells.starts_with_digits(self.lead):
            return True
        return self.odd_leads.isdisjoint(map(str.strip, map(str, cells[self.lead])))

    def gather(self, rows: Iterable[Row], progress: float) -> Iterator[GridPiece]:
        """The piece that these rows make, if any of them is data."""
        kept: list[list[Any]] = []
        lines, problems = [], {}
        width = self.layout.width
        for line, cells, original, problem in rows:
            if cells and cells[0] in self.layout.annotations:
                continue
            lead = str(cells[self.lead]).strip() if len(cells) > self.lead else ""
            if not problem and lead in self.odd_leads:
                texts = [" ".join(text_of(str(cell)).split()) for cell in cells]
                if not any(texts) or texts == self.layout.header:
                    continue
                if lead in self._summaries:
                    if self.layout.kinds.get(self.lead) in (Kind.NUMBER, Kind.TIME):
                        continue
                    problem = f"starts with {lead!r}, so it is taken for a summary of other rows"
            if problem := problem or self._misfit(cells):
                data = None if original is None else self.as_bytes(original)
                problems[len(kept)] = UnreadableRecord(f"line {line} of {self._name} {problem}", data)
                cells = []
            kept.append(cells if len(cells) == width else (cells + [""] * width)[:width])
            lines.append(line)
        if kept:
            yield GridPiece(self, list(zip(*kept, strict=True)), lines, problems, progress)

    def as_bytes(self, original: str) -> bytes:
        return original.encode()

    def _misfit(self, cells: list[Any]) -> str | None:
        """With a cell too few or too many, the others may be in the wrong columns."""
        is_short = len(cells) < self._needed and not self.layout.has_short_rows
        if is_short or any(str(cell).strip() for cell in cells[self.layout.width :]):
            return f"has {counted(len(cells), 'cell')}, and the table has {counted(self._needed, 'column')}"
        return None

    def mark(self, place: int) -> Mark:
        if place not in self._marks:
            own = self._bare(self._head_cells(place), place)
            self._marks[place] = self._decimal or decimal_votes(own)[0] or self._usual_mark
        return self._marks[place]

    @cached_property
    def _usual_mark(self) -> Mark:
        doubtful = None
        for columns in chain([self._head], (piece.cells for piece in self.pieces())):
            mark, example = decimal_votes(chain.from_iterable(map(self._bare, columns, count())))
            if mark or (example and "." in example and not self._doubts_points):
                return mark or "."
            doubtful = doubtful or example
        if doubtful:
            raise InputError(
                f"{self._name} has numbers such as {doubtful}, and none that shows whether the mark is for "
                'decimals or thousands; set `decimal` to "," or "."'
            )
        return "."
