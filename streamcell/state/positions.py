"""Moving a flow past lost input, and moving its models to new partitions."""

from collections.abc import AsyncIterator
from contextlib import suppress

from aiokafka import TopicPartition

from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.clients import offset_range, open_consumer, read_range
from streamcell.connectors.kafka.publish import PARTITIONERS
from streamcell.connectors.kafka.source import KafkaSource, lane_name, partition_of
from streamcell.state.models import caught_up, drop_log, joint_positions, lay_out, rewrite
from streamcell.stream.checkpoint import NoStore, PartitionName
from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.intake import key_text
from streamcell.stream.recovery import InputLost, check_fit
from streamcell.stream.values import column_of
from streamcell.stream.worker import Backend, warm_up


async def skip_lost_input(home: Backend, to_end: bool) -> list[str]:
    """Move each position that its source no longer has. Returns a line on each change."""
    flow = home.flow
    states = await home.read()
    await warm_up([flow])
    for number, state in enumerate(states):
        if len(state.commits) > 1:
            with suppress(InputLost):
                await home.catch_up(number, len(states))
    states = await home.read()
    stored = {
        lane: offset
        for state in states
        for last in state.commits[-1:]
        for lane, offset in last.positions.items()
    }
    present = {
        (feed.role, lane): offsets
        for feed in flow.feeds
        for lane, offsets in (await _lanes(flow, feed, stored)).items()
    }
    changes = []
    for state in states:
        if len(state.commits) > 1:
            changes.append("models go back to their last snapshot, because the records after it are gone")
        drop_log(state)
        for checkpoint in state.commits:
            for lane, offset in list(checkpoint.positions.items()):
                if lane not in present:
                    del checkpoint.positions[lane]
                    changes.append(f"{lane[1]} is gone; what took its place is read from the start")
                elif (offsets := present[lane]) is not None:
                    is_valid = offsets.start <= offset <= offsets.stop
                    checkpoint.positions[lane] = new = (
                        offsets.stop if to_end else offset if is_valid else offsets.start
                    )
                    if new != offset:
                        changes.append(f"{lane[1]} goes on at {new}, not at {offset}")
    if changes:
        await rewrite(home, states)
    return changes


async def repartition(home: Backend, partitioner: str) -> int:
    """Lay the models out for the topic's partitions as they are now. Returns the number of tasks."""
    flow, source = home.flow, home.flow.source
    if not (isinstance(source, KafkaSource) and flow.key):
        raise InputError(f"flow {flow.name} does not read a topic by key, so it has nothing to repartition")
    old, tasks = await caught_up(home), await home.task_count()
    checkpoints = [state.commits[-1] for state in old if state.commits]
    if not checkpoints:
        raise InputError(f"flow {flow.name} has stored nothing yet")
    present = await _topic_lanes(source)
    for checkpoint in checkpoints:
        check_fit(checkpoint, flow, len(old))
    positions = {("samples", lane): offsets.start for lane, offsets in present.items()} | joint_positions(
        checkpoints
    )

    def place(key: str) -> int:
        return PARTITIONERS[partitioner](key.encode()) % tasks

    if tasks > 1:
        async for key, partition in _unread_keys(source, flow.key, positions, present):
            if place(key) != partition:
                raise StreamcellError(
                    f"unread records of key {key!r} are in partition {partition}, and {partitioner} sends that key "
                    f"to {place(key)}; if the producer uses the other --partitioner, say so. Otherwise set "
                    "one_task = true, repartition, run until the flow has caught up, unset it and repartition again"
                )
    new = lay_out(flow, checkpoints, positions, tasks)
    for state in new:
        state.entries = {name: data for name, data in old[0].entries.items() if name[1] is None}
    for state in old:
        for (step, stored_key), data in state.entries.items():
            if stored_key is not None:
                new[place(stored_key)].entries[step, stored_key] = data
    await rewrite(home, new)
    return tasks


async def _lanes(
    flow: Flow, feed: FlowInput, stored: dict[PartitionName, int]
) -> dict[str, range] | dict[str, None]:
    """The feed's lanes, with the offsets that each holds where that is known."""
    if isinstance(feed.source, KafkaSource):
        return await _topic_lanes(feed.source)
    own = {lane: offset for (role, lane), offset in stored.items() if role == feed.role}
    async with feed.source.open(TaskContext(flow, NoStore()), feed, own) as lanes:
        return dict.fromkeys(lane.name for lane in lanes)


async def _topic_lanes(source: KafkaSource) -> dict[str, range]:
    async with open_admin(source.kafka) as admin, open_consumer(source.kafka) as consumer:
        partitions = [
            TopicPartition(source.topic, number) for number in range(await admin.ensure(source.topic))
        ]
        return {
            lane_name(partition): offsets
            for partition, offsets in (await offset_range(consumer, partitions)).items()
        }


async def _unread_keys(
    source: KafkaSource, field: str, positions: dict[PartitionName, int], present: dict[str, range]
) -> AsyncIterator[tuple[str, int]]:
    async with open_consumer(source.kafka) as consumer:
        for lane, offsets in present.items():
            partition = partition_of(lane)
            unread = range(max(positions["samples", lane], offsets.start), offsets.stop)
            async for messages in read_range(consumer, partition, unread):
                decoded = source.decode([message.value for message in messages])
                keys = column_of([record for record in decoded if isinstance(record, dict)], field)
                for key in set(map(key_text, keys)) - {""}:
                    yield key, partition.partition
