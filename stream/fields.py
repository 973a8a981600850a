"""A batch's fields: the rows that it came with, and over them the columns that were added since."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.rows import Record, RecordRows, Rows, Selection, floats_in, listed, rows_with, taken
from streamcell.stream.values import column_of, numbers_of, unshared_within

ABSENT: Any = object()


class Sparse(list[Any]):
    """A column that holds ABSENT for the rows without the field."""


class Ids:
    """A column of `<origin>:<offset>`. A sink can write it without making the texts."""

    __slots__ = ("offsets", "origin")

    def __init__(self, origin: str, offsets: Sequence[int]) -> None:
        self.origin, self.offsets = origin, offsets

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[str]:
        origin = self.origin
        return iter([f"{origin}:{offset}" for offset in self.offsets])


class Fields:
    """No column is changed once it is here, so copies share them. Dicts exist only once `open` is called."""

    __slots__ = ("added", "opened", "rows")

    def __init__(self, rows: Rows, added: dict[str, Any], opened: Sequence[Record] | None = None) -> None:
        self.rows = rows
        self.added = added
        self.opened = opened
        """Whole records that a step may change. They then stand in place of `rows` and `added`."""

    def open(self) -> tuple[Record, ...]:
        if self.opened is None:
            # The rows come again if a step raises, and an earlier step's sink may not have written them yet.
            self.opened, self.added = self.own_records(), {}
        self.opened = tuple(self.opened)  # copies nothing the second time
        return self.opened

    def own_records(self) -> list[Record]:
        return unshared_within(self.records())

    def records(self) -> list[Record]:
        """New dicts, whose nested values are for reading only."""
        if self.opened is not None:
            return list(map(dict.copy, self.opened))
        records = self.rows.records()
        for name, column in self.added.items():
            _put(records, name, column)
        return records

    def column(self, name: str) -> list[Any]:
        if self.opened is not None:
            return column_of(self.opened, name)
        if (column := self.added.get(name)) is None:
            return column_of(self.records(), name) if self._may_nest(name) else self.rows.column(name)
        if type(column) is Sparse:
            return [None if value is ABSENT else value for value in column]
        return listed(column)

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        if self.opened is not None:
            return numbers_of(self.opened, names)
        own = [place for place, name in enumerate(names) if name in self.added or self._may_nest(name)]
        if not own:
            return self.rows.numbers(names)
        numbers = np.empty((len(self.rows), len(names)))
        if others := [place for place in range(len(names)) if place not in own]:
            numbers[:, others] = self.rows.numbers([names[place] for place in others])
        for place in own:
            column = self.added.get(names[place])
            numbers[:, place] = floats_in(
                column if isinstance(column, np.ndarray) else self.column(names[place])
            )
        return numbers

    def rows_with(self, name: str) -> list[int]:
        if self.opened is not None:
            return rows_with(self.opened, name)
        if (column := self.added.get(name)) is None:
            return rows_with(self.records(), name) if self._may_nest(name) else self.rows.rows_with(name)
        if type(column) is Sparse:
            return [row for row, value in enumerate(column) if value is not ABSENT]
        return list(range(len(self.rows)))

    def add(self, name: str, values: Iterable[Any]) -> None:
        column = values if isinstance(values, np.ndarray | Sparse) else list(values)
        if len(column) != len(self.rows):
            raise ValueError(f"{len(column)} values were added as {name!r} to {len(self.rows)} records")
        if self.opened is None:
            self.added[name] = column
        else:
            _put(self.opened, name, column)

    def add_at(self, name: str, values: Mapping[int, Any]) -> None:
        column = Sparse([ABSENT] * len(self.rows))
        if self.opened is None and (present := self.rows_with(name)):
            before = self.column(name)
            values = {row: before[row] for row in present} | dict(values)
        for row, value in values.items():
            column[row] = value
        self.add(name, column)

    def take(self, rows: Selection) -> "Fields":
        added = {name: _take(column, rows) for name, column in self.added.items()}
        return Fields(self.rows.take(rows), added, None if self.opened is None else taken(self.opened, rows))

    def copy(self) -> "Fields":
        return Fields(self.rows, self.added.copy(), None if self.opened is None else self.own_records())

    @staticmethod
    def joined(parts: Sequence["Fields"]) -> "Fields":
        """Those of several partitions at intake, where each has the same few added columns."""
        added = {name: list(chain(*(part.added[name] for part in parts))) for name in parts[0].added}
        return Fields(parts[0].rows.followed_by([part.rows for part in parts[1:]]), added)

    @staticmethod
    def of(records: list[Record]) -> "Fields":
        return Fields(RecordRows(list(map(dict.copy, records))), {}, records)

    def _may_nest(self, name: str) -> bool:
        return "." in name and any(name.startswith(f"{outer}.") for outer in self.added)


def _take(column: Any, rows: Selection) -> Any:
    if type(column) is Ids:
        return Ids(column.origin, taken(column.offsets, rows))
    return Sparse(taken(column, rows)) if type(column) is Sparse else taken(column, rows)


def _put(records: Sequence[Record], name: str, column: Any) -> None:
    if type(column) is Sparse:
        for record, value in zip(records, column, strict=True):
            if value is not ABSENT:
                record[name] = value
    else:
        values = listed(column) if isinstance(column, np.ndarray) else column
        for record, value in zip(records, values, strict=True):
            record[name] = value
