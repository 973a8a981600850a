"""A task's hold on Kafka: its fenced producer, its state partition, and the order of a commit."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import Admin, open_admin
from streamcell.connectors.kafka.clients import open_consumer
from streamcell.connectors.kafka.open_transactions import require_all_visible
from streamcell.connectors.kafka.producer_queue import QUEUE_BYTES, ProducerQueue, open_producer_queue
from streamcell.connectors.kafka.settings import FlowNames, Kafka
from streamcell.connectors.kafka.source import KafkaSource, partition_of
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.connectors.kafka.stored_state import state_is_gone
from streamcell.connectors.kafka.topic_watch import TopicWatch
from streamcell.stream.checkpoint import Checkpoint, Entry, EntryName, Store
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.threads import cancel_all

log = logging.getLogger("streamcell")

TRIM_BYTES = 2**20
_TRIM_RETRY_SECONDS = 60.0


class KafkaStore(Store):
    backlog_commit_interval = 0.5

    def __init__(
        self,
        flow: Flow,
        kafka: Kafka,
        names: FlowNames,
        admin: Admin,
        watch: TopicWatch,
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
        self._kafka, self._watch = kafka, watch
        self._flow, self._names = flow, names
        self._sample_topics = {
            each.name
            for each in flow.feeds
            if each.role == "samples" and isinstance(each.source, KafkaSource)
        }
        self._largest_entry = 0
        self._trimmed_at = -TRIM_BYTES
        self._committing: asyncio.Future[None] | None = None
        self._trimming: asyncio.Future[None] | None = None

    @property
    def queued_bytes(self) -> int:
        return sum(queue.queued_bytes for queue in {self.outputs, self._transaction})

    async def load(self) -> AsyncIterator[Entry | Checkpoint]:
        await require_all_visible(self._kafka, self.state.partition, is_fenced=True)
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
        # A large model is queued whole beside the rest, so that its snapshot does not hold up the stream.
        await self._transaction.wait_for_room(QUEUE_BYTES + self._largest_entry)
        self._largest_entry = max(self._largest_entry, len(entry.data))
        self.state.put(self._transaction, entry)

    def entries_to_rewrite(self) -> list[EntryName]:
        return self.state.entries_to_rewrite()

    def commit(self, checkpoint: Checkpoint) -> asyncio.Future[None]:
        delivered = None if self.outputs is self._transaction else self.outputs.seal()
        offsets = {
            partition_of(place): offset
            for (name, place), offset in checkpoint.positions.items()
            if name in self._sample_topics and checkpoint.has_started
        }

        async def send_offsets() -> None:
            if offsets:
                # For lag monitors, and to notice lost state. Recovery goes by the checkpoint.
                await self._transaction.producer.send_offsets_to_transaction(offsets, self._names.group)

        async def last_step() -> None:
            if delivered:
                await delivered
            await asyncio.gather(self._watch.confirm(), send_offsets())

        checkpoint.topic_ids = self._watch.input_ids
        self.state.put_checkpoint(self._transaction, checkpoint)
        self._committing = asyncio.ensure_future(self._finish(self._transaction.seal(last_step)))
        return self._committing

    async def close(self) -> None:
        await cancel_all([self._committing] if self._committing else [])
        self.state.close()
        if self._trimming:
            try:
                await asyncio.wait([self._trimming], timeout=0.5)
            finally:
                await cancel_all([self._trimming])

    async def _finish(self, sealed: asyncio.Future[dict[TopicPartition, int]]) -> None:
        self.state.end = (await sealed)[self.state.partition]
        oldest = self.state.oldest_needed
        is_due = oldest.offset > self.state.first and oldest.logged - self._trimmed_at >= TRIM_BYTES
        if is_due and not (self._trimming and not self._trimming.done()):
            self._trimming = asyncio.ensure_future(self._trim(oldest.offset, oldest.logged))

    async def _trim(self, offset: int, logged: int) -> None:
        try:
            await self.admin.trim({self.state.partition: offset})
            self.state.first, self._trimmed_at = offset, logged
        except StreamcellError as error:
            log.warning("flow %s: %s; that topic grows until this works", self._flow.name, error)
            await asyncio.sleep(_TRIM_RETRY_SECONDS)


@asynccontextmanager
async def open_store(
    flow: Flow, kafka: Kafka, names: FlowNames, watch: TopicWatch, task: int
) -> AsyncIterator[KafkaStore]:
    """Fences the task's previous owner. Only after that is what the state partition holds final."""
    async with AsyncExitStack() as stack:
        admin = await stack.enter_async_context(open_admin(kafka))
        await watch.confirm()
        await admin.require_lasting(names.state_topic)
        transaction = outputs = await stack.enter_async_context(
            open_producer_queue(kafka, names.transactional_id(task))
        )
        if flow.is_live or kafka.delivery == "at-least-once":
            outputs = await stack.enter_async_context(open_producer_queue(kafka))
        state = StateLog(
            TopicPartition(names.state_topic, task), await admin.message_limit(names.state_topic)
        )
        store = KafkaStore(flow, kafka, names, admin, watch, state, transaction, outputs)
        try:
            yield store
        finally:
            await store.close()
