"""What a flow's topics hold now, for the commands that move its positions."""

import asyncio
from collections.abc import AsyncIterator

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.backend import KafkaBackend
from streamcell.connectors.kafka.clients import offset_range, open_consumer, read_range
from streamcell.connectors.kafka.source import KafkaSource, partition_name, partition_of
from streamcell.connectors.kafka.stored_state import inputs_of
from streamcell.connectors.kafka.topic_watch import replaced_inputs
from streamcell.stream.checkpoint import PartitionName, TaskState
from streamcell.stream.codec import codec_of
from streamcell.stream.contracts import Source
from streamcell.stream.intake import key_text
from streamcell.stream.values import column_of
from streamcell.stream.worker import Backend


async def replaced_topics(backend: Backend, states: list[TaskState]) -> tuple[set[str], dict[str, str]]:
    """The inputs that are no longer the topics that were read, and all inputs' ids. Missing ones are made."""
    if not isinstance(backend, KafkaBackend):
        return set(), {}
    inputs = inputs_of(backend.flow)
    async with open_admin(backend.kafka) as admin:
        present = await admin.describe(inputs)
        lasts = [state.commits[-1] for state in states if state.commits]
        replaced = {topic for last in lasts for topic in replaced_inputs(last, inputs, present)}
        await asyncio.gather(*map(admin.ensure, inputs))
        return replaced, {name: topic.id for name, topic in (await admin.describe(inputs)).items()}


async def topic_offsets(source: Source) -> dict[str, range]:
    """By partition. A source that is no topic has none."""
    if not isinstance(source, KafkaSource):
        return {}
    async with open_admin(source.kafka) as admin, open_consumer(source.kafka) as consumer:
        partitions = [
            TopicPartition(source.topic, number) for number in range(await admin.ensure(source.topic))
        ]
        return {
            partition_name(partition): offsets
            for partition, offsets in (await offset_range(consumer, partitions)).items()
        }


async def unread_keys(
    source: Source, field: str, positions: dict[PartitionName, int], present: dict[str, range]
) -> AsyncIterator[tuple[str, int]]:
    """Each with the partition that it waits in."""
    assert isinstance(source, KafkaSource)
    async with open_consumer(source.kafka) as consumer, codec_of(source.format).open(source) as codec:
        for name, offsets in present.items():
            partition = partition_of(name)
            unread = range(max(positions["samples", name], offsets.start), offsets.stop)
            async for messages in read_range(consumer, partition, unread):
                values, headers = [m.value for m in messages], [m.headers for m in messages]
                decoded = await codec.decode(values, headers)
                records = [
                    record for each in decoded for record in (each if isinstance(each, list) else [each])
                ]
                keys = column_of([record for record in records if isinstance(record, dict)], field)
                for key in set(map(key_text, keys)) - {""}:
                    yield key, partition.partition
