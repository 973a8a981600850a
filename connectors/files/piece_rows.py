"""A table's rows as a batch's backing. They stay in columns, and become dicts only if a sink or a step asks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.connectors.tables import Piece
from streamcell.stream.errors import InputError
from streamcell.stream.rows import Record, Rows, Selection, taken
from streamcell.stream.times import TimeField

_CELL_BYTES = 50
_CELLS_IN_DICTS = 4_000_000


class Pieces:
    """Consecutive pieces under the flow's names for their columns. Each reading is done once, for all their rows."""

    def __init__(self, pieces: Sequence[Piece], aliases: Mapping[str, str], width: int) -> None:
        self._pieces, self._aliases, self.width = pieces, aliases, width
        self._starts = np.cumsum([0, *map(len, pieces)])
        self._read: dict[Any, Any] = {}
        self.problems: dict[int, InputError] = {
            int(start) + row: problem
            for start, piece in zip(self._starts, pieces, strict=False)
            for row, problem in piece.problems.items()
        }
        most = max(1, _CELLS_IN_DICTS // (width * max(map(len, pieces))))
        self._records = lru_cache(most)(lambda number: _respelt(pieces[number], aliases))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str) -> list[Any]:
        own = self._aliases.get(name, name)
        return self._joined(("column", own), lambda p: p.column(own) if p.may_have(own) else [None] * len(p))

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        own = tuple(self._aliases.get(name, name) for name in names)
        if own not in self._read:
            self._read[own] = np.full((len(self), len(own)), np.nan)
            for start, piece in zip(self._starts, self._pieces, strict=False):
                places = [place for place, name in enumerate(own) if piece.may_have(name)]
                columns = slice(None) if len(places) == len(own) else places
                self._read[own][start : start + len(piece), columns] = piece.numbers([own[p] for p in places])
        numbers: NDArray[np.float64] = self._read[own]
        return numbers

    def has(self, name: str) -> list[bool] | None:
        """For each row; None if no row has."""
        own = self._aliases.get(name, name)
        if not any(piece.may_have(own) for piece in self._pieces):
            return None
        return self._joined(("has", own), lambda piece: piece.has(own))

    def times(self, time: TimeField) -> list[Any]:
        field, clock = (name and self._aliases.get(name, name) for name in (time.field, time.clock))
        own = (
            time
            if (field, clock) == (time.field, time.clock)
            else replace(time, field=field or "", clock=clock)
        )
        absent = own.milliseconds([None])
        return self._joined(repr(own), lambda p: p.times(own) if p.may_have(own.field) else absent * len(p))

    def records(self, rows: NDArray[np.intp]) -> list[Record]:
        if len(self._pieces) == 1:
            return list(map(dict.copy, taken(self._records(0), rows.tolist())))
        records: list[Any] = [None] * len(rows)
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        order = np.argsort(numbers, kind="stable")
        places = (rows - self._starts[numbers])[order]
        for to, number, place in zip(order.tolist(), numbers[order].tolist(), places.tolist(), strict=True):
            records[to] = self._records(number)[place].copy()
        return records

    def as_written(self, row: int) -> bytes:
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return self._pieces[number].row_as_written(row - int(self._starts[number]))

    @cached_property
    def lines(self) -> NDArray[np.intp]:
        """Each row's line in the file; where there are no lines, its number from 1."""
        own = (piece.lines or range(piece.first + 1, piece.first + len(piece) + 1) for piece in self._pieces)
        return np.concatenate(
            [np.arange(each.start, each.stop) if type(each) is range else each for each in own]
        )

    def _joined(self, key: Any, read: Callable[[Piece], list[Any]]) -> list[Any]:
        if key not in self._read:
            parts = list(map(read, self._pieces))
            self._read[key] = parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))
        values: list[Any] = self._read[key]
        return values


class PieceRows(Rows):
    def __init__(self, pieces: Pieces, rows: range | NDArray[np.intp] | None = None) -> None:
        self._pieces = pieces
        self._rows = range(len(pieces)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: Selection) -> "PieceRows":
        if isinstance(rows, slice):
            return PieceRows(self._pieces, self._rows[rows])
        own, chosen = self._rows, np.asarray(rows, np.intp)
        return PieceRows(
            self._pieces, own.start + own.step * chosen if isinstance(own, range) else own[chosen]
        )

    @property
    def problems(self) -> Mapping[int, InputError]:
        if not (problems := self._pieces.problems):
            return {}
        return {place: problems[row] for place, row in enumerate(self._rows) if row in problems}

    @property
    def lines(self) -> NDArray[np.intp]:
        own = self._rows
        return self._pieces.lines[slice(own.start, own.stop, own.step) if isinstance(own, range) else own]

    @property
    def nbytes(self) -> int:
        return _CELL_BYTES * self._pieces.width * len(self)

    def records(self) -> list[Record]:
        own = self._rows
        return self._pieces.records(
            np.arange(own.start, own.stop, own.step) if isinstance(own, range) else own
        )

    def column(self, name: str) -> list[Any]:
        return self._of(self._pieces.column(name))

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        numbers = self._pieces.numbers(names)
        own: Any = self._rows
        return numbers[own.start : own.stop].copy() if self._is_span else numbers[np.asarray(own, np.intp)]

    def rows_with(self, name: str) -> list[int]:
        has = self._pieces.has(name)
        return [] if has is None else np.flatnonzero(self._of(has)).tolist()

    def times(self, field: TimeField) -> list[Any]:
        return self._of(self._pieces.times(field))

    def original(self, row: int) -> object:
        return self._pieces.problems.get(int(self._rows[row])) or super().original(row)

    def followed_by(self, others: Sequence[Rows]) -> Rows:
        alike = [
            rows for rows in (self, *others) if isinstance(rows, PieceRows) and rows._pieces is self._pieces
        ]
        if len(alike) <= len(others):
            return super().followed_by(others)
        return PieceRows(self._pieces, np.concatenate([np.asarray(rows._rows, np.intp) for rows in alike]))

    @property
    def _is_span(self) -> bool:
        return isinstance(self._rows, range) and self._rows.step == 1

    def _of(self, values: list[Any]) -> list[Any]:
        own: Any = self._rows
        return values[own.start : own.stop] if self._is_span else taken(values, np.asarray(own).tolist())


def _respelt(piece: Piece, columns: Mapping[str, str]) -> list[Record]:
    """Records with the flow's spelling of each column, in the column's place. A bad row's is empty."""
    records: list[Any] = piece.records()
    for row in piece.problems:
        records[row] = {}
    if not columns:
        return records
    names = {column: column if column in columns else name for name, column in columns.items()}
    respelt = [dict(zip(map(names.get, record, record), record.values(), strict=True)) for record in records]
    for name, column in columns.items():
        # A nested field, or a column that the flow spells in two ways, is copied.
        if name != column and (names[column] != name or "." in column):
            for record, value in zip(respelt, piece.column(column), strict=True):
                if value is not None:
                    record[name] = value
    return respelt
