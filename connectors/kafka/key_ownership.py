"""Makes sure that a key has one model, though its records may turn up in two partitions.

The first task to meet a key claims it on the flow's keys topic. That topic has one partition, so all workers
agree on whose claim came first. A message's key is msgpack [kind, name], and its value msgpack [offset, task].
The offset is null, except in a copy that outlasts the trimming of the claim at that offset.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

import msgpack
from aiokafka import AIOKafkaConsumer, TopicPartition

from streamcell.connectors.kafka.admin import Admin
from streamcell.connectors.kafka.clients import offset_range, open_consumer, translated, trying_to
from streamcell.connectors.kafka.producer_queue import BATCH_BYTES, ProducerQueue, open_producer_queue
from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import shown
from streamcell.stream.state import KeyedState

# A task that lags by more queries about unknown keys than this may answer one a second time.
REMEMBERED_QUERIES = 100_000

Claim = tuple[str, str]
"""("key", a key), or ("query", its id) for a query about a key that nobody has yet."""


def send_claims(queue: ProducerQueue, topic: str, claims: Mapping[Claim, tuple[int | None, int]]) -> None:
    keys, values = list(map(msgpack.packb, claims)), list(map(msgpack.packb, claims.values()))
    queue.add(TopicPartition(topic, 0), keys, values, BATCH_BYTES)


class KeyOwnership:
    """One worker's copy of the keys topic."""

    def __init__(self, consumer: AIOKafkaConsumer, queue: ProducerQueue, topic: str, start: int) -> None:
        self.first: dict[Claim, tuple[int, int]] = {}
        """The offset and the task of the first claim to each."""
        self._queries: deque[Claim] = deque()
        self._start = start
        self._consumer = consumer
        self._queue = queue
        self._partition = TopicPartition(topic, 0)
        self._has_read = asyncio.Event()

    async def follow(self) -> None:
        with translated(f"read {self._partition.topic}"):
            while True:
                # Raises once the producer has failed, which only opening the claims again fixes.
                await self._queue.wait_for_room()
                await self.read_more()

    async def read_more(self) -> None:
        for message in (await self._consumer.getmany(timeout_ms=2000)).get(self._partition, ()):
            claim = msgpack.unpackb(message.key, use_list=False)
            offset, task = msgpack.unpackb(message.value)
            place = (message.offset if offset is None else offset, task)
            if claim[0] == "query" and claim not in self.first:
                self._queries.append(claim)
            self.first[claim] = min(place, self.first.get(claim, place))
        while len(self._queries) > REMEMBERED_QUERIES:
            del self.first[self._queries.popleft()]
        self._has_read.set()

    async def claim(self, claims: Collection[Claim], task: int) -> None:
        """Claim those that nobody has, and wait until each has a first claim."""
        if unknown := [claim for claim in claims if claim not in self.first]:
            send_claims(self._queue, self._partition.topic, dict.fromkeys(unknown, (None, task)))
            await self._queue.seal()
            async with trying_to(f"read {self._partition.topic}"):
                while unknown := [claim for claim in unknown if claim not in self.first]:
                    self._has_read.clear()
                    await self._has_read.wait()

    async def trim(self, admin: Admin) -> None:
        """Delete the claims to forgotten queries, once they are most of the topic. Those to keys are copied first."""
        if len(self._queries) < REMEMBERED_QUERIES:
            return
        end = self.first[self._queries[0]][0]
        if end - self._start > 2 * len(self.first):
            keys = {claim: place for claim, place in self.first.items() if place[0] < end}
            send_claims(self._queue, self._partition.topic, keys)
            await self._queue.seal()
            await admin.trim({self._partition: end})
            self._start = end


class OwnKeys(Operator):
    """Lets through only what belongs to one task."""

    def __init__(self, ownership: KeyOwnership, task: int, admin: Admin) -> None:
        self._ownership = ownership
        self._admin = admin
        self._task = task
        self._own: set[str] = set()

    @property
    def state_name(self) -> str:
        return "(keys)"

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if batch.is_query:
            return await self._own_queries(batch)
        if not self._own.issuperset(batch.keys):
            batch = await self._own_samples(batch)
        if batch.labels and not self._own.issuperset(batch.labels.keys):
            rows = [
                row for row, key in enumerate(batch.labels.keys) if self._owner(key) in (self._task, None)
            ]
            batch.labels, batch.labels_due = batch.labels.select(rows), batch.labels_due[rows]
        return batch

    async def _own_samples(self, batch: Batch) -> Batch:
        new = set(batch.keys) - self._own
        await self._ownership.claim([("key", key) for key in new], self._task)
        self._own.update(key for key in new if self._owner(key) == self._task)
        return batch.reject(
            {
                row: f"the key {shown(key)} has its model in partition {self._owner(key)} and also turned up in "
                f"partition {self._task}; produce each key to one partition, or set one_task = true in the flow"
                for row, key in enumerate(batch.keys)
                if key not in self._own
            }
        )

    async def _own_queries(self, batch: Batch) -> Batch:
        """Every task reads every query, and exactly one must answer it."""
        if self._task == 0:
            await self._ownership.trim(self._admin)
        first = self._ownership.first
        pairs = [
            (("key", key), ("query", id_)) for key, id_ in zip(batch.keys, batch.column("_id"), strict=True)
        ]
        await self._ownership.claim([query for key, query in pairs if key not in first], self._task)
        owners = [min(first[claim] for claim in pair if claim in first)[1] for pair in pairs]
        return batch.select([row for row, owner in enumerate(owners) if owner == self._task])

    def _owner(self, key: str) -> int | None:
        return self._ownership.first.get(("key", key), (0, None))[1]


@asynccontextmanager
async def open_key_ownership(kafka: Kafka, topic: str) -> AsyncIterator[KeyOwnership]:
    """The caller runs `follow`."""
    partition = TopicPartition(topic, 0)
    async with open_consumer(kafka, fetch_max_wait_ms=2000) as consumer, open_producer_queue(kafka) as queue:
        present = (await offset_range(consumer, [partition]))[partition]
        consumer.assign([partition])
        consumer.seek(partition, present.start)
        claims = KeyOwnership(consumer, queue, topic, present.start)
        # Without the claims so far, each restart would make them all again.
        async with trying_to(f"read {topic}"):
            while await consumer.position(partition) < present.stop:
                await claims.read_more()
        yield claims
