"""Moving a flow past lost input, and moving its models to new partitions."""

from contextlib import suppress

from streamcell.connectors.kafka.inputs import replaced_topics, topic_offsets, unread_keys
from streamcell.connectors.kafka.publish import PARTITIONERS
from streamcell.state.models import caught_up, drop_log, joint_positions, lay_out, rewrite
from streamcell.stream.checkpoint import NoStore, PartitionName
from streamcell.stream.contracts import TaskContext
from streamcell.stream.edits import check_fit, identity_after
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.recovery import InputLost
from streamcell.stream.worker import Backend, warm_up


async def skip_lost_input(backend: Backend, to_end: bool, same_offsets: bool = False) -> list[str]:
    """Move each position that its source no longer has. Returns a line on each change.

    With `same_offsets`, a topic that has taken another's place is a copy of it.
    """
    flow = backend.flow
    states = await backend.read()
    replaced, topic_ids = await replaced_topics(backend, states)
    changes = []
    if same_offsets and replaced:
        for checkpoint in (checkpoint for state in states for checkpoint in state.commits):
            checkpoint.topic_ids = topic_ids
        await rewrite(backend, states)
        changes, replaced = [f"{topic} is read on at the same offsets" for topic in sorted(replaced)], set()
    await warm_up([flow])
    for number, state in enumerate(states):
        if len(state.commits) > 1:
            with suppress(InputLost):
                await backend.catch_up(number, len(states))
    states = await backend.read()
    stored = {
        name: offset
        for state in states
        for last in state.commits[-1:]
        for name, offset in last.positions.items()
    }
    present = {
        (flow_input.name, name): offsets
        for flow_input in flow.feeds
        for name, offsets in (await _partitions_of(flow, flow_input, stored)).items()
    }
    changes += [f"{topic} is a new topic" for topic in sorted(replaced)]
    for state in states:
        if len(state.commits) > 1:
            changes.append("models go back to their last snapshot, because the records after it are gone")
        drop_log(state)
        for checkpoint in state.commits:
            checkpoint.topic_ids = topic_ids
            for name, offset in list(checkpoint.positions.items()):
                if name not in present:
                    del checkpoint.positions[name]
                    changes.append(f"{name[1]} is gone; what took its place is read from the start")
                elif (offsets := present[name]) is not None:
                    is_same = name[1].rpartition(":")[0] not in replaced
                    is_valid = is_same and offsets.start <= offset <= offsets.stop
                    checkpoint.positions[name] = new = (
                        offsets.stop if to_end else offset if is_valid else offsets.start
                    )
                    if new != offset:
                        changes.append(f"{name[1]} goes on at {new}, not at {offset}")
    if changes:
        await rewrite(backend, states)
    return changes


async def repartition(backend: Backend, partitioner: str) -> int:
    """Lay the models out for the topic's partitions as they are now. Returns the number of tasks."""
    flow, source = backend.flow, backend.flow.source
    if not (source.joins_transaction and flow.key):
        raise InputError(f"flow {flow.name} does not read a topic by key, so it has nothing to repartition")
    old, tasks = await caught_up(backend), await backend.task_count()
    checkpoints = [state.commits[-1] for state in old if state.commits]
    if not checkpoints:
        raise InputError(f"flow {flow.name} has stored nothing yet")
    present = await topic_offsets(source)
    for checkpoint in checkpoints:
        check_fit(checkpoint, flow, len(old))
    positions = {("samples", name): offsets.start for name, offsets in present.items()} | joint_positions(
        checkpoints
    )

    def place(key: str) -> int:
        return PARTITIONERS[partitioner](key.encode()) % tasks

    if tasks > 1:
        async for key, partition in unread_keys(source, flow.key, positions, present):
            if place(key) != partition:
                raise StreamcellError(
                    f"unread records of key {key!r} are in partition {partition}, and {partitioner} sends that key "
                    f"to {place(key)}; if the producer uses the other --partitioner, say so. Otherwise set "
                    "one_task = true, repartition, run until the flow has caught up, unset it and repartition again"
                )
    new = lay_out(flow, checkpoints, positions, tasks)
    # Steps that are dormant in any task stay so.
    identity = flow.identity(tasks)
    for kept in (identity_after(checkpoint, flow, tasks) for checkpoint in checkpoints):
        identity |= {part: identity[part] | kept[part] for part in ("steps", "settings")}
    for state in new:
        state.commits[-1].identity = identity
        state.entries = {name: data for name, data in old[0].entries.items() if name[1] is None}
    for state in old:
        for (step, stored_key), data in state.entries.items():
            if stored_key is not None:
                new[place(stored_key)].entries[step, stored_key] = data
    await rewrite(backend, new)
    return tasks


async def _partitions_of(
    flow: Flow, flow_input: FlowInput, stored: dict[PartitionName, int]
) -> dict[str, range] | dict[str, None]:
    """The input's partitions, with the offsets that each holds where that is known."""
    if offsets := await topic_offsets(flow_input.source):
        return offsets
    own = {name: offset for (read_by, name), offset in stored.items() if read_by == flow_input.name}
    async with flow_input.source.open(TaskContext(flow, NoStore()), flow_input, own) as partitions:
        return dict.fromkeys(partition.name for partition in partitions)
