"""Backups, single models in and out, and resets."""

from pathlib import Path
from typing import Any

from streamcell.connectors.kafka.publish import PARTITIONERS
from streamcell.connectors.kafka.source import partition_of
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.stream import stored
from streamcell.stream.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    Entry,
    PartitionName,
    TaskState,
    is_internal,
)
from streamcell.stream.edits import check_fit, identity_after
from streamcell.stream.entries import dump_entry, dumped_in
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow
from streamcell.stream.worker import Backend, warm_up

_BACKUP = "state backup"


async def export_backup(backend: Backend, path: Path) -> None:
    states = await backend.read()
    if not any(state.commits for state in states):
        raise InputError(f"flow {backend.flow.name} has stored nothing yet")
    tasks = [
        {
            "entries": [[*name, data] for name, data in state.entries.items()],
            "commits": [checkpoint.pack() for checkpoint in state.commits],
        }
        for state in states
    ]
    stored.save(path, _BACKUP, FORMAT_VERSION, tasks)


async def import_backup(backend: Backend, path: Path) -> None:
    states = [
        TaskState(
            {(step, key): data for step, key, data in task["entries"]},
            [Checkpoint.unpack(data, f"a checkpoint in {path}") for data in task["commits"]],
        )
        for task in stored.load(path, _BACKUP, FORMAT_VERSION)
    ]
    for state in states:
        if state.commits:
            check_fit(state.commits[-1], backend.flow, len(states))
    await rewrite(backend, states)


async def export_model(backend: Backend, step_name: str, key: str | None, path: Path) -> None:
    step = _model_step(backend.flow, step_name)
    name = step_name, _key(backend.flow, step, key)
    for state in await backend.read():
        if name in state.entries:
            identity = state.commits[-1].identity
            check_fit(state.commits[-1], backend.flow, identity["tasks"])
            dumped = dumped_in(step, Entry(*name, state.entries[name]))
            if _is_edited(state, backend.flow):
                before = identity["steps"][step_name] | identity.get("settings", {}).get(step_name, {})
                dumped = step.edit_state(name[1], dumped, before)
            value: Any = step.load_state(name[1], dumped)
            step.model_from(value).save(path)
            return
    raise _no_model(step_name, key)


async def import_model(
    backend: Backend, step_name: str, key: str | None, path: Path, partitioner: str
) -> None:
    step = _model_step(backend.flow, step_name)
    name = step_name, _key(backend.flow, step, key)
    value = step.state_from(type(step.template).load(path))
    states = await caught_up(backend)
    if not any(state.commits for state in states):
        states = [TaskState() for _ in range(await backend.task_count())]
    owners = [state for state in states if any(known == name[1] for _, known in state.entries)]
    owner = owners[0] if owners else states[PARTITIONERS[partitioner]((key or "").encode()) % len(states)]
    if owner.commits:
        check_fit(owner.commits[-1], backend.flow, len(states))
    if step.share:
        # The units' offsets were measured from the model that goes.
        owner.entries = {other: data for other, data in owner.entries.items() if other[0] != step_name}
    owner.entries[name] = dump_entry(step, name[1], value).data
    await rewrite(backend, states)


async def reset_models(backend: Backend, step: str | None, key: str | None) -> int:
    """Forget a step's models, a key's, or both at once. Positions stay. Returns how many entries went."""
    # A whole step is reset when it no longer fits, and then its log cannot be replayed first.
    states = await (backend.read() if key is None else caught_up(backend))
    names = [
        (state, name)
        for state in states
        for name in state.entries
        if step in (None, name[0]) and key in (None, name[1])
    ]
    for state, name in names:
        del state.entries[name]
    steps = [checkpoint.identity["steps"] for state in states for checkpoint in state.commits]
    if not names and (key is not None or not any(step in known for known in steps)):
        raise _no_model(step, key)
    if key is None:
        for known in steps:
            known.pop(step, None)
    await rewrite(backend, states)
    return sum(not is_internal(name[0]) for _, name in names)


async def reset_flow(backend: Backend, keep_positions: bool) -> None:
    tasks = await backend.task_count()
    old = [state.commits[-1] for state in await backend.read() if state.commits] if keep_positions else []
    if old and old[0].identity["source"] != backend.flow.source.identity:
        raise InputError(
            f"the stored positions are in {old[0].identity['source']}; leave out --keep-positions"
        )
    await rewrite(backend, lay_out(backend.flow, old, joint_positions(old), tasks))


def joint_positions(checkpoints: list[Checkpoint]) -> dict[PartitionName, int]:
    """Tasks read labels and queries each at its own pace. From the earliest place, none is lost."""
    positions: dict[PartitionName, int] = {}
    for checkpoint in checkpoints:
        for place, offset in checkpoint.positions.items():
            positions[place] = min(offset, positions.get(place, offset))
    return positions


def lay_out(
    flow: Flow, old: list[Checkpoint], positions: dict[PartitionName, int], tasks: int
) -> list[TaskState]:
    """Tasks without models, each with its share of the positions."""
    sinks = old[0].sink_positions if old else {}
    has_started = any(checkpoint.has_started for checkpoint in old)
    topic_ids = {topic: id_ for checkpoint in old for topic, id_ in checkpoint.topic_ids.items()}
    states = []
    for number in range(tasks):
        own = {
            (role, place): offset
            for (role, place), offset in positions.items()
            if tasks == 1 or role != "samples" or partition_of(place).partition == number
        }
        states.append(
            TaskState(
                commits=[
                    Checkpoint(flow.identity(tasks), own, sinks, has_started=has_started, topic_ids=topic_ids)
                ]
            )
        )
    return states


async def caught_up(backend: Backend) -> list[TaskState]:
    """The stored state, with nothing left to replay and no edit left to apply."""
    states = await backend.read()
    behind = [
        number
        for number, state in enumerate(states)
        if len(state.commits) > 1 or _is_edited(state, backend.flow)
    ]
    if not behind:
        return states
    await warm_up([backend.flow])
    for number in behind:
        await backend.catch_up(number, len(states))
    return await backend.read()


def drop_log(state: TaskState) -> None:
    """Keep the last positions, so that nothing is output twice, with the models as at the last snapshot."""
    state.commits = state.commits[-1:]
    for checkpoint in state.commits:
        checkpoint.order, checkpoint.set_aside = None, []


async def rewrite(backend: Backend, states: list[TaskState]) -> None:
    for state in states:
        state.commits = state.commits or [Checkpoint(backend.flow.identity(len(states)))]
        for checkpoint in state.commits:
            checkpoint.entries = len(state.entries)
            checkpoint.steps_with_state = sorted({step for step, _ in state.entries})
    await backend.rewrite(states)


def _is_edited(state: TaskState, flow: Flow) -> bool:
    return any(
        last.identity != identity_after(last, flow, last.identity["tasks"]) for last in state.commits[-1:]
    )


def _model_step(flow: Flow, name: str) -> LayeredStep:
    steps = {
        step.operator.state_name: step.operator
        for step in flow.steps
        if isinstance(step.operator, LayeredStep)
    }
    if name not in steps:
        raise InputError(
            f"flow {flow.name} has no rbf or fuzzy step {name!r}; it has {', '.join(steps) or 'none'}"
        )
    return steps[name]


def _key(flow: Flow, step: LayeredStep, key: str | None) -> str | None:
    """A model that the keys share is filed under None."""
    if step.share:
        if key:
            raise InputError(f"the keys of step {step.state_name} share one model; leave out --key")
        return None
    if bool(flow.key) != bool(key):
        raise InputError(
            f"flow {flow.name} has " + ("a model for each key; give --key" if flow.key else "no keys")
        )
    return key or ""


def _no_model(step: str | None, key: str | None) -> InputError:
    wanted = " and ".join(f"{what} {value!r}" for what, value in (("step", step), ("key", key)) if value)
    return InputError(f"no model is stored for {wanted}; `streamcell state list --keys` shows what is")
