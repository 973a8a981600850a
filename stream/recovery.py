"""Loads a task's stored state, and refuses state from which going on would be wrong."""

from streamcell.stream.checkpoint import Checkpoint, Entry, TaskState
from streamcell.stream.contracts import TaskContext
from streamcell.stream.edits import check_fit
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.state import States


class InputLost(StreamcellError):
    pass


async def load_state(task: TaskContext, states: States) -> list[Checkpoint]:
    """Fill `states` from the last snapshot. Returns it and the commits after it; nothing in a new flow."""
    log = TaskState()
    async for item in task.store.load():
        if isinstance(item, Entry):
            states.named(item.step).restore(item)
        else:
            log.add(item)
    held = sum(map(len, states.values()))
    if not (held or log.commits):
        return []
    if log.commits:
        check_fit(log.commits[-1], task.flow, task.count)
    if not (log.commits and log.commits[0].is_snapshot and log.commits[0].entries == held):
        raise state_is_lost(task.flow, "part of its stored state is gone")
    if log.commits[0].identity["source"] != task.flow.source.identity:
        # It fits all the same, so the flow had not started. Where it stood in another source means nothing.
        for commit in log.commits:
            commit.positions = {}
    return log.commits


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
