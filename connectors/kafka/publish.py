"""Sending to a topic: which partition a key goes to, and what fits."""

import functools
import time
import zlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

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
from streamcell.stream.codec import Headers
from streamcell.stream.packed import longest
from streamcell.stream.rows import EVERY_ROW, taken

_HOUR = 3_600_000


@functools.lru_cache(maxsize=2**17)
def java_hash(key: bytes) -> int:
    """What Kafka's own default partitioner takes modulo the partition count."""
    return int(murmur2(key)) & 0x7FFFFFFF


PARTITIONERS: dict[str, Callable[[bytes], int]] = {"murmur2": java_hash, "crc32": zlib.crc32}


@dataclass
class Publisher:
    queue: ProducerQueue
    topic: str
    partitions: int
    message_limit: int
    keyless_partition: int = 0
    """Messages without a key all go to one partition, which keeps their order."""
    queue_bytes: int = QUEUE_BYTES
    needs_keys: bool = False
    """The topic is compacted, and would reject a whole batch for one message without a key."""
    oldest_stamp: int = 0
    newest_stamp: int = 0
    """How many milliseconds before and after now a message's timestamp may lie."""

    @classmethod
    async def to(cls, topic: str, admin: Admin, queue: ProducerQueue) -> "Publisher":
        partitions, settings = await admin.ensure(topic), await admin.settings(topic)
        limit, is_compacted = int(settings["max.message.bytes"]), "compact" in settings["cleanup.policy"]
        oldest, newest = _stamp_limits(settings)
        return cls(
            queue, topic, partitions, limit, needs_keys=is_compacted, oldest_stamp=oldest, newest_stamp=newest
        )

    async def send(
        self,
        keys: Sequence[bytes | None],
        values: Sequence[bytes],
        partition: int | None = None,
        timestamp: int | None = None,
        times: Sequence[Any] | None = None,
        headers: Sequence[Headers] | None = None,
    ) -> dict[int, str]:
        """Queue the messages, waiting for room. Returns those that the topic would refuse, with the reason.

        Unless all are to have one `timestamp`, each gets its own time where the topic would take and keep it so.
        """
        refused = self._too_large(keys, values, headers)
        if self.needs_keys:
            reason = f"the topic {self.topic} is compacted and the record has no Kafka key; use another topic"
            refused |= {row: reason for row, key in enumerate(keys) if key is None}
        await self.queue.wait_for_room(self.queue_bytes)
        stamps = times and self._stamps(times) if timestamp is None else [timestamp] * len(values)
        shares: dict[int, Any] = {}
        if partition is not None or self.partitions == 1 or not any(keys):
            number = self.keyless_partition if partition is None else partition
            shares[number] = (
                [row for row in range(len(values)) if row not in refused] if refused else EVERY_ROW
            )
        else:
            places = {
                key: (java_hash(key) if key else self.keyless_partition) % self.partitions
                for key in set(keys)
            }
            shares = {number: [] for number in sorted(set(places.values()))}
            for row, number in enumerate(map(places.__getitem__, keys)):
                if row not in refused:
                    shares[number].append(row)
        for number, rows in shares.items():
            self.queue.add(
                TopicPartition(self.topic, number % self.partitions),
                taken(keys, rows),
                taken(values, rows),
                self.message_limit,
                stamps and taken(stamps, rows),
                headers and taken(headers, rows),
            )
        return refused

    def _stamps(self, times: Sequence[Any]) -> Sequence[int]:
        now = int(time.time() * 1000)
        oldest, newest = max(0, now - self.oldest_stamp), now + self.newest_stamp
        if (
            set(map(type, times)) == {int}
            and oldest <= min(distinct := set(times))
            and max(distinct) <= newest
        ):
            return times
        return [stamp if type(stamp) is int and oldest <= stamp <= newest else now for stamp in times]

    def _too_large(
        self, keys: Sequence[bytes | None], values: Sequence[bytes], headers: Sequence[Headers] | None
    ) -> dict[int, str]:
        if headers:  # they take room as a key does
            keys = [
                b"".join([key or b"", *(bytes(10) + name.encode() + (data or b"") for name, data in own)])
                for key, own in zip(keys, headers, strict=True)
            ]
        room = self.message_limit - FRAMING_BYTES
        if longest(values) + longest(keys) <= room:
            return {}
        sizes = [len(key or b"") + len(value) for key, value in zip(keys, values, strict=True)]
        return {
            row: f"the message has {size + FRAMING_BYTES:,} bytes and the topic {self.topic} takes at most "
            f"{self.message_limit:,}; raise its max.message.bytes, or send less"
            for row, size in enumerate(sizes)
            if size > room
        }


def _stamp_limits(settings: Mapping[str, str]) -> tuple[int, int]:
    """Retention goes by the stamps, so old results would be deleted at once. Halves allow for delay and skew."""

    def limit(*names: str) -> int:
        given = [int(settings[name]) for name in names if name in settings]
        return min((length if length >= 0 else 2**62 for length in given), default=2**62)

    retention = int(settings.get("retention.ms", _HOUR)) if "delete" in settings["cleanup.policy"] else -1
    oldest = limit("message.timestamp.before.max.ms", "message.timestamp.difference.max.ms")
    newest = limit("message.timestamp.after.max.ms", "message.timestamp.difference.max.ms")
    return (oldest if retention < 0 else min(oldest, retention)) // 2, min(newest, _HOUR) // 2


@asynccontextmanager
async def publish(kafka: Kafka, topic: str) -> AsyncIterator[Publisher]:
    """Send outside any flow. A missing topic is created, and the block ends when all is acknowledged."""
    async with open_admin(kafka) as admin, open_producer_queue(kafka) as queue:
        yield await Publisher.to(topic, admin, queue)
        await queue.seal()
