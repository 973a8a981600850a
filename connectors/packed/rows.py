"""JSON and msgpack messages that stay bytes: read without a dict for each, and written by appending to them.

A scan checks every byte, and notes where the fields lie that steps have asked for so far. A field is decoded when it
is read. Whatever is malformed or unusual takes the codec's general way, which says what is wrong.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.connectors.packed.forms import FORMS, Form, Scan, Unusual
from streamcell.connectors.packed.joining import Piece, run_together
from streamcell.connectors.packed.names import Names
from streamcell.stream.batch import Batch
from streamcell.stream.fields import ABSENT, Ids, Sparse
from streamcell.stream.packed import NULL, Packed, longest, padded
from streamcell.stream.rows import Record, Rows, Selection
from streamcell.stream.values import column_of, floats_of

_MOST_NAMES = 4096
# Messages times names. More means short messages with few of very many fields, which take less memory as dicts.
_LARGEST_SCAN = 2**19
_LARGEST_MESSAGE = 2**20
_SCALARS = {str, int, float, bool, type(None)}


class Reader:
    """Remembers which fields of one source are asked for, so that a single scan finds them all."""

    def __init__(self, form: str) -> None:
        self.form = FORMS[form]
        self._names = Names()

    def rows(self, values: Sequence[Any]) -> "PackedRows | None":
        if len(values) * len(self._names.columns) > _LARGEST_SCAN:
            return None
        with suppress(Unusual, TypeError):  # a source may give text, not bytes
            if longest(messages := Packed.of(values)) <= _LARGEST_MESSAGE:
                return PackedRows(messages, self, self.scan(messages, ()))
        return None

    def appended(self, batch: Batch) -> Packed | None:
        """Each message that the batch came with and the fields added to it, if that is as encoding its record."""
        rows, added = batch.fields.rows, batch.fields.added
        if not (
            batch and isinstance(rows, PackedRows) and rows.form is self.form and batch.fields.opened is None
        ):
            return None
        try:
            scan = rows.scanned(list(added))
            if (scan.starts[:, [scan.names.columns[name] for name in added]] != NULL).any():
                return None
            fields = {name: _piece(self.form, column) for name, column in added.items()}
            return self.form.with_fields(rows.messages, scan.marks, fields)
        except (ValueError, TypeError, OverflowError):
            return None

    def scan(self, messages: Packed, wanted: Sequence[str]) -> Scan:
        names = self._names
        if not names.columns.keys() >= set(wanted):
            known = list(names.columns) if len(names.columns) < _MOST_NAMES else []
            names = self._names = Names([*known, *wanted])
        return self.form.scan(messages, names)


class PackedRows(Rows):
    is_packed = True

    def __init__(self, messages: Packed, reader: Reader, scan: Scan | None = None) -> None:
        self.messages = messages
        self.form = reader.form
        self._reader = reader
        self._scan = scan
        self._outer_values: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.messages)

    @property
    def nbytes(self) -> int:
        # The buffer also has what came between the messages, such as Kafka's headers.
        return len(self) and int(self.messages.ends.max() - self.messages.starts.min())

    def take(self, rows: Selection) -> "PackedRows":
        index = rows if isinstance(rows, slice) else np.asarray(rows, np.intp)
        scan = self._scan and Scan(self._scan.names, *(table[index] for table in self._scan[1:]))
        return PackedRows(self.messages[index], self._reader, scan)

    def records(self) -> list[Record]:
        return self.form.values(self.messages)

    def column(self, name: str) -> list[Any]:
        if not (outers := self._outers(name)):
            return self.form.values(self._items(name))
        if len(outers) > 1 or self._has(name):
            return super().column(name)
        (outer,) = outers
        if outer not in self._outer_values:
            inners = self.form.values(self._items(outer))
            self._outer_values[outer] = [inner if type(inner) is dict else {} for inner in inners]
        return column_of(self._outer_values[outer], name[len(outer) + 1 :])

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        self.scanned(names)
        numbers = np.empty((len(self), len(names)))
        for place, name in enumerate(names):
            items = self._items(name)
            if self._outers(name) or not self.form.read_numbers(
                items.data, items.starts, items.ends, numbers, place
            ):
                numbers[:, place] = floats_of(self.column(name))
        return numbers

    def rows_with(self, name: str) -> list[int]:
        if not self._outers(name):
            return np.flatnonzero(self._items(name).starts != NULL).tolist()
        return super().rows_with(name) if None in self.column(name) else list(range(len(self)))

    def original(self, row: int) -> object:
        return self.messages[row]

    def originals(self) -> list[bytes]:
        return self.messages.tolist()

    def followed_by(self, others: Sequence[Rows]) -> Rows:
        parts = [self, *(part for part in others if isinstance(part, PackedRows) and part.form is self.form)]
        if len(parts) <= len(others) or any(part._reader is not self._reader for part in parts):
            return super().followed_by(others)
        lengths = np.concatenate([part.messages.lengths for part in parts])
        data, ends = padded(*(run_together(part.messages) for part in parts)), lengths.cumsum()
        return PackedRows(Packed(data, ends - lengths, ends), self._reader)

    def for_keeping(self) -> "PackedRows":
        return PackedRows(self.messages, self._reader)

    def scanned(self, names: Sequence[str]) -> Scan:
        """A scan that has looked for these names."""
        if self._scan is None or not self._scan.names.columns.keys() >= set(names):
            self._scan = self._reader.scan(
                self.messages, [n for name in names for n in (name, *_prefixes(name))]
            )
        return self._scan

    def _items(self, name: str) -> Packed:
        scan = self.scanned([name])
        column = scan.names.columns[name]
        return Packed(self.messages.data, scan.starts[:, column], scan.ends[:, column])

    def _has(self, name: str) -> bool:
        return bool(self._items(name).starts.max(initial=NULL) != NULL)

    def _outers(self, name: str) -> list[str]:
        """The fields within which a dotted name could lie."""
        return list(filter(self._has, _prefixes(name)))


def _prefixes(name: str) -> list[str]:
    return [name[:end] for end, letter in enumerate(name) if letter == "." and end] if "." in name else []


def _piece(form: Form, column: Any) -> Piece:
    if type(column) is Ids:
        return form.numbered(f"{column.origin}:", column.offsets) or Piece(form.items(list(column)))
    if type(column) is Sparse:
        rows = [row for row, value in enumerate(column) if value is not ABSENT]
        present, (starts, ends) = (
            _piece(form, [column[row] for row in rows]).items,
            np.full((2, len(column)), NULL),
        )
        starts[rows], ends[rows] = present.starts, present.ends
        return Piece(Packed(present.data, starts, ends))
    is_numeric = isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf"
    if not (is_numeric or set(map(type, column)) <= _SCALARS):
        raise Unusual
    return Piece(form.items(column))
