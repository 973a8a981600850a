"""A task's hold on Kafka: its fenced producer, its state partition, and the order of a commit."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import Admin, open_admin
from streamcell.connectors.kafka.clients import BrokerFault, open_consumer
from streamcell.connectors.kafka.producer_queue import ProducerQueue, open_producer_queue
from streamcell.connectors.kafka.settings import FlowNames, Kafka
from streamcell.connectors.kafka.source import KafkaSource, PartitionsChanged, partition_of
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.stream.checkpoint import Checkpoint, Entry, EntryName, Store
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.recovery import state_is_lost

log = logging.getLogger("streamcell")

# A model of the default size is queued whole, so that its snapshot does not hold up the stream.
_STATE_QUEUE_BYTES = 80 * 2**20
_TRIM_BYTES = 2**20


def state_is_gone(flow: Flow, names: FlowNames) -> StreamcellError:
    return state_is_lost(flow, f"it has run before, but its state is not in {names.state_topic}")


class KafkaStore(Store):
    backlog_commit_interval = 0.5

    def __init__(
        self,
        flow: Flow,
        kafka: Kafka,
        names: FlowNames,
        admin: Admin,
        state: StateLog,
        transaction: ProducerQueue,
        outputs: ProducerQueue,
    ) -> None:
        self.admin = admin
        self.outputs = outputs
        """Where sinks write: the transaction itself, unless outputs are sent at once."""
        self.commit_interval = 0.1 if outputs is transaction else 1.0
        self.state = state
        self._transaction = transaction
        self._kafka = kafka
        self._flow, self._names = flow, names
        self._topic_roles = {
            flow_input.role for flow_input in flow.feeds[:1] if isinstance(flow_input.source, KafkaSource)
        }
        self._trimmed_at = -_TRIM_BYTES
        self.committing: asyncio.Future[None] | None = None

    @property
    def queued_bytes(self) -> int:
        return sum(queue.queued_bytes for queue in {self.outputs, self._transaction})

    async def load(self) -> AsyncIterator[Entry | Checkpoint]:
        async with open_consumer(self._kafka, max_partition_fetch_bytes=8 * 2**20) as consumer:
            is_empty = True
            async for item in self.state.load(consumer):
                is_empty = False
                yield item
        if is_empty:
            offsets = await self.admin.group_offsets(self._names.group)
            if self.state.first or any(read.partition == self.state.partition.partition for read in offsets):
                raise state_is_gone(self._flow, self._names)

    async def put(self, entry: Entry) -> None:
        await self._transaction.wait_for_room(_STATE_QUEUE_BYTES)
        self.state.put(self._transaction, entry)

    def entries_to_rewrite(self) -> list[EntryName]:
        return self.state.entries_to_rewrite()

    def commit(self, checkpoint: Checkpoint) -> asyncio.Future[None]:
        delivered = None if self.outputs is self._transaction else self.outputs.seal()
        offsets = {
            partition_of(place): offset
            for (role, place), offset in checkpoint.positions.items()
            if role in self._topic_roles and checkpoint.has_started
        }

        async def last_step() -> None:
            if delivered:
                await delivered
            if offsets:
                # For lag monitors, and to notice a lost state topic. Recovery goes by the checkpoint.
                await self._transaction.producer.send_offsets_to_transaction(offsets, self._names.group)

        self.state.put_checkpoint(self._transaction, checkpoint)
        self.committing = asyncio.ensure_future(self._finish(self._transaction.seal(last_step)))
        return self.committing

    async def _finish(self, sealed: asyncio.Future[dict[TopicPartition, int]]) -> None:
        self.state.end = (await sealed)[self.state.partition]
        oldest = self.state.oldest_needed
        if oldest.offset > self.state.first and oldest.logged - self._trimmed_at >= _TRIM_BYTES:
            try:
                await self.admin.trim({self.state.partition: oldest.offset})
                self.state.first, self._trimmed_at = oldest.offset, oldest.logged
            except BrokerFault as fault:
                log.debug("%s; the next commit tries again", fault)


@asynccontextmanager
async def open_store(flow: Flow, kafka: Kafka, names: FlowNames, task: int) -> AsyncIterator[KafkaStore]:
    """Fences the task's previous owner. Only after that is what the state partition holds final."""
    async with AsyncExitStack() as stack:
        admin = await stack.enter_async_context(open_admin(kafka))
        if await admin.partition_count(names.state_topic) <= task:
            raise PartitionsChanged(f"the topic {names.state_topic} is gone")
        await admin.require_lasting(names.state_topic)
        transaction = outputs = await stack.enter_async_context(
            open_producer_queue(kafka, names.transactional_id(task))
        )
        if flow.is_live or kafka.delivery == "at-least-once":
            outputs = await stack.enter_async_context(open_producer_queue(kafka))
        state = StateLog(
            TopicPartition(names.state_topic, task), await admin.message_limit(names.state_topic)
        )
        store = KafkaStore(flow, kafka, names, admin, state, transaction, outputs)
        try:
            yield store
        finally:
            if store.committing:
                store.committing.cancel()
                await asyncio.gather(store.committing, return_exceptions=True)
