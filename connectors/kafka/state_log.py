"""One task's partition of the state topic: a log of entries and checkpoints, cut into parts that fit.

A message's key is msgpack [step, key, part, parts] for an entry, and [null, start, part, parts] for a
checkpoint, where `start` is the first offset that the state at that checkpoint needs. All before it can go.
"""

from collections.abc import AsyncIterator
from itertools import starmap
from typing import Any, NamedTuple

import msgpack
from aiokafka import AIOKafkaConsumer, TopicPartition

from streamcell.connectors.kafka.clients import offset_range, read_range
from streamcell.connectors.kafka.producer_queue import BATCH_BYTES, ProducerQueue
from streamcell.stream.checkpoint import Checkpoint, Entry, EntryName
from streamcell.stream.errors import StreamcellError
from streamcell.stream.spill import Scratch

# Room for a message's framing and for the longest key.
_PART_OVERHEAD = 8 * 1024
_SLACK_BYTES = 2**20
# What a message costs on the broker beyond its value, counting its share of the transaction marker.
_MESSAGE_BYTES = 150
# Where each entry was last written, oldest first. There may be a million, so this is kept on disk.
_SCHEMA = "CREATE TABLE places (logged INTEGER PRIMARY KEY, name BLOB UNIQUE, offset, size)"
_MOST_REWRITES = 100_000


class _Place(NamedTuple):
    offset: int
    """At or before the item's first message."""
    logged: int
    """How many bytes the log had taken before it."""
    size: int


class _Item(NamedTuple):
    offset: int
    step: str | None
    key_or_start: Any
    data: bytes


class StateLog:
    def __init__(self, partition: TopicPartition, message_limit: int) -> None:
        self.partition = partition
        self.end = 0
        """After the last commit's messages, and not after any of the next one's."""
        self.first = 0
        """The first offset that the broker still holds."""
        self._message_limit = message_limit
        self._places = Scratch(_SCHEMA)
        self._snapshot = _Place(0, 0, 0)
        self._logged = 0
        self._live_bytes = 0
        self._logged_at_rewrite = 0

    @property
    def oldest_needed(self) -> _Place:
        oldest = self._places.run("SELECT offset, logged, size FROM places ORDER BY logged LIMIT 1")
        return min([self._snapshot, *starmap(_Place, oldest)])

    def close(self) -> None:
        self._places.close()

    async def last_checkpoint(self, consumer: AIOKafkaConsumer) -> tuple[Checkpoint, int] | None:
        """It and its `start`, found by reading back from the end."""
        present = (await offset_range(consumer, [self.partition]))[self.partition]
        self.first, self.end = present.start, present.stop
        window = 4
        while True:
            items = [item async for item in self._items(consumer, present[-window:]) if item.step is None]
            if items:
                return self._checkpoint(items[-1]), items[-1].key_or_start
            if window >= len(present):
                return None
            window *= 8

    async def load(self, consumer: AIOKafkaConsumer) -> AsyncIterator[Entry | Checkpoint]:
        last = await self.last_checkpoint(consumer)
        if last is None:
            return
        # If the start is gone, recovery sees what is missing and says so.
        async for item in self._items(consumer, range(max(last[1], self.first), self.end)):
            if item.step is None:
                checkpoint = self._checkpoint(item)
                self._note_checkpoint(checkpoint, item.offset, len(item.data))
                yield checkpoint
            else:
                entry = Entry(item.step, item.key_or_start, item.data)
                self._note_entry(entry, item.offset)
                yield entry

    def put(self, queue: ProducerQueue, entry: Entry) -> None:
        self._note_entry(entry, self.end)
        self._send(queue, entry.step, entry.key, entry.data)

    def put_checkpoint(self, queue: ProducerQueue, checkpoint: Checkpoint) -> None:
        data = checkpoint.pack()
        self._note_checkpoint(checkpoint, self.end, len(data))
        self._send(queue, None, self.oldest_needed.offset, data)

    def entries_to_rewrite(self) -> list[EntryName]:
        """The oldest entries, while the log behind them is over twice the state. The work is bounded."""
        names = []
        # What was logged since the last call is the best guess of what will be before the next.
        allowance = min(self._logged - self._logged_at_rewrite, 64 * _SLACK_BYTES) + _SLACK_BYTES
        self._logged_at_rewrite = self._logged
        for name, size in self._places.run(
            f"SELECT name, size FROM places WHERE logged < ? ORDER BY logged LIMIT {_MOST_REWRITES}",
            self._logged - 2 * self._live_bytes - _SLACK_BYTES,
        ):
            if allowance <= 0:
                break
            names.append(msgpack.unpackb(name, use_list=False))
            allowance -= size
        return names

    def _note_entry(self, entry: Entry, offset: int) -> None:
        name, size = msgpack.packb((entry.step, entry.key)), len(entry.data) + _MESSAGE_BYTES
        for (former_size,) in self._places.run("SELECT size FROM places WHERE name = ?", name):
            self._live_bytes -= former_size
        if entry.is_deletion:
            self._places.run("DELETE FROM places WHERE name = ?", name)
        else:
            self._places.run("REPLACE INTO places VALUES (?, ?, ?, ?)", self._logged, name, offset, size)
            self._live_bytes += size
        self._logged += size

    def _note_checkpoint(self, checkpoint: Checkpoint, offset: int, size: int) -> None:
        if checkpoint.is_snapshot:
            self._snapshot = _Place(offset, self._logged, size)
        self._logged += size + _MESSAGE_BYTES

    def _send(self, queue: ProducerQueue, step: str | None, key_or_start: Any, data: bytes) -> None:
        size = max(min(BATCH_BYTES, self._message_limit) - _PART_OVERHEAD, 1024)
        parts = range(0, len(data), size)
        for number, first in enumerate(parts):
            key = msgpack.packb([step, key_or_start, number, len(parts)])
            queue.add(self.partition, [key], [data[first : first + size]], self._message_limit)

    async def _items(self, consumer: AIOKafkaConsumer, offsets: range) -> AsyncIterator[_Item]:
        """Whole items only: the range may begin in the middle of one."""
        parts: list[bytes] = []
        first_offset = 0
        async for messages in read_range(consumer, self.partition, offsets):
            for message in messages:
                try:
                    step, key_or_start, number, count = msgpack.unpackb(message.key)
                except (ValueError, TypeError):
                    raise StreamcellError(
                        f"{self._origin(message.offset)} was not written by this streamcell; upgrade streamcell, "
                        "or give the pipeline another `name`"
                    ) from None
                if number == 0:
                    parts, first_offset = [], message.offset
                parts.append(message.value)
                if len(parts) == number + 1 == count:
                    data, parts = b"".join(parts), []
                    yield _Item(first_offset, step, key_or_start, data)

    def _checkpoint(self, item: _Item) -> Checkpoint:
        return Checkpoint.unpack(item.data, self._origin(item.offset))

    def _origin(self, offset: int) -> str:
        return f"the message at {self.partition.topic}:{self.partition.partition}:{offset}"
