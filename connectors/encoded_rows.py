"""JSON and msgpack messages that stay bytes: read without a dict for each, and written by appending to them.

Each message is decoded into a struct whose fields are the names that the stream has shown so far. That checks every
byte at half the cost of a dict, and only the fields that steps have asked for are kept. Whatever is unusual takes the
codec's general way, which says what is wrong.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat
from operator import add, attrgetter, itemgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamcell.stream.batch import Batch
from streamcell.stream.fields import ABSENT, Ids, Sparse
from streamcell.stream.rows import Record, Rows, Selection, listed, taken
from streamcell.stream.values import column_of, extend_with_numbers

_MOST_NAMES = 512
_LARGEST_MESSAGE = 2**20
_SCALARS = {str, int, float, bool, type(None), msgspec.UnsetType}
_FORMATS: dict[str, Any] = {"json": msgspec.json, "msgpack": msgspec.msgpack}
_DECODERS = {name: module.Decoder().decode for name, module in _FORMATS.items()}
_JSON, _MSGPACK = msgspec.json.Encoder(), msgspec.msgpack.Encoder()
_FIXMAP, _MAP16, _MAP32 = 0x80, 0xDE, 0xDF
_SHORT_HEADS = [bytes([_FIXMAP + n] if n < 16 else [_MAP16, 0, n]) for n in range(31)]
_UNFIT = (ValueError, TypeError, OverflowError, RecursionError)


def _plain_value(depth: int) -> Any:
    """Both of a format's decoders read such values alike. Binary data, times and deeper nesting are left out."""
    scalar: Any = str | int | float | bool | None
    inner: Any = depth and _plain_value(depth - 1)
    return scalar | list[inner] | dict[str, inner] if depth else scalar


def _struct(names: Sequence[str], kind: Any, default: object) -> Any:
    attributes = {f"f{number}": name for number, name in enumerate(names)}
    fields = [(attribute, kind, default) for attribute in attributes]
    return msgspec.defstruct("Record", fields, rename=attributes, forbid_unknown_fields=True, gc=False)


class _Shape:
    def __init__(self, form: str, names: Sequence[str], wanted: list[str]) -> None:
        struct = _struct(names, _plain_value(3), None)
        self.form = form
        self.decode: Callable[[bytes], Any] = _FORMATS[form].Decoder(struct).decode
        self.attributes = {name: f"f{number}" for number, name in enumerate(names)}
        self.wanted = wanted
        """The fields that have been asked for."""

    def columns(self, values: list[bytes]) -> dict[str, list[Any]]:
        """Each struct is freed at once, so that the next reuses its memory while that is in the CPU's cache."""
        structs, names = map(self.decode, values), self.wanted
        if not names:
            deque(structs, maxlen=0)
            return {}
        found = map(attrgetter(*map(self.attributes.__getitem__, names)), structs)
        flat = list(chain.from_iterable(found) if len(names) > 1 else found)
        return {name: flat[place :: len(names)] for place, name in enumerate(names)}


class ShapeReader:
    """Learns the names of one source's fields."""

    def __init__(self, form: str) -> None:
        self._shape = _Shape(form, (), [])
        self._can_learn = True

    def rows(self, values: list[Any]) -> "EncodedRows | None":
        try:
            if max(map(len, values)) > _LARGEST_MESSAGE:
                return None
            return EncodedRows(values, self._shape, self._shape.columns(values))
        except _UNFIT as error:
            is_new_name = str(error).startswith("Object contains unknown field")
        return self.rows(values) if is_new_name and self._can_learn and self._learn(values) else None

    def _learn(self, values: list[bytes]) -> bool:
        shape = self._shape
        try:
            names = dict.fromkeys(chain(shape.attributes, *map(_DECODERS[shape.form], values)))
        except _UNFIT:
            return False
        if len(names) == len(shape.attributes) or set(map(type, names)) != {str}:
            return False
        self._can_learn = len(names) <= _MOST_NAMES
        try:
            self._shape = _Shape(shape.form, list(names), shape.wanted.copy()) if self._can_learn else shape
        except _UNFIT:  # a name with a quote or a control character
            self._can_learn = False
        return self._can_learn


class EncodedRows(Rows):
    def __init__(self, values: list[bytes], shape: _Shape, columns: dict[str, list[Any]]) -> None:
        self.values = values
        self.shape = shape
        self._columns = columns

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.values))

    def take(self, rows: Selection) -> "EncodedRows":
        return EncodedRows(
            taken(self.values, rows),
            self.shape,
            {name: taken(column, rows) for name, column in self._columns.items()},
        )

    def records(self) -> list[Record]:
        return list(map(_DECODERS[self.shape.form], self.values))

    def column(self, name: str) -> list[Any]:
        if not (outers := self._outers(name)):
            return self._flat([name])[0].copy()
        if len(outers) > 1 or name in self.shape.attributes:
            return super().column(name)
        inners = [inner if type(inner) is dict else {} for inner in self._flat(outers)[0]]
        return column_of(inners, name[len(outers[0]) + 1 :])

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        numbers = array("d")
        for name, column in zip(names, self._flat(names), strict=True):
            extend_with_numbers(numbers, self.column(name) if self._outers(name) else column)
        return np.frombuffer(numbers).reshape(len(names), len(self)).T.copy()

    def rows_with(self, name: str) -> list[int]:
        if name not in self.shape.attributes and not self._outers(name):
            return []
        # A struct does not tell a null from a field that is not there.
        return super().rows_with(name) if None in self.column(name) else list(range(len(self)))

    def original(self, row: int) -> bytes:
        return self.values[row]

    def originals(self) -> list[bytes]:
        return self.values

    def followed_by(self, others: Sequence[Rows]) -> Rows:
        parts = [
            self,
            *(part for part in others if isinstance(part, EncodedRows) and part.shape is self.shape),
        ]
        if len(parts) <= len(others):
            return super().followed_by(others)
        shared = [name for name in self._columns if all(name in part._columns for part in parts)]
        columns = {name: list(chain(*(part._columns[name] for part in parts))) for name in shared}
        return EncodedRows(list(chain(*(part.values for part in parts))), self.shape, columns)

    @property
    def may_hold_empty_records(self) -> bool:
        return all(None in column for column in self._columns.values())

    def for_keeping(self) -> "EncodedRows":
        return EncodedRows(self.values, self.shape, {})

    def _flat(self, names: Sequence[str]) -> list[list[Any]]:
        shape = self.shape
        if lacking := [name for name in names if name in shape.attributes and name not in self._columns]:
            shape.wanted = list(dict.fromkeys([*shape.wanted, *lacking]))
            self._columns = shape.columns(self.values)
        return [self._columns.get(name) or [None] * len(self) for name in names]

    def _outers(self, name: str) -> list[str]:
        """The fields within which a dotted name could lie."""
        if "." not in name:
            return []
        return [
            name[:end]
            for end, letter in enumerate(name)
            if letter == "." and name[:end] in self.shape.attributes
        ]


def appended(batch: Batch, form: str) -> list[bytes] | None:
    """Each message that the batch came with and the fields added to it, if that is as encoding its record."""
    rows, added = batch.fields.rows, batch.fields.added
    if not (isinstance(rows, EncodedRows) and rows.shape.form == form and batch.fields.opened is None):
        return None
    if any(name in rows.shape.attributes and rows.rows_with(name) for name in added):
        return None
    try:
        return _json_with(rows, added) if form == "json" else _msgpack_with(rows, added)
    except _UNFIT:
        return None


@lru_cache(maxsize=256)
def _tail_struct(names: tuple[str, ...]) -> Any:
    return _struct(names, Any, msgspec.UNSET)


def _scalars(column: Any) -> Any:
    """The values, with UNSET where a row has none. Raises TypeError for any that needs the codec's own care."""
    if type(column) is Ids or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
        return listed(column)
    if type(column) is Sparse:
        column = [msgspec.UNSET if value is ABSENT else value for value in column]
    if not set(map(type, column)) <= _SCALARS:
        raise TypeError
    return column


def _json_with(rows: EncodedRows, added: dict[str, Any]) -> list[bytes] | None:
    def bodies() -> Iterator[bytes]:
        return map(bytes.removesuffix, rows.values, repeat(b"}"))

    # Each must be one line that ends in its brace, and hold something for a comma to follow.
    lines = b"".join(rows.values)
    if b"\n" in lines or b"\r" in lines or set(map(itemgetter(-1), rows.values)) != {ord("}")}:
        return None
    if rows.may_hold_empty_records and b"{" in map(bytes.strip, bodies()):
        return None
    pieces: list[Any] = [bodies()]
    closing = b""
    for name, column in added.items():
        opening, closing = b"%b,%b:" % (closing, _JSON.encode(name)), b""
        if type(column) is Ids:
            pieces += repeat(opening + _JSON.encode(f"{column.origin}:")[:-1]), _texts(column.offsets)
            closing = b'"'
        elif type(column) is Sparse:
            before, comma, named = opening.partition(b",")
            texts = [b"" if v is msgspec.UNSET else comma + named + _JSON.encode(v) for v in _scalars(column)]
            pieces += repeat(before), texts
        else:
            pieces += repeat(opening), _texts(_scalars(column))
    return list(map(b"".join, zip(*pieces, repeat(closing + b"}"), strict=False)))


def _texts(values: Sequence[Any]) -> list[bytes]:
    return _JSON.encode_lines(values).split(b"\n")


def _msgpack_with(rows: EncodedRows, added: dict[str, Any]) -> list[bytes]:
    tails = map(_tail_struct(tuple(added)), *map(_scalars, added.values()))
    pairs = rows.values, list(map(_MSGPACK.encode, tails))
    heads = [list(map(itemgetter(0), maps)) for maps in pairs]
    if max(map(max, heads)) < _MAP16:
        counts = map(add, *heads)
        return [
            b"".join((_SHORT_HEADS[count - 2 * _FIXMAP], own[1:], tail[1:]))
            for count, own, tail in zip(counts, *pairs, strict=True)
        ]
    return list(map(_joined_maps, *pairs))


def _joined_maps(first: bytes, second: bytes) -> bytes:
    count, bodies = 0, []
    for packed in (first, second):
        start = 3 if packed[0] == _MAP16 else 5 if packed[0] == _MAP32 else 1
        count += int.from_bytes(packed[1:start]) if start > 1 else packed[0] - _FIXMAP
        bodies.append(packed[start:])
    head = _SHORT_HEADS[count] if count < len(_SHORT_HEADS) else bytes([_MAP16]) + count.to_bytes(2)
    return b"".join((head, *bodies))
