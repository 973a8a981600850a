"""Readers of committed data stop at the first open transaction. On a state partition that must not hide a commit."""

import asyncio
import time

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.clients import BrokerFault, open_consumer, read_range
from streamcell.connectors.kafka.settings import Kafka

# A transaction that has just ended is open until its marker is written.
PATIENCE_SECONDS = 10.0


async def require_all_visible(kafka: Kafka, partition: TopicPartition, *, is_fenced: bool) -> None:
    """A task is its partition's only writer. Once it is fenced, nothing there may be open."""
    async with open_admin(kafka) as admin:
        end = await admin.end_offset(partition, only_committed=False)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (stable := await admin.end_offset(partition, only_committed=True)) < end:
            if not (is_fenced or await _holds_a_marker(kafka, partition, range(stable, end))):
                return
            if time.monotonic() > deadline:
                raise _hanging(kafka, partition, stable)
            await asyncio.sleep(0.2)


async def _holds_a_marker(kafka: Kafka, partition: TopicPartition, offsets: range) -> bool:
    """Markers take offsets and give no records. The owner's own open transaction has none behind it."""
    expected = offsets.start
    async with open_consumer(kafka, isolation_level="read_uncommitted") as consumer:
        async for messages in read_range(consumer, partition, offsets):
            expected += len(messages)
            if messages and messages[-1].offset >= expected:
                break
    return expected < offsets.stop


def _hanging(kafka: Kafka, partition: TopicPartition, offset: int) -> BrokerFault:
    return BrokerFault(
        f"a transaction that nobody ends hides the state in {partition.topic}:{partition.partition} from offset "
        f"{offset} on; if it stays, run `kafka-transactions.sh {kafka.tool_options()} abort "
        f"--topic {partition.topic} --partition {partition.partition} --start-offset {offset}`"
    )
