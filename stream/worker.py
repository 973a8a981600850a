"""Runs several flows in one process, and stops them together."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from streamcell.stream.checkpoint import NoStore, Store, TaskState
from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.state import MemoryBudget, States
from streamcell.stream.task import Task
from streamcell.stream.threads import abandonable, cancel_all, is_being_cancelled, unless_stopped

GRACE_SECONDS = 8.0
_LARGEST_TABLE_BATCH = 16_384


class Backend(ABC):
    """Where a flow's state lives, and what decides which of its tasks run here."""

    flow: Flow
    has_started = False
    """Whether the stored state that was checked shows a usable record in any task."""

    async def prepare(self) -> None:  # noqa: B027
        """Checks and set-up that can go on while kernels compile."""

    async def check(self) -> list[str]:
        """Try all that a run needs, changing nothing. Returns the topics that a run would create."""
        return []

    @abstractmethod
    async def run(self, budget: MemoryBudget, stop: asyncio.Event, overwrite: bool) -> None: ...

    @abstractmethod
    async def task_count(self) -> int: ...

    @abstractmethod
    async def read(self) -> list[TaskState]:
        """What each task has committed. It writes nothing, and disturbs no running worker."""

    @abstractmethod
    async def rewrite(self, states: Sequence[TaskState]) -> None:
        """Replace all of it at once. Refused while a worker runs the flow."""

    @abstractmethod
    async def catch_up(self, task: int, tasks: int) -> None:
        """Snapshot a task, with what it has logged and any edit. Refused while a worker runs the flow."""


class LocalBackend(Backend):
    """One task, in this process."""

    @abstractmethod
    def open_store(self) -> AbstractAsyncContextManager[Store]: ...

    async def run(self, budget: MemoryBudget, stop: asyncio.Event, overwrite: bool) -> None:
        self.flow.meter.is_placed, self.flow.meter.expected_tasks = True, 1
        async with self.open_store() as store:
            await Task(TaskContext(self.flow, store, overwrite=overwrite), budget).run(stop)

    async def task_count(self) -> int:
        return 1

    async def catch_up(self, task: int, tasks: int) -> None:
        async with self.open_store() as store:
            await Task(TaskContext(self.flow, store, only_recovers=True), MemoryBudget()).catch_up()


async def run_flows(
    backends: Sequence[Backend], budget: MemoryBudget, stop: asyncio.Event, overwrite: bool
) -> None:
    """Until all sources end or `stop` is set. If one flow fails, the others checkpoint and its error is raised."""
    preparations = [asyncio.create_task(backend.prepare()) for backend in backends]
    preparations.append(asyncio.create_task(warm_up([backend.flow for backend in backends])))
    try:
        if not await unless_stopped(asyncio.gather(*preparations), stop):
            return
    finally:
        await cancel_all(preparations)

    async def run(backend: Backend) -> None:
        try:
            await backend.run(budget, stop, overwrite)
        except asyncio.CancelledError as error:
            if is_being_cancelled():
                raise
            raise RuntimeError(f"something that flow {backend.flow.name} awaited was cancelled") from error
        # A flow whose sources have ended must not keep the others from being ready.
        backend.flow.meter.is_placed, backend.flow.meter.expected_tasks = not stop.is_set(), 0

    runs = [asyncio.create_task(run(backend)) for backend in backends]
    by_ending = runs
    try:
        await unless_stopped(asyncio.wait(runs, return_when=asyncio.FIRST_EXCEPTION), stop)
        # The flow that failed first is the cause, and the others may only fail to checkpoint.
        by_ending = sorted(runs, key=lambda run: not run.done())
        stop.set()
        _, late = await asyncio.wait(runs, timeout=GRACE_SECONDS)
    finally:
        outcomes = await cancel_all(by_ending)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    if late:
        names = ", ".join(
            backend.flow.name for backend, its_run in zip(backends, runs, strict=True) if its_run in late
        )
        raise StreamcellError(
            f"flow {names} could not checkpoint within {GRACE_SECONDS:.0f} s of the stop; "
            "the next run goes on from the last commit"
        )


async def run_alone(flow: Flow, budget: MemoryBudget | None = None) -> States:
    """Run a finite flow from nothing, as fast as it goes, storing nothing. Returns its steps' states."""
    await warm_up([flow])
    task = Task(TaskContext(flow, NoStore()), budget or MemoryBudget())
    task.largest_batch = _LARGEST_TABLE_BATCH
    await task.run(asyncio.Event(), keeps_states_open=True)
    return task.states


async def warm_up(flows: Sequence[Flow]) -> None:
    def compile_all() -> None:
        for flow in flows:
            for operator in flow.operators:
                operator.warm_up()

    await abandonable(compile_all)
