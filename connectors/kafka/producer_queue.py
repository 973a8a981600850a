"""Messages on their way to Kafka: a queue bounded in bytes, and the pump that sends and commits it."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from aiokafka import AIOKafkaProducer, TopicPartition

from streamcell.connectors.kafka.clients import BrokerFault, open_producer, trying_to
from streamcell.connectors.kafka.internals import PackedBatch, RecordBatch
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.packed.loading import KERNELS
from streamcell.stream.codec import Headers
from streamcell.stream.packed import Packed

# Half of Kafka's default message limit.
BATCH_BYTES = 512 * 1024
# More than a batch's and a record's own framing, with our header.
FRAMING_BYTES = 200
QUEUE_BYTES = 8 * 2**20
_VERSION = "streamcell-version"
_HEADERS = [(_VERSION, b"1")]
# The same as a record has them. A count or a length under 64 is one byte of twice its value.
_PACKED_HEADERS = b"\x02" + b"".join(bytes([2 * len(part)]) + part for part in (_VERSION.encode(), b"1"))
# aiokafka's sequence numbers turn negative at 2**31.
MOST_RECORDS = 2**30

_Batch = RecordBatch | PackedBatch


@dataclass
class _Parcel:
    """What was added between two seals: one transaction."""

    batches: dict[TopicPartition, deque[_Batch]] = field(default_factory=dict)
    ends: dict[TopicPartition, int] = field(default_factory=dict)
    last_step: Callable[[], Awaitable[object]] | None = None
    sealed: asyncio.Future[dict[TopicPartition, int]] | None = None


class ProducerQueue:
    """What is added while a request is in flight leaves together in the next, so nothing waits for a timer."""

    def __init__(self, producer: AIOKafkaProducer, is_transactional: bool) -> None:
        self.producer = producer
        self.queued_bytes = 0
        self._is_transactional = is_transactional
        self._parcels = deque([_Parcel()])
        self._has_work = asyncio.Event()
        self._has_progressed = asyncio.Event()
        self._failure: Exception | None = None
        self._records_sent = 0

    async def wait_for_room(self, limit: int = QUEUE_BYTES) -> None:
        while self.queued_bytes > limit and not self._failure:
            self._has_progressed.clear()
            await self._has_progressed.wait()
        if self._failure:
            raise self._failure

    def add(
        self,
        partition: TopicPartition,
        keys: Sequence[bytes | None],
        values: Sequence[bytes],
        message_limit: int,
        times: Sequence[int] | None = None,
        headers: Sequence[Headers] | None = None,
    ) -> None:
        if not values:
            return
        batches = self._parcels[-1].batches.setdefault(partition, deque())
        last, limit = batches[-1] if batches else None, min(BATCH_BYTES, message_limit)
        stamps = times or [int(time.time() * 1000)] * len(values)
        new_batch: partial[_Batch]
        if not headers and (isinstance(last, PackedBatch) or KERNELS.pay_for(len(values))):
            messages: Any = np.array(stamps, np.int64), Packed.of(keys), Packed.of(values), _PACKED_HEADERS
            new_batch = partial(PackedBatch, limit, self._is_transactional)
        else:
            own = [[*_HEADERS, *each] for each in headers] if headers else [_HEADERS] * len(values)
            messages = stamps, keys, values, own
            new_batch = partial(RecordBatch, limit, 0, is_transactional=self._is_transactional)
        done = 0
        if last and type(last) is new_batch.func:
            self.queued_bytes -= last.size()
            done = last.fill(messages, 0)
            self.queued_bytes += last.size()
        while done < len(values):
            batches.append(batch := new_batch())
            done = batch.fill(messages, done)
            self.queued_bytes += batch.size()
        self._has_work.set()

    def seal(
        self, last_step: Callable[[], Awaitable[object]] | None = None
    ) -> asyncio.Future[dict[TopicPartition, int]]:
        """Deliver what was added so far, take `last_step`, and commit. Gives the offsets after what was sent."""
        parcel = self._parcels[-1]
        parcel.last_step, parcel.sealed = last_step, asyncio.get_running_loop().create_future()
        # An error also reaches the next write, so nobody need ever look at this one.
        parcel.sealed.add_done_callback(lambda sealed: sealed.cancelled() or sealed.exception())
        if self._failure:
            parcel.sealed.set_exception(self._failure)
        self._parcels.append(_Parcel())
        self._has_work.set()
        return parcel.sealed

    async def pump(self) -> None:
        try:
            while True:
                await self._deliver(self._parcels[0])
                self._parcels.popleft()
        except Exception as error:
            self._failure = error
            self._has_progressed.set()
            for parcel in self._parcels:
                if parcel.sealed and not parcel.sealed.done():
                    parcel.sealed.set_exception(error)

    async def _deliver(self, parcel: _Parcel) -> None:
        if self._records_sent > MOST_RECORDS:
            raise BrokerFault("the producer has used up its sequence numbers and is being replaced")
        if self._is_transactional:
            # Only a change of the client's state: the broker learns of the transaction with its first batch.
            async with trying_to("begin a transaction"):
                await self.producer.begin_transaction()
        while parcel.batches or not parcel.sealed:
            if parcel.batches:
                await self._send_round(parcel)
            else:
                self._has_work.clear()
                await self._has_work.wait()
        async with trying_to("commit"):
            if parcel.last_step:
                await parcel.last_step()
            if self._is_transactional:
                await self.producer.commit_transaction()
        if not parcel.sealed.done():
            parcel.sealed.set_result(parcel.ends)

    async def _send_round(self, parcel: _Parcel) -> None:
        """Send each partition's oldest batch, and wait for every answer: a commit would not notice a rejection."""
        leaving = {partition: batches.popleft() for partition, batches in parcel.batches.items()}
        parcel.batches = {partition: batches for partition, batches in parcel.batches.items() if batches}
        size = sum(batch.size() for batch in leaving.values())
        async with trying_to(f"write to {', '.join({partition.topic for partition in leaving})}"):
            sent = [
                await self.producer.send_batch(batch, partition.topic, partition=partition.partition)
                for partition, batch in leaving.items()
            ]
            answers = [await sent[0]] if len(sent) == 1 else await asyncio.gather(*sent)
        for (partition, batch), answer in zip(leaving.items(), answers, strict=True):
            parcel.ends[partition] = answer.offset + batch.record_count()
            self._records_sent += batch.record_count()
        self.queued_bytes -= size
        self._has_progressed.set()


@asynccontextmanager
async def open_producer_queue(
    kafka: Kafka, transactional_id: str | None = None
) -> AsyncIterator[ProducerQueue]:
    """What is not sealed and awaited before the end may be lost."""
    async with open_producer(kafka, transactional_id) as producer:
        queue = ProducerQueue(producer, transactional_id is not None)
        pump = asyncio.create_task(queue.pump())
        try:
            yield queue
        finally:
            pump.cancel()
            await asyncio.wait([pump])
