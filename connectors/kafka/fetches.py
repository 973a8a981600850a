"""Hands out what a fetch brought as columns, and no more bytes at a time than the fetch asked for.

An object for each record would be most of the work of a simple flow. And a fetch is bounded before it is
decompressed, so it may hold a thousand times as much.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import google_crc32c
import numpy as np
from aiokafka import codec, errors

from streamcell.connectors.packed.loading import KERNELS

if TYPE_CHECKING:
    from streamcell.connectors.packed.record_batches import Records

Batches = Iterator[tuple[Any, bool]]
"""aiokafka's record batches, each with whether it has records to hand out."""

# A batch's length after this field, its format, its checksum, and its count of records.
_HEADER, _LENGTH_END, _CHECKSUM_END = struct.Struct(">8xi4xbI36xi"), 12, 21
_STAMPED_BY_BROKER = 0x08
_DECOMPRESSORS: dict[int, Callable[[Any], Any]] = dict(
    enumerate((codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode), 1)
)


class Message(NamedTuple):
    offset: int
    timestamp: int
    key: Any
    value: Any
    headers: Any = ()


class Messages(Sequence[Message]):
    def __init__(self, *columns: Any) -> None:
        self.columns = columns
        """In the order of a message's fields."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return Message(*(column[index] for column in self.columns))

    def __iter__(self) -> Iterator[Message]:
        return map(Message, *self.columns) if self.columns else iter(())


def unread(
    data: bytes, batches: Callable[[bool], Batches], position: int, most_bytes: int, with_headers: bool
) -> "Unread":
    """`data` starts with a whole batch, wherever in it the position is. `batches` reads it, checking sums if asked."""
    found = [] if with_headers else _batches_in(data)
    if KERNELS.pay_for(sum(batch.record_count for batch in found)):
        return _PackedUnread(batches(False), position, most_bytes, found)
    return _ObjectUnread(batches(True), position, most_bytes, 4 + with_headers)


class _BatchBytes(NamedTuple):
    checksum: int
    checked: memoryview
    record_count: int


def _batches_in(data: bytes) -> list[_BatchBytes]:
    """The whole ones, or none if any has a format from before Kafka 0.11."""
    found, start, view = [], 0, memoryview(data)
    while start + _HEADER.size <= len(data):
        length, version, checksum, count = _HEADER.unpack_from(data, start)
        end = start + _LENGTH_END + length
        if version != 2 or end < start + _HEADER.size:
            return []
        if end <= len(data):
            found.append(_BatchBytes(checksum, view[start + _CHECKSUM_END : end], count))
        start = end
    return found


class Unread:
    """What is left of one fetch."""

    def __init__(self, batches: Batches, position: int, most_bytes: int) -> None:
        self.position = self._batch_end = position
        self.is_used_up = False
        self._batches, self._most_bytes = batches, most_bytes

    def take(self, most_records: int) -> Messages:
        raise NotImplementedError


class _ObjectUnread(Unread):
    """No Python code runs for a record, and each is freed as soon as it is read."""

    def __init__(self, batches: Batches, position: int, most_bytes: int, width: int) -> None:
        super().__init__(batches, position, most_bytes)
        self._width = width
        self._fields_of = attrgetter(*list(Message.__annotations__)[:width])
        self._records: Iterator[Any] | None = None
        self._usual_bytes = most_bytes

    def take(self, most_records: int) -> Messages:
        fields: list[Any] = []
        width, room, places = self._width, self._most_bytes, most_records
        while room >= 0 and places and (records := self._records or self._open_batch()):
            wanted = min(places, 1 + room // self._usual_bytes)
            part = list(chain.from_iterable(map(self._fields_of, islice(records, wanted))))
            if part:
                size = sum(map(len, filter(None, part[2::width] + part[3::width])))
                self._usual_bytes, self.position = 1 + size * width // len(part), part[-width] + 1
                room, places = room - size, places - len(part) // width
                fields += part
            if len(part) < wanted * width:
                self._records, self.position = None, self._batch_end
        self.is_used_up = room >= 0 and places > 0
        return Messages(*(fields[place::width] for place in range(width)))

    def _open_batch(self) -> Iterator[Any] | None:
        for batch, is_wanted in self._batches:
            start = self.position
            self._batch_end = max(start, batch.next_offset)
            if is_wanted:
                self._records = dropwhile(lambda record: record.offset < start, batch)  # noqa: B023
                return self._records
            self.position = self._batch_end
        return None


class _PackedUnread(Unread):
    """A kernel finds the records of many batches at once, and their values stay in one buffer."""

    def __init__(self, batches: Batches, position: int, most_bytes: int, found: list[_BatchBytes]) -> None:
        super().__init__(batches, position, most_bytes)
        self._unopened = found[::-1]
        self._left: Records | None = None

    def take(self, most_records: int) -> Messages:
        while self._unopened and not self._left:
            self._unpack()
        taken = Messages()
        if left := self._left:
            sizes = left.values[:most_records].lengths.cumsum()
            count = 1 + int(np.searchsorted(sizes[:-1], self._most_bytes))
            offsets, stamps, keys, values = left.part(slice(count))
            span = range(offsets[0], offsets[-1] + 1)
            taken = Messages(
                span if len(span) == count else offsets.tolist(), stamps.tolist(), keys.tolist(), values
            )
            self._keep(left, count)
        self.position = taken[-1].offset + 1 if self._left else self._batch_end
        self.is_used_up = not (self._left or self._unopened)
        return taken

    def _keep(self, records: "Records", first: int) -> None:
        self._left = records.part(slice(first, None)) if first < len(records.offsets) else None

    def _unpack(self) -> None:
        from streamcell.connectors.packed.record_batches import Body, unpack

        wanted, room = [], self._most_bytes
        while self._unopened and room > 0:
            checksum, checked, count = self._unopened.pop()
            # With the CPU's own instruction, it takes a tenth of aiokafka's time.
            if google_crc32c.value(checked) != checksum:
                raise errors.CorruptRecordException(
                    f"a batch after offset {self._batch_end} has a wrong checksum"
                )
            (batch, is_wanted), records = next(self._batches), checked[_HEADER.size - _CHECKSUM_END :]
            self._batch_end = max(self._batch_end, batch.next_offset)
            if is_wanted and count:
                if compression := batch.compression_type:
                    records = _DECOMPRESSORS[compression](records)
                by_broker = bool(batch.attributes & _STAMPED_BY_BROKER)
                stamp = batch.max_timestamp if by_broker else batch.first_timestamp
                wanted.append(Body(records, count, batch.base_offset, stamp, by_broker))
                room -= len(records)
        try:
            found = unpack(wanted)
        except ValueError as error:
            raise errors.CorruptRecordException(f"after offset {self.position}, {error}") from None
        self._keep(found, int(np.searchsorted(found.offsets, self.position)))
