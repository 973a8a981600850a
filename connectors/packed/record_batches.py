"""The records within Kafka's record batches (message format 2), to and from columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from streamcell.connectors.packed.primitives import DATA, NUMBER, PLACES, ROOM, byte, compiled_for, copy
from streamcell.stream.jit import inlined
from streamcell.stream.packed import NULL, Bytes, Packed, Places, padded

# Of a record's length, attributes, two deltas, two more lengths and its count of headers.
_FEWEST_FRAMING_BYTES, _MOST_FRAMING_BYTES = 7, 36


class Body(NamedTuple):
    """What follows a batch's header, decompressed, and what its records need from that header."""

    records: Any
    record_count: int
    base_offset: int
    base_timestamp: int
    is_stamped_by_broker: bool
    """All its records have the `base_timestamp`."""


class Records(NamedTuple):
    offsets: Places
    stamps: Places
    keys: Packed
    values: Packed

    def part(self, rows: slice) -> "Records":
        return Records._make(column[rows] for column in self)


_HEAD = np.dtype([(name, np.int64) for name in ("size", *Body._fields[1:])])


@inlined
def _read_varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """Its value, and its end, which is past `end` if it is malformed."""
    zigzag = shift = 0
    while at < end and shift < 64:
        zigzag |= (byte(data, at) & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte(data, at - 1) < 0x80:
            return ((zigzag >> 1) & (2**63 - 1)) ^ -(zigzag & 1), at
    return NULL, end + 1


@inlined
def _read_span(data: Any, at: int, end: int) -> tuple[int, int, int]:
    """The start and end of bytes that follow their length, and what comes next."""
    length, at = _read_varint(data, at, end)
    if length < 0:
        return NULL, NULL, at
    return at, at + length, at + length if length <= end - at else end + 1


@compiled_for(DATA, numba.from_dtype(_HEAD)[::1], *[PLACES] * 6)
def _unpack(
    data: Any,
    heads: Any,
    offsets: Any,
    stamps: Any,
    key_starts: Any,
    key_ends: Any,
    starts: Any,
    ends: Any,
) -> bool:
    row = after = 0
    for number in range(len(heads)):
        head = heads[number]
        last = after + head["size"]
        for _ in range(head["record_count"]):
            at, end, after = _read_span(data, after, last)
            if at == NULL or after > last:
                return False
            delay, at = _read_varint(data, at + 1, end)
            delta, at = _read_varint(data, at, end)
            offsets[row] = head["base_offset"] + delta
            stamps[row] = head["base_timestamp"] + (0 if head["is_stamped_by_broker"] else delay)
            key_starts[row], key_ends[row], at = _read_span(data, at, end)
            starts[row], ends[row], at = _read_span(data, at, end)
            if at >= end:
                return False
            row += 1
        if after != last:
            return False
    return True


def unpack(bodies: Sequence[Body]) -> Records:
    """Raises ValueError if a batch is malformed."""
    heads = np.array([(len(body.records), *body[1:]) for body in bodies], _HEAD)
    data, counts = padded(*(body.records for body in bodies)), heads["record_count"]
    if ((counts >= 0) & (_FEWEST_FRAMING_BYTES * counts <= heads["size"])).all():
        columns = offsets, stamps, *spans = list(np.empty((6, counts.sum()), np.int64))
        if _unpack(data, heads, *columns):
            return Records(offsets, stamps, Packed(data, *spans[:2]), Packed(data, *spans[2:]))
    raise ValueError("a record does not fit its batch")


@inlined
def _varint_bytes(value: int) -> int:
    size, rest = 1, (value ^ (value >> 63)) >> 6
    while rest:
        size, rest = size + 1, rest >> 7
    return size


@inlined
def _write_varint(out: Any, at: int, value: int) -> int:
    zigzag = np.uint64((value << 1) ^ (value >> 63))
    while zigzag >= np.uint64(0x80):
        out[np.uint64(at)] = zigzag | np.uint64(0x80)
        at, zigzag = at + 1, zigzag >> np.uint64(7)
    out[np.uint64(at)] = zigzag
    return at + 1


@compiled_for(ROOM, NUMBER, NUMBER, NUMBER, PLACES, DATA, PLACES, PLACES, DATA, PLACES, PLACES, DATA)
def _pack(
    out: Any,
    room: int,
    before: int,
    base_timestamp: int,
    stamps: Any,
    keys: Any,
    key_starts: Any,
    key_ends: Any,
    values: Any,
    starts: Any,
    ends: Any,
    headers: Any,
) -> tuple[int, int]:
    at = 0
    for row in range(len(stamps)):
        delay, key, value = stamps[row] - base_timestamp, key_starts[row], starts[row]
        key_size, size = key_ends[row] - key, ends[row] - value
        length = 1 + _varint_bytes(delay) + _varint_bytes(before + row) + len(headers)
        length += _varint_bytes(key_size) + key_size + _varint_bytes(size) + size
        if before + row and at + _varint_bytes(length) + length > room:
            return row, at
        at = _write_varint(out, _write_varint(out, at, length), 0)
        at = _write_varint(out, _write_varint(out, at, delay), before + row)
        at = _write_varint(out, at, NULL if key == NULL else key_size)
        at = copy(out, at, keys, key, key_size) if key_size else at
        at = copy(out, _write_varint(out, at, NULL if value == NULL else size), values, value, size)
        at = copy(out, at, headers, 0, len(headers))
    return len(stamps), at


def pack(
    stamps: Places, keys: Packed, values: Packed, headers: bytes, room: int, before: int, base_timestamp: int
) -> tuple[int, Bytes]:
    """As many as fit in `room`, to follow `before` others, and their bytes. A batch's first record always fits.

    `headers` are those of every record, encoded.
    """
    if not len(stamps) == len(keys) == len(values):
        raise ValueError(f"there are {len(stamps)} times and {len(keys)} keys for {len(values)} messages")
    sizes = keys.lengths + values.lengths + (_MOST_FRAMING_BYTES + len(headers))
    out = np.empty(max(sizes[0], min(room, sizes.sum())), np.uint8)
    columns = keys.data, keys.starts, keys.ends, values.data, values.starts, values.ends
    count, size = _pack(out, room, before, base_timestamp, stamps, *columns, np.frombuffer(headers, np.uint8))
    return count, out[:size]
