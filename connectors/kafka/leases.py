"""Which worker owns which task. The flow's consumer group hands out the state topic's partitions as leases."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment

from streamcell.connectors.kafka.clients import open_consumer, translated
from streamcell.connectors.kafka.settings import FlowNames, Kafka, OnKafka
from streamcell.stream.flow import Flow

# Member ids begin with this, so every group sorts the workers alike, oldest first.
_WORKER = f"streamcell-{time.time_ns():020d}"


class _InTurns(RangePartitionAssignor):  # type: ignore[misc]
    """Deals the tasks round the workers, starting at the flow's turn, so that flows of one task spread too."""

    name = "streamcell"

    def __init__(self, topic: str, tasks: int, turn: int) -> None:
        self._topic, self._tasks, self._turn = topic, tasks, turn

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, ConsumerProtocolMemberAssignment]:
        return {
            member: ConsumerProtocolMemberAssignment(
                self.version,
                [
                    (
                        self._topic,
                        [task for task in range(self._tasks) if (task + self._turn) % len(members) == place],
                    )
                ],
                b"",
            )
            for place, member in enumerate(sorted(members))
        }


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
                    flow.meter.is_connected = self._consumer._coordinator.coordinator_id is not None


@asynccontextmanager
async def join_group(kafka: Kafka, names: FlowNames, tasks: int, turn: int) -> AsyncIterator[Leases]:
    async with open_consumer(
        kafka,
        group_id=names.group,
        client_id=_WORKER,
        partition_assignment_strategy=[_InTurns(names.state_topic, tasks, turn)],
        session_timeout_ms=int(kafka.session_seconds * 1000),
        heartbeat_interval_ms=int(kafka.heartbeat_seconds * 1000),
        request_timeout_ms=int(kafka.session_seconds * 1000) + 30_000,
        auto_offset_reset="latest",
    ) as consumer:
        leases = Leases(consumer, names.group)
        consumer.subscribe([names.state_topic], listener=leases)
        yield leases
