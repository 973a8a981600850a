"""Which worker owns which task. The flow's consumer group hands out the state topic's partitions as leases."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition

from streamcell.connectors.kafka.assignment import Assignor, Placement
from streamcell.connectors.kafka.clients import open_consumer, translated
from streamcell.connectors.kafka.internals import has_coordinator
from streamcell.connectors.kafka.settings import FlowNames, Kafka, OnKafka
from streamcell.stream.flow import Flow


class Leases(ConsumerRebalanceListener):  # type: ignore[misc]
    """A rebalance interrupts only the tasks that move. Fencing, not this, is what keeps two owners safe."""

    def __init__(self, consumer: AIOKafkaConsumer, group: str) -> None:
        self._consumer = consumer
        self._group = group
        self.tasks: set[int] = set()
        self.has_changed = asyncio.Event()
        self.is_settled = asyncio.Event()
        """Clear during a rebalance, when nobody should start a task."""

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        self.is_settled.clear()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self.tasks = {partition.partition for partition in assigned}
        self.is_settled.set()
        self.has_changed.set()

    async def keep(self, flow: Flow) -> None:
        """The client leaves the group unless it is polled, and raises its errors only then."""
        reads_a_topic = any(isinstance(flow_input.source, OnKafka) for flow_input in flow.feeds)
        with translated(f"join the group {self._group}"):
            while True:
                await self._consumer.getmany(timeout_ms=2000)
                if flow.meter.is_placed and not (self.tasks and reads_a_topic):
                    # A standby or a camera has only its heartbeats to tell by.
                    flow.meter.is_connected = has_coordinator(self._consumer)


@asynccontextmanager
async def join_group(kafka: Kafka, names: FlowNames, placement: Placement) -> AsyncIterator[Leases]:
    async with open_consumer(
        kafka,
        group_id=names.group,
        partition_assignment_strategy=[Assignor(names.flow, names.state_topic, placement)],
        session_timeout_ms=int(kafka.session_seconds * 1000),
        heartbeat_interval_ms=int(kafka.heartbeat_seconds * 1000),
        request_timeout_ms=int(kafka.session_seconds * 1000) + 30_000,
        auto_offset_reset="latest",
    ) as consumer:
        leases = Leases(consumer, names.group)
        consumer.subscribe([names.state_topic], listener=leases)
        yield leases
