"""A dry run: each flow goes on from its stored state, into sinks that only remember."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from streamcell.connectors.codecs import as_text, written_records
from streamcell.connectors.memory import MemorySource
from streamcell.pipeline import Pipeline
from streamcell.stream.batch import Batch, Record
from streamcell.stream.checkpoint import Checkpoint, Entry, NoStore, TaskState, is_internal
from streamcell.stream.contracts import Sink, TaskContext, Writer
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Route
from streamcell.stream.state import MemoryBudget
from streamcell.stream.task import Task
from streamcell.stream.worker import Backend, warm_up

# Enough for the steps to notice what is wrong only over many records, such as pooled units.
_RECORDS = 2000
_SECONDS = 2.0
_CAMERA_SECONDS = 15.0


class _Notes(logging.StreamHandler):  # type: ignore[type-arg]
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1
        super().emit(record)


class _ReadOnlyStore(NoStore):
    def __init__(self, state: TaskState) -> None:
        self._state = state

    async def load(self) -> AsyncIterator[Entry | Checkpoint]:
        for name, data in self._state.entries.items():
            yield Entry(*name, data)
        for checkpoint in self._state.commits:
            yield checkpoint


class _StandIn(Sink, Writer):
    def __init__(self, sink: Sink, title: str, shown: int) -> None:
        self.fields, self._rename = sink.fields, getattr(sink, "rename", None)
        self.title = (
            f"{title} -> {getattr(sink, 'topic', None) or getattr(sink, 'path', type(sink).__name__)}"
        )
        self.first: list[Record] = []
        self.count = 0
        self._shown = shown

    @asynccontextmanager
    async def open(self, task: TaskContext, position: Any) -> AsyncIterator[Writer]:
        yield self

    async def write(self, batch: Batch) -> Mapping[int, str]:
        self.first += written_records(
            batch.select(slice(self._shown - len(self.first))), self.fields, self._rename
        )
        self.count += len(batch)
        return {}


async def preview(pipeline: Pipeline, shown: int) -> None:
    """Prints what it finds, and raises what would stop a run."""
    notes = _Notes(sys.stdout)
    logging.basicConfig(handlers=[notes], level=logging.WARNING, format="  note: %(message)s")
    for flow in pipeline.flows:
        backend = pipeline.backend(flow)
        print(f"flow {flow.name}: reads {', '.join(source.identity for source in flow.sources)}")
        can_read = await _check_topics(backend)
        states, tasks = await backend.read(), await backend.task_count()
        models = sum(
            key is not None and not is_internal(step) for state in states for step, key in state.entries
        )
        stand_ins = {route.name: _StandIn(route.sink, _title_of(route), shown) for route in flow.routes}
        for sink in flow.sinks:
            await sink.check()
        if can_read:
            await warm_up([flow])
            await _dry_run(backend, [*states, *[TaskState()] * tasks][:tasks], stand_ins, shown)
        is_new = not any(state.commits for state in states)
        print(
            "  nothing is stored yet" if is_new else f"  the stored state fits, and has {models:,} model(s)"
        )
        print(
            f"  tried {flow.meter.records_in:,} record(s)"
            + f", and filtered out {flow.meter.filtered:,}" * bool(flow.meter.filtered)
            if flow.meter.records_in
            else "  no record is waiting"
        )
        for sink in stand_ins.values():
            if sink.count:
                print(f"  {sink.title}: {sink.count:,} record(s)")
                print("".join(f"    {as_text(record, binary=False)}\n" for record in sink.first), end="")
    print(
        f"The configuration {'would run, but see the notes' if notes.count else 'is good'}. Nothing was written."
    )


async def _check_topics(backend: Backend) -> bool:
    """Whether the samples' topic exists. Labels and queries whose topics do not are taken to be empty."""
    missing = await backend.check()
    if missing:
        print(f"  a run would create {', '.join(missing)}")
    absent = [
        feed
        for feed in backend.flow.feeds
        if feed.source.joins_transaction and feed.source.identity.removeprefix("topic ") in missing
    ]
    for feed in absent:
        feed.source = MemorySource([])
    return all(feed.role != "samples" for feed in absent)


def _title_of(route: Route) -> str:
    if is_internal(route.step):
        return route.step.strip("()")
    return f"step {route.step}" + (f", {route.side_output}" if route.side_output else "")


async def _dry_run(
    backend: Backend, states: list[TaskState], stand_ins: Mapping[str, Sink], shown: int
) -> None:
    flow, meter = backend.flow, backend.flow.meter
    camera = getattr(flow.source, "meter", None)

    def has_seen_enough(task: Task) -> bool:
        if flow.is_live:
            return meter.records_in >= max(shown, 1) or bool(camera and camera.problem)
        return meter.records_in >= _RECORDS or (flow.can_replay and not task.merge.lag)

    has_started, failure = backend.has_started, None
    for number, state in enumerate(states):
        context = TaskContext(
            flow, _ReadOnlyStore(state), number, len(states), has_started=has_started, stand_ins=stand_ins
        )
        task = Task(context, MemoryBudget())
        stop = asyncio.Event()
        run = asyncio.create_task(task.run(stop))
        while not (run.done() or task in meter.tasks):
            await asyncio.wait([run], timeout=0.01)
        deadline = time.monotonic() + (_CAMERA_SECONDS if flow.is_live else _SECONDS)
        while not (run.done() or has_seen_enough(task) or (time.monotonic() > deadline)):
            await asyncio.wait([run], timeout=0.01)
        problem = camera and camera.problem
        stop.set()
        await run
        has_started |= task.startup.has_started
        if task.startup.is_holding:
            failure = task.startup.failure()
        if flow.is_live and not meter.records_in:
            raise StreamcellError(
                f"flow {flow.name}: {problem or f'no frame came in {_CAMERA_SECONDS:.0f} s'}"
            )
        if meter.records_in >= _RECORDS:
            break
    if failure and not has_started:
        raise failure
