"""Loads a task's stored state, and refuses state from which going on would be wrong."""

from collections.abc import Mapping
from typing import Any

from streamcell.stream.checkpoint import Checkpoint, Entry, TaskState
from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.state import KeyedState


class InputLost(StreamcellError):
    pass


async def load_state(task: TaskContext, states: Mapping[str, KeyedState]) -> list[Checkpoint]:
    """Fill `states` from the last snapshot. Returns it and the commits after it; nothing in a new flow."""
    log = TaskState()
    async for item in task.store.load():
        if not isinstance(item, Entry):
            log.add(item)
        elif item.step in states:
            states[item.step].restore(item)
    held = sum(map(len, states.values()))
    if not (held or log.commits):
        return []
    if log.commits:
        check_fit(log.commits[-1], task.flow, task.count)
    if not (log.commits and log.commits[0].is_snapshot and log.commits[0].entries == held):
        raise state_is_lost(task.flow, "part of its stored state is gone")
    if log.commits[0].identity["source"] != task.flow.source.identity:
        # It fits all the same, so the flow had not started. Where it stood in another source means nothing.
        log.commits[0].positions = {}
    return log.commits


def check_fit(checkpoint: Checkpoint, flow: Flow, tasks: int) -> None:
    """A new step fits, and starts from nothing. Any other difference needs a decision."""
    if not (checkpoint.has_started or checkpoint.entries):
        return
    stored, wanted = checkpoint.identity, flow.identity(tasks)
    for setting in ("source", "key"):
        if stored[setting] != wanted[setting]:
            raise _misfit(flow, f"its {setting} was {stored[setting]!r} and is now {wanted[setting]!r}", "")
    if stored["tasks"] != tasks:
        raise partitions_changed(flow, stored["tasks"], tasks)
    for name, settings in stored["steps"].items():
        if change := _change(settings, wanted["steps"].get(name)):
            raise _misfit(flow, f"step {name!r} {change}", f" --step {name}")


def partitions_changed(flow: Flow, before: int, now: int) -> StreamcellError:
    return StreamcellError(
        f"flow {flow.name} keeps its keys' models in {before} partitions and now has {now}, so keys may have "
        f"moved; stop all workers and run `streamcell state repartition CONFIG {flow.name}`"
    )


def state_is_lost(flow: Flow, cause: str) -> StreamcellError:
    return StreamcellError(
        f"flow {flow.name} cannot go on: {cause}; restore a backup with "
        f"`streamcell state import CONFIG {flow.name} FILE`, or learn again with "
        f"`streamcell state reset CONFIG {flow.name}`"
    )


def input_is_lost(flow: Flow, cause: str) -> StreamcellError:
    return InputLost(
        f"flow {flow.name} cannot go on: {cause}; keep the models and read what is there now with "
        f"`streamcell state skip CONFIG {flow.name}`"
    )


def _change(stored: dict[str, Any], wanted: dict[str, Any] | None) -> str | None:
    if wanted is None:
        return "is no longer there"
    for setting in stored:
        if stored[setting] != wanted.get(setting):
            return f"had {setting} {stored[setting]!r} and now has {wanted.get(setting)!r}"
    return None


def _misfit(flow: Flow, difference: str, option: str) -> StreamcellError:
    return StreamcellError(
        f"the stored state of flow {flow.name} does not fit the configuration: {difference}; undo the edit, "
        f"give this pipeline a `name` of its own, or discard that state with "
        f"`streamcell state reset CONFIG {flow.name}{option}`"
    )
