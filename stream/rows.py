"""What a batch is backed by: records in the form that they came in, which nothing changes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import contains
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.errors import InputError
from streamcell.stream.packed import Packed
from streamcell.stream.times import TimeField
from streamcell.stream.values import column_of, floats_of, has_field, numbers_of

Record = dict[str, Any]
Selection = slice | Sequence[int]

EVERY_ROW = slice(None)

_PLAIN = (str, bytes, int, float, type(None), list, dict)
# An object of unknown size, such as a frame, is taken to be this large.
_OBJECT_BYTES = 8 * 2**20


def taken(items: Any, rows: Selection) -> Any:
    """These items of a sequence, which may be the same object."""
    if rows is EVERY_ROW:
        return items
    if isinstance(rows, slice) or isinstance(items, np.ndarray):
        return items[rows]
    if isinstance(items, Packed):
        return items[np.asarray(rows, np.intp)]
    return list(map(items.__getitem__, rows))


def listed(values: Any) -> list[Any]:
    """A column as a list, in which an array's numbers that are not finite are None."""
    if not isinstance(values, np.ndarray):
        return list(values)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, np.array(None))
    return values.tolist()  # type: ignore[no-any-return]


def floats_in(values: Any) -> NDArray[np.float64]:
    """A column as numbers; NaN where there is none."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return np.where(np.isfinite(values), values, np.nan).astype(np.float64, copy=False)
    return floats_of(listed(values))


class Rows(ABC):
    """Only the first three methods are needed. The others go through dicts unless they are given a faster way."""

    is_packed = False
    """The records are bytes in one buffer."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Selection) -> "Rows": ...

    @abstractmethod
    def records(self) -> list[Record]:
        """New dicts, which the caller may change."""

    @property
    def problems(self) -> Mapping[int, InputError]:
        """The rows that are no records. They are taken out before anything is read."""
        return {}

    @property
    def nbytes(self) -> int:
        """About how much memory stays in use for as long as these rows are kept."""
        return len(self) and len(self) * _size_of(self.take(slice(1)).records()[0])

    def column(self, name: str) -> list[Any]:
        return column_of(self.records(), name)

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        return numbers_of(self.records(), names)

    def rows_with(self, name: str) -> list[int]:
        return rows_with(self.records(), name)

    def times(self, field: TimeField) -> list[Any]:
        """Each row's milliseconds, or an InputError."""
        return field.milliseconds(self.column(field.field), self.column(field.clock) if field.clock else None)

    def original(self, row: int) -> object:
        """What a dead letter keeps of the row."""
        return self.take([row]).records()[0]

    def followed_by(self, others: Sequence["Rows"]) -> "Rows":
        parts = [self, *others]
        return RecordRows(
            list(chain.from_iterable(part.records() for part in parts)),
            list(chain.from_iterable(part.originals() or repeat(None, len(part)) for part in parts)),
        )

    def originals(self) -> list[Any] | None:
        """What the source delivered for each row, if that was not the record itself."""
        return None

    def for_keeping(self) -> "Rows":
        """The same rows without whatever can be worked out again. They are kept in case a step raises."""
        return self


class RecordRows(Rows):
    def __init__(self, records: list[Record], originals: list[Any] | None = None) -> None:
        self._records = records
        self._originals = originals

    def __len__(self) -> int:
        return len(self._records)

    def take(self, rows: Selection) -> "RecordRows":
        return RecordRows(taken(self._records, rows), self._originals and taken(self._originals, rows))

    def records(self) -> list[Record]:
        return list(map(dict.copy, self._records))

    def column(self, name: str) -> list[Any]:
        return column_of(self._records, name)

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        return numbers_of(self._records, names)

    def rows_with(self, name: str) -> list[int]:
        return rows_with(self._records, name)

    def original(self, row: int) -> object:
        original = self._originals and self._originals[row]
        return self._records[row] if original is None else original

    def originals(self) -> list[Any] | None:
        return self._originals


class ColumnRows(Rows):
    """Lists or arrays of one length, by name."""

    def __init__(self, columns: Mapping[str, Any], count: int | None = None) -> None:
        self._columns = columns
        self._count = len(next(iter(columns.values()), ())) if count is None else count
        if uneven := [name for name, column in columns.items() if len(column) != self._count]:
            raise InputError(
                f"the column {uneven[0]!r} has {len(columns[uneven[0]]):,} values, not {self._count:,}"
            )

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return 8 * self._count * len(self._columns)

    def take(self, rows: Selection) -> "ColumnRows":
        count = len(range(self._count)[rows] if isinstance(rows, slice) else rows)
        return ColumnRows({name: taken(column, rows) for name, column in self._columns.items()}, count)

    def records(self) -> list[Record]:
        rows = zip(*map(listed, self._columns.values()), strict=True) if self._columns else [()] * len(self)
        return list(map(dict, map(zip, repeat(self._columns), rows)))

    def column(self, name: str) -> list[Any]:
        if name in self._columns:
            return listed(self._columns[name])
        return super().column(name) if self._may_nest(name) else [None] * self._count

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        numbers = np.empty((self._count, len(names)))
        for place, name in enumerate(names):
            numbers[:, place] = floats_in(self._columns[name] if name in self._columns else self.column(name))
        return numbers

    def rows_with(self, name: str) -> list[int]:
        if name in self._columns:
            return list(range(self._count))
        return super().rows_with(name) if self._may_nest(name) else []

    def _may_nest(self, name: str) -> bool:
        return "." in name and any(name.startswith(f"{outer}.") for outer in self._columns)


def rows_with(records: Sequence[Record], name: str) -> list[int]:
    if "." in name:
        return [row for row, record in enumerate(records) if has_field(record, name)]
    if not any(map(contains, records, repeat(name))):
        return []
    return [row for row, record in enumerate(records) if name in record]


def _size_of(record: Record) -> int:
    sizes = (sys.getsizeof(v) if isinstance(v, _PLAIN) else _OBJECT_BYTES for v in record.values())
    return sys.getsizeof(record) + sum(sizes)
