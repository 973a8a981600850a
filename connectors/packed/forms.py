"""What differs between JSON and msgpack when messages are read in place and appended to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from streamcell.connectors.packed import json_scan, msgpack_scan
from streamcell.connectors.packed.joining import Piece, joined, run_together
from streamcell.connectors.packed.names import Names
from streamcell.stream.packed import NULL, PADDING, Packed, Places, longest, padded
from streamcell.stream.rows import listed

_MOST_FIXMAP_FIELDS, _MOST_MAP16_FIELDS = 15, 2**16 - 1


class Unusual(ValueError):
    """The codec's general way must take these, and says what is wrong if anything is."""


class Scan(NamedTuple):
    names: Names
    starts: Places
    """A row for each message and a column for each name: where its value starts."""
    ends: Places
    marks: Places
    """What appending needs to know of each message."""


class Form(ABC):
    name: str
    decode: Callable[[Any], Any]
    read_numbers: Callable[..., bool]
    split: Callable[..., bool]

    @abstractmethod
    def scan(self, messages: Packed, names: Names) -> Scan: ...

    @abstractmethod
    def array(self, items: Packed) -> bytes:
        """An array of those that are not None, of which there is at least one."""

    @abstractmethod
    def encode(self, column: Any) -> bytes: ...

    @abstractmethod
    def with_fields(self, messages: Packed, marks: Places, fields: dict[str, Piece]) -> Packed: ...

    @abstractmethod
    def around(self, text: str, digits: int) -> tuple[bytes, bytes]:
        """What stands before and after so many digits, in a string of `text` and them."""

    def _scan(self, kernel: Callable[..., bool], messages: Packed, names: Names, spare: Any) -> Scan:
        starts, ends = np.full((2, len(messages), len(names.columns)), NULL)
        found = starts, ends, np.empty(len(messages), np.int64)
        if not kernel(
            messages.data, messages.starts, messages.ends, names.spellings, names.entries, *found, spare
        ):
            raise Unusual
        return Scan(names, *found)

    def items(self, column: Any) -> Packed:
        """Each value of a column of scalars, encoded."""
        array, (starts, ends) = padded(self.encode(column)), np.empty((2, len(column)), np.int64)
        if not self.split(array, starts, ends):
            raise Unusual
        return Packed(array, starts, ends)

    def values(self, items: Packed) -> list[Any]:
        """The reverse, with None where there is no item."""
        present = np.flatnonzero(items.starts != NULL)
        found: list[Any] = self.decode(self.array(items)) if len(present) else []
        if len(found) == len(items):
            return found
        column = [None] * len(items)
        for row, value in zip(present.tolist(), found, strict=True):
            column[row] = value
        return column

    def numbered(self, text: str, numbers: Sequence[int]) -> Piece | None:
        """Strings of `text` and a number, without making them, if the numbers are all as long."""
        digits = JSON.items(
            np.arange(numbers.start, numbers.stop, numbers.step) if type(numbers) is range else numbers
        )
        lengths = digits.lengths
        return Piece(digits, *self.around(text, int(lengths[0]))) if (lengths == lengths[0]).all() else None


class _Json(Form):
    name = "json"
    decode = staticmethod(msgspec.json.Decoder().decode)
    read_numbers, split = staticmethod(json_scan.read_numbers), staticmethod(json_scan.split)

    def scan(self, messages: Packed, names: Names) -> Scan:
        return self._scan(
            json_scan.scan, messages, names, np.empty(longest(messages) + len(PADDING), np.uint8)
        )

    def array(self, items: Packed) -> bytes:
        return b"".join((b"[", run_together(items, b",")[1:], b"]"))

    def encode(self, column: Any) -> bytes:
        if isinstance(column, np.ndarray) and column.dtype.kind in "fi":
            return orjson.dumps(
                np.ascontiguousarray(column, f"{column.dtype.kind}8"), option=orjson.OPT_SERIALIZE_NUMPY
            )
        return orjson.dumps(column if type(column) is list else listed(column))

    def with_fields(self, messages: Packed, marks: Places, fields: dict[str, Piece]) -> Packed:
        named = [
            Piece(items, b",%b:%b" % (orjson.dumps(name), before), after)
            for name, (items, before, after) in fields.items()
        ]
        body, brace = Packed(messages.data, messages.starts, marks), Packed(messages.data, marks, marks + 1)
        return joined([Piece(body), *named, Piece(brace)])

    def around(self, text: str, digits: int) -> tuple[bytes, bytes]:
        return orjson.dumps(text)[:-1], b'"'


class _Msgpack(Form):
    name = "msgpack"
    decode = staticmethod(msgspec.msgpack.Decoder().decode)
    read_numbers, split = staticmethod(msgpack_scan.read_numbers), staticmethod(msgpack_scan.split)

    def scan(self, messages: Packed, names: Names) -> Scan:
        return self._scan(msgpack_scan.scan, messages, names, np.empty(msgpack_scan.DEEPEST, np.int64))

    def array(self, items: Packed) -> bytes:
        count = int(np.count_nonzero(items.starts != NULL))
        return b"".join((bytes([msgpack_scan.ARRAY32]), count.to_bytes(4), run_together(items)))

    def encode(self, column: Any) -> bytes:
        return msgspec.msgpack.encode(column if type(column) is list else listed(column))

    def with_fields(self, messages: Packed, marks: Places, fields: dict[str, Piece]) -> Packed:
        counts = marks + sum(piece.items.starts != NULL for piece in fields.values())
        if counts.max() > _MOST_MAP16_FIELDS:
            raise Unusual
        is_short = counts <= _MOST_FIXMAP_FIELDS
        # Each head is the last one or three bytes of a big-endian word.
        words = (counts + np.where(is_short, msgpack_scan.FIXMAP, msgpack_scan.MAP16 << 16)).astype(">u4")
        ends = np.arange(4, 4 * len(counts) + 1, 4)
        heads = Packed(padded(words), ends - np.where(is_short, 1, 3), ends)
        old_heads = np.where(messages.data[messages.starts] == msgpack_scan.MAP16, 3, 1)
        named = [
            Piece(items, msgspec.msgpack.encode(name) + before, after)
            for name, (items, before, after) in fields.items()
        ]
        bodies = Packed(messages.data, messages.starts + old_heads, messages.ends)
        return joined([Piece(heads), Piece(bodies), *named])

    def around(self, text: str, digits: int) -> tuple[bytes, bytes]:
        return msgspec.msgpack.encode(text + "0" * digits)[:-digits], b""


JSON = _Json()
FORMS = {form.name: form for form in (JSON, _Msgpack())}
