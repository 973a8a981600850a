"""Sending to a topic: which partition a key goes to, and what fits."""

import functools
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiokafka import TopicPartition
from aiokafka.partitioner import murmur2

from streamcell.connectors.kafka.admin import Admin, open_admin
from streamcell.connectors.kafka.producer_queue import (
    FRAMING_BYTES,
    QUEUE_BYTES,
    ProducerQueue,
    open_producer_queue,
)
from streamcell.connectors.kafka.settings import Kafka


@functools.lru_cache(maxsize=2**17)
def java_hash(key: bytes) -> int:
    """What Kafka's own default partitioner takes modulo the partition count."""
    return int(murmur2(key)) & 0x7FFFFFFF


PARTITIONERS: dict[str, Callable[[bytes], int]] = {"murmur2": java_hash, "crc32": zlib.crc32}


@dataclass
class Publisher:
    outbox: ProducerQueue
    topic: str
    partitions: int
    message_limit: int
    keyless_partition: int = 0
    """Messages without a key all go to one partition, which keeps their order."""
    queue_bytes: int = QUEUE_BYTES
    needs_keys: bool = False
    """The topic is compacted, and would reject a whole batch for one message without a key."""

    @classmethod
    async def to(cls, topic: str, admin: Admin, outbox: ProducerQueue) -> "Publisher":
        partitions, settings = await admin.ensure(topic), await admin.settings(topic)
        limit, is_compacted = int(settings["max.message.bytes"]), "compact" in settings["cleanup.policy"]
        return cls(outbox, topic, partitions, limit, needs_keys=is_compacted)

    async def send(
        self,
        keys: Sequence[bytes | None],
        values: Sequence[bytes],
        partition: int | None = None,
        timestamp: int | None = None,
    ) -> dict[int, str]:
        """Queue the messages, waiting for room. Returns those that the topic would refuse, with the reason."""
        refused = self._too_large(keys, values)
        if self.needs_keys:
            reason = f"the topic {self.topic} is compacted and the record has no Kafka key; use another topic"
            refused |= {row: reason for row, key in enumerate(keys) if key is None}
        if refused:
            kept = [row for row in range(len(values)) if row not in refused]
            keys, values = [keys[row] for row in kept], [values[row] for row in kept]
        await self.outbox.wait_for_room(self.queue_bytes)

        def add(number: int, keys: Sequence[bytes | None], values: Sequence[bytes]) -> None:
            place = TopicPartition(self.topic, number % self.partitions)
            self.outbox.add(place, keys, values, self.message_limit, timestamp)

        if partition is not None or self.partitions == 1 or not any(keys):
            add(self.keyless_partition if partition is None else partition, keys, values)
            return refused
        rows: dict[int, list[int]] = {}
        for row, key in enumerate(keys):
            number = java_hash(key) if key else self.keyless_partition
            rows.setdefault(number % self.partitions, []).append(row)
        for number, own in rows.items():
            add(number, [keys[row] for row in own], [values[row] for row in own])
        return refused

    def _too_large(self, keys: Sequence[bytes | None], values: Sequence[bytes]) -> dict[int, str]:
        room = self.message_limit - FRAMING_BYTES
        if max(map(len, values), default=0) + max(map(len, filter(None, keys)), default=0) <= room:
            return {}
        sizes = [len(key or b"") + len(value) for key, value in zip(keys, values, strict=True)]
        return {
            row: f"the message has {size + FRAMING_BYTES:,} bytes and the topic {self.topic} takes at most "
            f"{self.message_limit:,}; raise its max.message.bytes, or send less"
            for row, size in enumerate(sizes)
            if size > room
        }


@asynccontextmanager
async def publish(kafka: Kafka, topic: str) -> AsyncIterator[Publisher]:
    """Send outside any flow. A missing topic is created, and the block ends when all is acknowledged."""
    async with open_admin(kafka) as admin, open_producer_queue(kafka) as outbox:
        yield await Publisher.to(topic, admin, outbox)
        await outbox.seal()
