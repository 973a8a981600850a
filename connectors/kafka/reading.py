"""Reading a topic outside any flow: to look at it, or to send its dead letters back."""

from collections import Counter
from collections.abc import AsyncGenerator

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from connectors.codecs import decode_either
from connectors.kafka.admin import Admin, open_admin
from connectors.kafka.clients import offset_range, open_consumer, read_range, translated
from connectors.kafka.outbox import open_outbox
from connectors.kafka.publish import Publisher
from connectors.kafka.settings import FlowNames, Kafka
from connectors.kafka.source import partition_of
from stream.errors import InputError


async def read_topic(
    kafka: Kafka, topic: str, last: int | None, follow: bool
) -> AsyncGenerator[list[ConsumerRecord], None]:
    """From each partition's `last` records, or from its start."""
    async with open_admin(kafka) as admin, open_consumer(kafka, fetch_max_wait_ms=100) as consumer:
        present = await _offsets(admin, consumer, topic)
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


async def replay_dead_letters(
    kafka: Kafka, names: FlowNames, sources: list[str], to: str | None
) -> Counter[str]:
    """Send each letter's original to its own partition, or to the topic `to`, once. Returns the outcomes."""
    group = names.replay_group
    outcomes: Counter[str] = Counter()
    async with (
        open_admin(kafka) as admin,
        open_consumer(kafka) as consumer,
        open_outbox(kafka, group) as outbox,
    ):
        publishers = {topic: await Publisher.to(to or topic, admin, outbox) for topic in sources}
        present = await _offsets(admin, consumer, names.dead_topic)
        done = await admin.group_offsets(group)
        for partition, offsets in present.items():
            unread = range(max(offsets.start, done.get(partition, 0)), offsets.stop)
            async for messages in read_range(consumer, partition, unread):
                for message in messages:
                    outcomes[
                        await _send_back(decode_either(message.value), publishers, keep_partition=not to)
                    ] += 1
                if messages:
                    reached = {partition: messages[-1].offset + 1}
                    await outbox.seal(lambda: outbox.producer.send_offsets_to_transaction(reached, group))  # noqa: B023
    return outcomes


async def _send_back(letter: object, publishers: dict[str, Publisher], keep_partition: bool) -> str:
    if not isinstance(letter, dict) or letter.get("data") is None:
        return "left, having no original"
    if letter["was_learned"]:
        return "left, because the models have learned them already"
    lane = letter["_id"].rpartition(":")[0]
    if (publisher := publishers.get(lane.rpartition(":")[0])) is None:
        return "left, not being from one of the flow's topics"
    partition = partition_of(lane).partition if keep_partition else None
    refused = await publisher.send([letter["key"]], [letter["data"]], partition)
    return "left, being too large" if refused else f"sent to {publisher.topic}"


async def _offsets(admin: Admin, consumer: AIOKafkaConsumer, topic: str) -> dict[TopicPartition, range]:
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
