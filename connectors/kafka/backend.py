"""A flow that lives on Kafka: its topics, how it divides into tasks, and its stored state."""

import asyncio
import hashlib
import math
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import starmap

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import END, Admin, Topic, open_admin
from streamcell.connectors.kafka.assignment import Placement, Share
from streamcell.connectors.kafka.claims import send_claims
from streamcell.connectors.kafka.clients import BrokerFault, despite_trims, offset_range, open_consumer
from streamcell.connectors.kafka.ledger import STATE_TOPIC_ID, enter, read_ledger
from streamcell.connectors.kafka.login import open_login
from streamcell.connectors.kafka.open_transactions import require_all_visible
from streamcell.connectors.kafka.producer_queue import open_producer_queue
from streamcell.connectors.kafka.settings import FlowNames, Kafka, OnKafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.connectors.kafka.stored_state import inputs_of, last_checkpoints, require_same_inputs
from streamcell.connectors.kafka.supervisor import BackOff, TaskSupervisor
from streamcell.connectors.kafka.topic_watch import TopicWatch
from streamcell.connectors.kafka.trial import Rights, Trial
from streamcell.stream.checkpoint import Checkpoint, Entry, NoStore, TaskState
from streamcell.stream.contracts import TaskContext
from streamcell.stream.edits import check_fit
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.outputs import DEAD_LETTER_FIELDS
from streamcell.stream.state import MemoryBudget
from streamcell.stream.threads import cancel_all, unless_stopped
from streamcell.stream.worker import Backend

FIRST_CONNECTION_SECONDS = 5.0


class KafkaBackend(Backend):
    def __init__(self, flow: Flow, kafka: Kafka, names: FlowNames, placement: Placement) -> None:
        """`placement` is the same for all of a worker's flows."""
        self.flow, self.kafka, self.names = flow, kafka, names
        self._placement = placement
        placement[flow.name] = Share(flow.is_live)
        self._known_topics: dict[str, Topic] = {}
        self._tasks = 0
        flow.dead_letters = flow.dead_letters or KafkaSink(topic=names.dead_topic, fields=DEAD_LETTER_FIELDS)
        ends = [*(flow_input.source for flow_input in flow.feeds), *flow.sinks, flow.dead_letters]
        self.topics = list(dict.fromkeys(end.topic for end in ends if isinstance(end, OnKafka)))
        for end in ends:
            if isinstance(end, OnKafka):
                end.kafka = kafka

    @property
    def own_topics(self) -> list[str]:
        """Those from which nothing may expire."""
        return [
            self.names.state_topic,
            self.names.ledger_topic,
            *[self.names.keys_topic] * self.flow.is_parallel,
        ]

    @property
    def rights(self) -> Rights:
        """The ACLs on topics that a run needs."""
        read, write = {"Read"}, {"Write", "DescribeConfigs"}
        ends: list[object] = [*self.flow.sinks, self.flow.dead_letters]
        written = [end.topic for end in ends if isinstance(end, OnKafka)]
        rights = dict.fromkeys(inputs_of(self.flow), read)
        rights |= {topic: write | rights.get(topic, set()) for topic in written}
        return (
            rights
            | dict.fromkeys(self.own_topics, read | write | {"Delete"})
            | {self.names.ledger_topic: read | write}
        )

    async def task_count(self) -> int:
        async with open_admin(self.kafka) as admin:
            return await self._count_tasks(admin)

    async def prepare(self) -> None:
        """A broker that cannot be reached at the start is most likely a wrong setting. Later it is an outage."""
        deadline = math.inf
        while True:
            try:
                return await self._prepare()
            except BrokerFault:
                if time.monotonic() > deadline:
                    raise
                deadline = min(deadline, time.monotonic() + FIRST_CONNECTION_SECONDS)
                await asyncio.sleep(0.5)

    async def check(self) -> list[str]:
        """Try all that a run needs, and write nothing. Returns the topics that a run would create."""
        async with open_admin(self.kafka) as admin:
            trial = Trial(admin, self.kafka, self.names, "check")
            await trial.try_rights(self.rights)
            await self._check_state(admin)
            lasting = self._lasting_topics(await self._count_tasks(admin))
            present = await admin.describe([*self.topics, *lasting])
            missing = [topic for topic in (*self.topics, *lasting) if topic not in present]
            for topic in missing:
                await admin.create(topic, lasting.get(topic, 0), only_validate=True)
            for topic in lasting.keys() & present.keys():
                await admin.require_lasting(topic)
                if len(present[topic].partitions) < lasting[topic]:
                    await admin.add_partitions(topic, lasting[topic], only_validate=True)
            if self.names.state_topic in present:
                await trial.try_trimming()
            written = [topic for topic in present if "Write" in self.rights[topic]]
            await trial.try_replicas(written)
            await trial.try_transaction(written)
        return missing

    async def run(self, budget: MemoryBudget, stop: asyncio.Event, overwrite: bool) -> None:
        async with open_login(self.kafka) as login:
            running = asyncio.ensure_future(self._run(budget, stop, overwrite))
            try:
                while not (await asyncio.wait([running], timeout=1))[0]:
                    login.require_hope()
                    if not self.flow.meter.is_connected:
                        self.flow.meter.fault = login.problem or self.flow.meter.fault
                running.result()
            finally:
                await cancel_all([running])

    async def read(self) -> list[TaskState]:
        async with open_admin(self.kafka) as admin:
            count = await admin.partition_count(self.names.state_topic)

        async def read_task(partition: TopicPartition) -> TaskState:
            await require_all_visible(self.kafka, partition, is_fenced=False)
            state = TaskState()
            async for item in StateLog(partition, 0).load(consumer):
                state.add(item)
            return state

        async with open_consumer(self.kafka, max_partition_fetch_bytes=8 * 2**20) as consumer:
            partitions = [TopicPartition(self.names.state_topic, number) for number in range(count)]
            states = [await despite_trims(partial(read_task, partition)) for partition in partitions]
        if states and states[0].commits:
            # The topic keeps its partitions when a flow goes back to one task.
            return states[: states[0].commits[-1].identity["tasks"]]
        return states or [TaskState()]

    async def rewrite(self, states: Sequence[TaskState]) -> None:
        names = self.names
        async with open_admin(self.kafka) as admin, AsyncExitStack() as stack:
            await self._require_stopped(admin)
            await admin.ensure_lasting(names.state_topic, len(states))
            await admin.ensure_lasting(names.ledger_topic, 1)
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
            state_topic = (await admin.describe([names.state_topic]))[names.state_topic]
            enter(transaction, names, STATE_TOPIC_ID, state_topic.id)
            await transaction.seal()
            await admin.trim({partition: offsets.stop for partition, offsets in present.items()})

    async def catch_up(self, task: int, tasks: int) -> None:
        async with open_admin(self.kafka) as admin:
            await self._require_stopped(admin)
            stored = await last_checkpoints(self.flow, self.kafka, self.names, admin)
            await require_same_inputs(self.flow, admin, stored.values())
            topics = await admin.describe([*self.topics, self.names.state_topic])
            watch = TopicWatch(admin, topics, inputs_of(self.flow))
            context = TaskContext(self.flow, NoStore(), count=tasks, only_recovers=True)
            await TaskSupervisor(context, self.kafka, self.names, watch, MemoryBudget()).catch_up(task)

    async def _run(self, budget: MemoryBudget, stop: asyncio.Event, overwrite: bool) -> None:
        back_off = BackOff(self.flow, self.kafka)
        while not stop.is_set():
            try:
                async with AsyncExitStack() as stack:
                    opening = asyncio.ensure_future(stack.enter_async_context(open_admin(self.kafka)))
                    if not (
                        await unless_stopped(opening, stop)
                        and (self._tasks or await unless_stopped(self._prepare(), stop))
                    ):
                        return
                    share = self._placement[self.flow.name]
                    share.tasks = self._tasks
                    share.revision = hashlib.sha256(
                        repr(self.flow.identity(self._tasks)).encode()
                    ).hexdigest()[:16]
                    context = TaskContext(
                        self.flow, NoStore(), 0, self._tasks, overwrite, has_started=self.has_started
                    )
                    watch = TopicWatch(opening.result(), self._known_topics, inputs_of(self.flow))
                    await TaskSupervisor(context, self.kafka, self.names, watch, budget).run(
                        self._placement, stop
                    )
                return
            except BrokerFault as fault:
                self._tasks = 0
                await back_off.after(fault, stop)

    def _lasting_topics(self, tasks: int) -> dict[str, int]:
        """With their partition counts."""
        names = self.names
        return {names.state_topic: tasks, names.ledger_topic: 1} | (
            {names.keys_topic: 1} if tasks > 1 else {}
        )

    async def _check_state(self, admin: Admin) -> None:
        """Refuse stored state that does not fit, before joining the group would take a task from its owner."""
        stored = (await last_checkpoints(self.flow, self.kafka, self.names, admin)).values()
        await require_same_inputs(self.flow, admin, stored)
        tasks = await self._count_tasks(admin)
        for checkpoint in stored:
            check_fit(checkpoint, self.flow, tasks)
            self.has_started |= checkpoint.has_started

    async def _count_tasks(self, admin: Admin) -> int:
        if not (self.flow.is_parallel and isinstance(self.flow.source, KafkaSource)):
            return 1
        return max(await admin.partition_count(self.flow.source.topic), 1)

    async def _prepare(self) -> None:
        async with open_admin(self.kafka) as admin:
            await Trial(admin, self.kafka, self.names, "start").try_rights(self.rights)
            # Before the check, so that the watch notices a topic that is replaced during it.
            before = await admin.describe([*self.topics, *self.own_topics])
            await self._check_state(admin)
            await asyncio.gather(*map(admin.ensure, self.topics))
            tasks = await self._count_tasks(admin)
            lasting = self._lasting_topics(tasks)
            await asyncio.gather(*starmap(admin.ensure_lasting, lasting.items()))
            self._known_topics = await admin.describe([*self.topics, *lasting]) | before
            if not (state_topic := self._known_topics.get(self.names.state_topic)):
                raise BrokerFault(f"not all brokers know of {self.names.state_topic} yet")
            if (await read_ledger(self.kafka, self.names)).get(STATE_TOPIC_ID) != state_topic.id:
                async with open_producer_queue(self.kafka) as queue:
                    enter(queue, self.names, STATE_TOPIC_ID, state_topic.id)
                    await queue.seal()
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
        await admin.trim({TopicPartition(topic, 0): END})
        async with open_producer_queue(self.kafka) as queue:
            for number, state in enumerate(states):
                send_claims(queue, topic, {("key", key): (None, number) for _, key in state.entries if key})
            await queue.seal()
