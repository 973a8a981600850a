"""Reading a topic outside any flow."""

from collections.abc import AsyncGenerator

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from streamcell.connectors.kafka.admin import Admin, open_admin
from streamcell.connectors.kafka.clients import offset_range, open_consumer, read_range, translated
from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.errors import InputError


async def read_topic(
    kafka: Kafka, topic: str, last: int | None, follow: bool
) -> AsyncGenerator[list[ConsumerRecord], None]:
    """From each partition's `last` records, or from its start."""
    async with open_admin(kafka) as admin, open_consumer(kafka, fetch_max_wait_ms=100) as consumer:
        present = await offsets_of(admin, consumer, topic)
        for partition, offsets in present.items():
            if last is None:
                async for messages in read_range(consumer, partition, offsets):
                    if messages:
                        yield messages
            elif last and (messages := await _last_messages(consumer, partition, offsets, last)):
                yield messages
        consumer.assign(list(present))
        for partition, offsets in present.items():
            consumer.seek(partition, offsets.stop)
        with translated(f"read {topic}"):
            while follow:
                for messages in (await consumer.getmany(timeout_ms=1000)).values():
                    yield messages


async def offsets_of(admin: Admin, consumer: AIOKafkaConsumer, topic: str) -> dict[TopicPartition, range]:
    if not (count := await admin.partition_count(topic)):
        raise InputError(f"there is no topic {topic!r}")
    return await offset_range(consumer, [TopicPartition(topic, number) for number in range(count)])


async def _last_messages(
    consumer: AIOKafkaConsumer, partition: TopicPartition, offsets: range, count: int
) -> list[ConsumerRecord]:
    """Transaction markers and aborted records take offsets too, so look further back until there are enough."""
    window = 2 * count
    while True:
        found = [
            message async for part in read_range(consumer, partition, offsets[-window:]) for message in part
        ]
        if len(found) >= count or window >= len(offsets):
            return found[-count:]
        window *= 4
