"""A flow that lives on Kafka: its topics, how it divides into tasks, and its stored state."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import Admin, open_admin
from streamcell.connectors.kafka.clients import BrokerFault, offset_range, open_consumer
from streamcell.connectors.kafka.key_ownership import send_claims
from streamcell.connectors.kafka.producer_queue import open_producer_queue
from streamcell.connectors.kafka.settings import FlowNames, Kafka, OnKafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.connectors.kafka.store import state_is_gone
from streamcell.connectors.kafka.supervisor import BackOff, TaskSupervisor
from streamcell.stream.checkpoint import Checkpoint, Entry, NoStore, TaskState
from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.outputs import DEAD_LETTER_FIELDS
from streamcell.stream.recovery import check_fit
from streamcell.stream.state import MemoryBudget
from streamcell.stream.threads import unless_stopped
from streamcell.stream.worker import Backend

_END_OF_LOG = -1
_FIRST_CONNECTION_SECONDS = 5.0


class KafkaBackend(Backend):
    def __init__(self, flow: Flow, kafka: Kafka, names: FlowNames, turn: int) -> None:
        self.flow, self.kafka, self.names = flow, kafka, names
        self._turn = turn
        self._tasks = 0
        flow.dead_letters = flow.dead_letters or KafkaSink(topic=names.dead_topic, fields=DEAD_LETTER_FIELDS)
        ends = [*(flow_input.source for flow_input in flow.feeds), *flow.sinks, flow.dead_letters]
        self.topics = list(dict.fromkeys(end.topic for end in ends if isinstance(end, OnKafka)))
        for end in ends:
            if isinstance(end, OnKafka):
                end.kafka = kafka

    @property
    def splits(self) -> bool:
        """Whether each partition is a task. A file has one writer, so a file sink keeps the flow in one."""
        flow = self.flow
        on_kafka = all(isinstance(end, OnKafka) for end in (flow.source, *flow.sinks, flow.dead_letters))
        return on_kafka and flow.key is not None and not flow.one_task

    async def task_count(self) -> int:
        async with open_admin(self.kafka) as admin:
            return await self._count_tasks(admin)

    async def prepare(self) -> None:
        """A broker that cannot be reached at the start is most likely a wrong setting. Later it is an outage."""
        deadline = time.monotonic() + _FIRST_CONNECTION_SECONDS
        while True:
            try:
                return await self._prepare()
            except BrokerFault:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.5)

    async def check_state(self, admin: Admin, tasks: int) -> None:
        """Refuse stored state that does not fit, before joining the group would take a task from its owner."""
        partitions = await admin.partition_count(self.names.state_topic)
        if partitions:
            await admin.require_lasting(self.names.state_topic)
        # Offsets first: they commit with the state, so any that are seen here have theirs below.
        offsets = await admin.group_offsets(self.names.group)
        has_state = set()
        async with open_consumer(self.kafka) as consumer:
            for number in range(partitions):
                state = StateLog(TopicPartition(self.names.state_topic, number), 0)
                if last := await state.last_checkpoint(consumer):
                    check_fit(last[0], self.flow, tasks)
                    has_state.add(number)
                    self.has_started |= last[0].has_started
        for partition in offsets:
            if partition.topic in self.topics and (partition.partition if tasks > 1 else 0) not in has_state:
                raise state_is_gone(self.flow, self.names)

    async def run(self, budget: MemoryBudget, stop: asyncio.Event, overwrite: bool) -> None:
        back_off = BackOff(self.flow, self.kafka)
        while not stop.is_set():
            try:
                if not (self._tasks or await unless_stopped(self._prepare(), stop)):
                    return
                context = TaskContext(
                    self.flow, NoStore(), 0, self._tasks, overwrite, has_started=self.has_started
                )
                await TaskSupervisor(context, self.kafka, self.names, budget).run(self._turn, stop)
                return
            except BrokerFault as fault:
                self._tasks = 0
                await back_off.after(fault, stop)

    async def read(self) -> list[TaskState]:
        async with open_admin(self.kafka) as admin:
            states = [TaskState() for _ in range(await admin.partition_count(self.names.state_topic))]
        async with open_consumer(self.kafka, max_partition_fetch_bytes=8 * 2**20) as consumer:
            for number, state in enumerate(states):
                async for item in StateLog(TopicPartition(self.names.state_topic, number), 0).load(consumer):
                    state.add(item)
        if states and states[0].commits:
            # The topic keeps its partitions when a flow goes back to one task.
            return states[: states[0].commits[-1].identity["tasks"]]
        return states or [TaskState()]

    async def rewrite(self, states: Sequence[TaskState]) -> None:
        names = self.names
        async with open_admin(self.kafka) as admin, AsyncExitStack() as stack:
            await self._require_stopped(admin)
            await admin.ensure_lasting(names.state_topic, len(states))
            # Every task is fenced, in case a worker that left the group is still alive.
            partitions = await admin.partition_count(names.state_topic)
            for number in reversed(range(partitions)):
                await stack.aclose()
                transaction = await stack.enter_async_context(
                    open_producer_queue(self.kafka, names.transactional_id(number))
                )
            if len(states) > 1:
                await self._rewrite_claims(admin, states)
            # Partitions left over from a layout with more tasks are emptied.
            unused = TaskState(commits=[Checkpoint(states[0].commits[-1].identity)])
            states = [*states, *[unused] * (partitions - len(states))]
            limit = await admin.message_limit(names.state_topic)
            logs = [
                StateLog(TopicPartition(names.state_topic, number), limit) for number in range(len(states))
            ]
            async with open_consumer(self.kafka) as consumer:
                present = await offset_range(consumer, [state_log.partition for state_log in logs])
            for state_log, state in zip(logs, states, strict=True):
                state_log.end = present[state_log.partition].stop
                for (step, key), data in state.entries.items():
                    await transaction.wait_for_room()
                    state_log.put(transaction, Entry(step, key, data))
                for checkpoint in state.commits:
                    state_log.put_checkpoint(transaction, checkpoint)
            await transaction.seal()
            await admin.trim({partition: offsets.stop for partition, offsets in present.items()})

    async def catch_up(self, task: int, tasks: int) -> None:
        async with open_admin(self.kafka) as admin:
            await self._require_stopped(admin)
        context = TaskContext(self.flow, NoStore(), count=tasks, only_recovers=True)
        await TaskSupervisor(context, self.kafka, self.names, MemoryBudget()).catch_up(task)

    async def _count_tasks(self, admin: Admin) -> int:
        if not (self.splits and isinstance(self.flow.source, KafkaSource)):
            return 1
        return max(await admin.partition_count(self.flow.source.topic), 1)

    async def _prepare(self) -> None:
        async with open_admin(self.kafka) as admin:
            await asyncio.gather(*map(admin.ensure, self.topics))
            tasks = await self._count_tasks(admin)
            await self.check_state(admin, tasks)
            await admin.ensure_lasting(self.names.state_topic, tasks)
            if tasks > 1:
                await admin.ensure_lasting(self.names.keys_topic, 1)
        self._tasks = tasks

    async def _require_stopped(self, admin: Admin) -> None:
        if workers := await admin.member_count(self.names.group):
            raise StreamcellError(
                f"{workers} worker(s) run flow {self.flow.name}; stop them first "
                f"(one that was killed counts for up to {self.kafka.session_seconds:g} s)"
            )

    async def _rewrite_claims(self, admin: Admin, states: Sequence[TaskState]) -> None:
        topic = self.names.keys_topic
        await admin.ensure_lasting(topic, 1)
        await admin.trim({TopicPartition(topic, 0): _END_OF_LOG})
        async with open_producer_queue(self.kafka) as queue:
            for number, state in enumerate(states):
                send_claims(queue, topic, {("key", key): (None, number) for _, key in state.entries if key})
            await queue.seal()
