"""A topic as a source."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.clients import BrokerFault, offset_range, open_consumer, translated
from streamcell.connectors.kafka.settings import OnKafka, TopicName
from streamcell.connectors.packed.loading import KERNELS
from streamcell.stream.codec import Codec, CodecSetting, codec_of
from streamcell.stream.contracts import Chunk, Source, SourcePartition, TaskContext
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.processor import LARGEST_BATCH, LARGEST_PACKED_BATCH
from streamcell.stream.recovery import input_is_lost
from streamcell.stream.settings import settings

# What a worker fetches from a topic at once, over all its partitions.
_FETCH_BYTES, _FETCH_RECORDS = 16 * 2**20, 2**16
# How soon added partitions are noticed.
CHECK_SECONDS = 5.0
_SILENT_BROKER_SECONDS = 5
_NO_TIME = -1


class PartitionsChanged(BrokerFault):
    pass


def partition_name(partition: TopicPartition) -> str:
    return f"{partition.topic}:{partition.partition}"


def partition_of(name: str) -> TopicPartition:
    topic, _, number = name.rpartition(":")
    return TopicPartition(topic, int(number))


@settings
class KafkaSource(Source, OnKafka):
    topic: TopicName
    format: CodecSetting = "msgpack"
    start: Literal["earliest", "latest"] = "earliest"

    is_parallel = joins_transaction = True

    @property
    def is_finite(self) -> bool:
        return False

    @property
    def identity(self) -> str:
        return f"topic {self.topic}"

    def recorded_settings(self) -> dict[str, Any]:
        return {"format": self.format}

    def attach(self, flow: Flow, feed: FlowInput) -> None:
        self.codec = codec_of(self.format)

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        async with open_admin(self.kafka) as admin:
            count = await admin.partition_count(self.topic)
        is_split = feed.role == "samples" and task.count > 1
        if not count or (is_split and count != task.count and not task.only_recovers):
            raise PartitionsChanged(f"the topic {self.topic} now has {count} partitions")
        partitions = [
            TopicPartition(self.topic, number) for number in ([task.number] if is_split else range(count))
        ]
        packs = type(self.codec or Codec()).rows is not Codec.rows
        async with open_consumer(
            self.kafka,
            with_headers=bool(self.codec and self.codec.uses_headers),
            max_partition_fetch_bytes=min(max(_FETCH_BYTES // count, 2**16), 2**20),
            # A fetch that waits on idle partitions holds up the next one for a busy partition.
            fetch_max_wait_ms=1000 if len(partitions) == 1 else 200,
            metadata_max_age_ms=1000 * CHECK_SECONDS,
        ) as consumer:
            readers: list[SourcePartition] = []
            ranges = await offset_range(consumer, partitions)
            consumer.assign(partitions)
            backlog = 0
            for partition, present in ranges.items():
                # A partition that was added to a running flow is read whole, whatever `start` says.
                first = present.stop if self.start == "latest" and not positions else present.start
                reader = _TopicPartitionReader(
                    task, consumer, partition, positions.get(partition_name(partition), first), count, packs
                )
                if reader.start < present.start:
                    raise input_is_lost(
                        task.flow,
                        f"offsets {reader.start} to {present.start - 1} of {reader.name} expired too early",
                    )
                consumer.seek(partition, reader.start)
                reader.end = present.stop
                readers.append(reader)
                backlog += reader.end - reader.start
            if task.stand_ins is None:  # a dry run reads too little
                await KERNELS.prepare_for(backlog)
            yield readers


class _TopicPartitionReader(SourcePartition):
    def __init__(
        self,
        task: TaskContext,
        consumer: AIOKafkaConsumer,
        partition: TopicPartition,
        start: int,
        count: int,
        packs: bool,
    ) -> None:
        self.name, self.start = partition_name(partition), start
        self.end = start
        self._flow = task.flow
        self._consumer = consumer
        self._partition = partition
        self._partition_count = count
        self._position: int | None = None
        self._most_packed = LARGEST_BATCH
        if packs:
            self._most_packed = min(max(_FETCH_RECORDS // count, LARGEST_BATCH), LARGEST_PACKED_BATCH)
        self._next_check = time.monotonic() + CHECK_SECONDS
        self._last_records = 0.0

    async def read(self) -> Chunk:
        if self._position is None and self.start == self.end:
            self._position = self.start
            return Chunk(self.name, (), [], self.start, backlog=0)
        consumer, partition = self._consumer, self._partition
        # A backlog may be only transaction markers. They give no records, and other partitions wait meanwhile.
        patience = 20 if (self._position or self.start) < self.end else 2000
        most = self._most_packed if KERNELS.is_loaded else LARGEST_BATCH
        with translated(f"read {partition.topic}"):
            try:
                fetched = await consumer.getmany(partition, timeout_ms=patience, max_records=most)
            except OffsetOutOfRangeError:
                cause = (
                    f"offset {self._position or self.start} of {self.name} expired, or the topic was replaced"
                )
                raise input_is_lost(self._flow, cause) from None
            self._position = position = await consumer.position(partition)
        self.end = max(self.end, consumer.last_stable_offset(partition) or 0)
        if fetched:
            self._last_records = time.time()
        if time.monotonic() > self._next_check:
            self._check_broker()
        backlog = max(self.end - position, 0)
        if not fetched:
            return Chunk(self.name, (), [], position, backlog)
        offsets, times, keys, values, *headers = fetched[partition].columns
        if _NO_TIME in times:
            times = [None if stamp == _NO_TIME else stamp for stamp in times]
        return Chunk(
            self.name, offsets, values, position, backlog, times, keys, headers=next(iter(headers), None)
        )

    def _check_broker(self) -> None:
        self._next_check = time.monotonic() + 1
        last_answer = (self._consumer.last_poll_timestamp(self._partition) or 0) / 1000
        # The broker is not asked while a slow flow works through what was fetched.
        silence = time.time() - max(last_answer, self._last_records)
        self._flow.meter.is_connected = silence < _SILENT_BROKER_SECONDS
        count = len(self._consumer.partitions_for_topic(self._partition.topic) or ())
        if count > self._partition_count:
            raise PartitionsChanged(f"the topic {self._partition.topic} now has {count} partitions")
