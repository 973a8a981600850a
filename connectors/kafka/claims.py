"""The flow's keys topic, on which tasks claim keys. It has one partition, so all agree on whose claim came first.

A message's key is msgpack [kind, name], and its value msgpack [offset, task]. The offset is null, except in a copy
that outlasts the trimming of the claim at that offset. A null task releases the key.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

import msgpack
from aiokafka import AIOKafkaConsumer, TopicPartition

from streamcell.connectors.kafka.admin import Admin
from streamcell.connectors.kafka.clients import offset_range, open_consumer, translated, trying_to
from streamcell.connectors.kafka.producer_queue import BATCH_BYTES, ProducerQueue, open_producer_queue
from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.spill import Scratch

# A task that lags by more queries about unknown keys than this may answer one a second time.
REMEMBERED_QUERIES = 100_000
_PAGE = 2000
# A row without a task is a release, kept for a while so that a copy made before it is not taken for a claim.
_SCHEMA = "CREATE TABLE claims (key TEXT PRIMARY KEY, offset, task, released) WITHOUT ROWID"

Claim = tuple[str, str]
"""("key", a key), or ("query", its id) for a query about a key that nobody has yet."""


class Place(NamedTuple):
    offset: int
    task: int


def send_claims(
    queue: ProducerQueue, topic: str, claims: Mapping[Claim, tuple[int | None, int | None]]
) -> None:
    values = list(map(msgpack.packb, claims.values()))
    queue.add(TopicPartition(topic, 0), list(map(msgpack.packb, claims)), values, BATCH_BYTES)


class Claims:
    """One worker's copy of the topic. It has all of the flow's keys, so they are kept on disk."""

    def __init__(self, consumer: AIOKafkaConsumer, queue: ProducerQueue, topic: str, start: int) -> None:
        self.counts = Counter[int]()
        """How many keys each task has."""
        self._keys = Scratch(_SCHEMA)
        self._queries: OrderedDict[str, Place] = OrderedDict()
        self._opened_at = self._start = self._position = self._purged = start
        self._consumer, self._queue = consumer, queue
        self._partition = TopicPartition(topic, 0)
        self._has_read = asyncio.Event()

    def first(self, claim: Claim) -> Place | None:
        kind, name = claim
        if kind == "query":
            return self._queries.get(name)
        rows = self._keys.run("SELECT offset, task FROM claims WHERE key = ? AND task NOT NULL", name)
        return Place(*rows[0]) if rows else None

    def pages(self) -> Iterator[dict[str, Place]]:
        query = (
            f"SELECT key, offset, task FROM claims WHERE key > ? AND task NOT NULL ORDER BY key LIMIT {_PAGE}"
        )
        last = ""
        while rows := self._keys.run(query, last):
            yield {key: Place(offset, task) for key, offset, task in rows}
            last = rows[-1][0]

    async def follow(self) -> None:
        with translated(f"read {self._partition.topic}"):
            while True:
                # Raises once the producer has failed, which only opening the claims again fixes.
                await self._queue.wait_for_room()
                await self._read_more()

    async def catch_up(self, end: int) -> None:
        while (before := self._position) < end:
            async with trying_to(f"read {self._partition.topic}"):
                while self._position == before:
                    await self._read_more()

    async def claim(self, claims: Collection[Claim], task: int) -> None:
        """Afterwards each has a first claim, which may be another task's."""
        await self._send(dict.fromkeys(claims, (None, task)))

    async def release(self, keys: Collection[str]) -> None:
        await self._send({("key", key): (None, None) for key in keys})

    async def trim(self, admin: Admin) -> None:
        """Once most of the topic is of no use any more, copy the rest to its end and delete what was there."""
        end = self._position
        if end - self._start <= 2 * (self.counts.total() + len(self._queries)) + REMEMBERED_QUERIES:
            return
        await self._send({("query", id_): place for id_, place in self._queries.items()})
        for page in self.pages():
            await self._send({("key", key): place for key, place in page.items()})
        await admin.trim({self._partition: end})
        self._start = end

    def close(self) -> None:
        self._keys.close()

    async def _send(self, claims: Mapping[Claim, tuple[int | None, int | None]]) -> None:
        """Returns when they have been read back."""
        if claims:
            send_claims(self._queue, self._partition.topic, claims)
            end = (await self._queue.seal())[self._partition]
            async with trying_to(f"read {self._partition.topic}"):
                while self._position < end:
                    self._has_read.clear()
                    await self._has_read.wait()

    async def _read_more(self) -> None:
        for message in (await self._consumer.getmany(timeout_ms=2000, max_records=_PAGE)).get(
            self._partition, ()
        ):
            kind, name = msgpack.unpackb(message.key)
            offset, task = msgpack.unpackb(message.value)
            if kind == "key":
                self._note_key(name, message.offset if offset is None else offset, task)
            elif offset is None or offset < self._opened_at:
                # A copy of one that was read, and may be forgotten, would push a later one out.
                place = Place(message.offset if offset is None else offset, task)
                self._queries[name] = min(place, self._queries.get(name, place))
            self._position = message.offset + 1
        while len(self._queries) > REMEMBERED_QUERIES:
            self._queries.popitem(last=False)
        if self._position - self._purged > 2 * (self.counts.total() + REMEMBERED_QUERIES):
            self._keys.run("DELETE FROM claims WHERE task IS NULL AND released < ?", self._purged)
            self._purged = self._position
        self._has_read.set()
        # A fetch that is at hand is handed out without a pause, and heartbeats share this loop.
        await asyncio.sleep(0)

    def _note_key(self, key: str, offset: int, task: int | None) -> None:
        rows = self._keys.run("SELECT offset, task, released FROM claims WHERE key = ?", key)
        first, owner, released = rows[0] if rows else (-1, None, -1)
        if task is not None and (offset < released or (owner is not None and first <= offset)):
            return
        self._keys.run(
            "REPLACE INTO claims VALUES (?, ?, ?, ?)", key, offset, task, offset if task is None else released
        )
        if owner is not None:
            self.counts[owner] -= 1
        if task is not None:
            self.counts[task] += 1


@asynccontextmanager
async def open_claims(kafka: Kafka, topic: str) -> AsyncIterator[Claims]:
    """The caller runs `follow`."""
    partition = TopicPartition(topic, 0)
    async with open_consumer(kafka, fetch_max_wait_ms=2000) as consumer, open_producer_queue(kafka) as queue:
        present = (await offset_range(consumer, [partition]))[partition]
        consumer.assign([partition])
        consumer.seek(partition, present.start)
        with closing(Claims(consumer, queue, topic, present.start)) as claims:
            # Without the claims so far, each restart would make them all again.
            await claims.catch_up(present.stop)
            yield claims
