"""The few facts about a flow that must outlast both its state topic and its group's offsets, which expire.

A message's key names a fact, and its value is msgpack. The last one counts.
"""

from typing import Any

import msgpack
from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.clients import offset_range, open_consumer, read_range
from streamcell.connectors.kafka.producer_queue import BATCH_BYTES, ProducerQueue
from streamcell.connectors.kafka.settings import FlowNames, Kafka

STATE_TOPIC_ID = b"state topic id"
REPLAYED = b"replayed"
"""The dead letter topic's id, and for each of its partitions the offset up to which `replay` has come."""


async def read_ledger(kafka: Kafka, names: FlowNames) -> dict[bytes, Any]:
    partition = TopicPartition(names.ledger_topic, 0)
    async with open_admin(kafka) as admin:
        if not await admin.partition_count(names.ledger_topic):
            return {}
    async with open_consumer(kafka) as consumer:
        present = (await offset_range(consumer, [partition]))[partition]
        return {
            message.key: msgpack.unpackb(message.value)
            async for messages in read_range(consumer, partition, present)
            for message in messages
        }


def enter(queue: ProducerQueue, names: FlowNames, fact: bytes, value: Any) -> None:
    queue.add(TopicPartition(names.ledger_topic, 0), [fact], [msgpack.packb(value)], BATCH_BYTES)
