"""Sending to a topic: which partition a key goes to, and what fits."""

import functools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiokafka import TopicPartition
from aiokafka.partitioner import murmur2

from connectors.kafka.admin import Admin, open_admin
from connectors.kafka.outbox import FRAMING_BYTES, QUEUE_BYTES, Outbox, open_outbox
from connectors.kafka.settings import Kafka


@functools.lru_cache(maxsize=2**17)
def java_hash(key: bytes) -> int:
    """What Kafka's own default partitioner takes modulo the partition count."""
    return int(murmur2(key)) & 0x7FFFFFFF


@dataclass
class Publisher:
    outbox: Outbox
    topic: str
    partitions: int
    message_limit: int
    keyless_partition: int = 0
    """Messages without a key all go to one partition, which keeps their order."""
    queue_bytes: int = QUEUE_BYTES

    @classmethod
    async def to(cls, topic: str, admin: Admin, outbox: Outbox) -> "Publisher":
        return cls(outbox, topic, await admin.ensure(topic), await admin.message_limit(topic))

    async def send(
        self, keys: Sequence[bytes | None], values: Sequence[bytes], partition: int | None = None
    ) -> dict[int, str]:
        """Queue the messages, waiting for room. Returns those too large for the topic, with the reason."""
        refused = self._too_large(keys, values)
        if refused:
            kept = [row for row in range(len(values)) if row not in refused]
            keys, values = [keys[row] for row in kept], [values[row] for row in kept]
        await self.outbox.wait_for_room(self.queue_bytes)
        if partition is not None or self.partitions == 1 or not any(keys):
            self._add(
                (self.keyless_partition if partition is None else partition) % self.partitions, keys, values
            )
            return refused
        rows: dict[int, list[int]] = {}
        for row, key in enumerate(keys):
            rows.setdefault((java_hash(key) if key else self.keyless_partition) % self.partitions, []).append(
                row
            )
        for number, own in rows.items():
            self._add(number, [keys[row] for row in own], [values[row] for row in own])
        return refused

    def _add(self, partition: int, keys: Sequence[bytes | None], values: Sequence[bytes]) -> None:
        self.outbox.add(TopicPartition(self.topic, partition), keys, values, self.message_limit)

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
    async with open_admin(kafka) as admin, open_outbox(kafka) as outbox:
        yield await Publisher.to(topic, admin, outbox)
        await outbox.seal()
