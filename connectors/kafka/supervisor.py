"""One worker's membership of a flow's group: it runs the tasks whose leases it holds, through any fault."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from streamcell.connectors.kafka.assignment import Placement
from streamcell.connectors.kafka.claims import Claims, open_claims
from streamcell.connectors.kafka.clients import BrokerFault, Unreachable
from streamcell.connectors.kafka.key_ownership import OwnKeys
from streamcell.connectors.kafka.leases import Leases, join_group
from streamcell.connectors.kafka.settings import FlowNames, Kafka
from streamcell.connectors.kafka.source import PartitionsChanged
from streamcell.connectors.kafka.store import open_store
from streamcell.connectors.kafka.topic_watch import TopicWatch
from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.state import MemoryBudget
from streamcell.stream.task import Task
from streamcell.stream.threads import cancel_all, unless_stopped

log = logging.getLogger("streamcell")

_LONGEST_BACK_OFF = 10.0
WATCH_SECONDS = 2.0


class BackOff:
    def __init__(self, flow: Flow, kafka: Kafka) -> None:
        self._flow = flow
        # Long enough for a heartbeat to tell a fenced owner that the task has moved, or it would fence back.
        self._shortest = self._seconds = 1.5 * kafka.heartbeat_seconds
        self._last_try = time.monotonic()

    async def after(self, fault: BrokerFault, stop: asyncio.Event) -> None:
        if stop.is_set():
            raise StreamcellError(
                f"flow {self._flow.name} stopped without a checkpoint ({fault}); "
                "the next run goes on from the last commit"
            )
        if time.monotonic() - self._last_try > _LONGEST_BACK_OFF:
            self._seconds = self._shortest
        log.warning(
            "flow %s: %s; trying again from the last commit in %.1f s", self._flow.name, fault, self._seconds
        )
        self._flow.meter.restarts += 1
        self._flow.meter.is_connected = not isinstance(fault, Unreachable)
        self._flow.meter.fault = str(fault)
        await unless_stopped(asyncio.sleep(self._seconds), stop)
        self._seconds = min(1.5 * self._seconds, _LONGEST_BACK_OFF)
        self._last_try = time.monotonic()


class TaskSupervisor:
    def __init__(
        self, context: TaskContext, kafka: Kafka, names: FlowNames, watch: TopicWatch, budget: MemoryBudget
    ) -> None:
        """Each task gets `context` with its own store and number."""
        self._context = context
        self._flow, self._tasks = context.flow, context.count
        self._kafka, self._names = kafka, names
        self._watch, self._budget = watch, budget
        self._ownership: Claims | None = None
        self._running: dict[int, asyncio.Task[None]] = {}
        # These only ever end in an error.
        self._upkeep: list[asyncio.Task[None]] = []

    async def run(self, placement: Placement, stop: asyncio.Event) -> None:
        """Until `stop` is set or the sources end. The group is left only after the tasks' last snapshots."""
        meter = self._flow.meter
        async with AsyncExitStack() as stack:
            if not await unless_stopped(self._join(stack, placement), stop):
                return
            stack.callback(setattr, meter, "is_placed", False)
            stack.push_async_callback(lambda: cancel_all(list(self._running.values())))
            while not stop.is_set():
                changed = asyncio.create_task(self._leases.has_changed.wait())
                watched: list[asyncio.Task[Any]] = [changed, *self._upkeep, *self._running.values()]
                await unless_stopped(asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED), stop)
                changed.cancel()
                if ended := [task for task in watched[1:] if task.done()]:
                    for task in ended:
                        task.result()
                    break
                if self._leases.has_changed.is_set() and not stop.is_set():
                    await self._follow_leases(stop)
            await asyncio.gather(*self._running.values())

    async def catch_up(self, number: int) -> None:
        async with AsyncExitStack() as stack:
            await self._follow_ownership(stack)
            await (await self._open_task(stack, number)).catch_up()

    async def _join(self, stack: AsyncExitStack, placement: Placement) -> None:
        await self._follow_ownership(stack)
        self._leases: Leases = await stack.enter_async_context(
            join_group(self._kafka, self._names, placement)
        )
        self._keep_up(stack, self._leases.keep(self._flow))
        self._keep_up(stack, self._watch_cluster())

    def _keep_up(self, stack: AsyncExitStack, work: Coroutine[None, None, None]) -> None:
        self._upkeep.append(asyncio.create_task(work))
        stack.push_async_callback(cancel_all, self._upkeep[-1:])

    async def _watch_cluster(self) -> None:
        """An idle task commits nothing, and so would notice nothing."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                await self._watch.confirm()
            except PartitionsChanged:
                raise
            except BrokerFault:
                pass

    async def _follow_ownership(self, stack: AsyncExitStack) -> None:
        if self._tasks > 1:
            self._ownership = await stack.enter_async_context(
                open_claims(self._kafka, self._names.keys_topic)
            )
            self._keep_up(stack, self._ownership.follow())

    async def _follow_leases(self, stop: asyncio.Event) -> None:
        self._leases.has_changed.clear()
        held, meter = self._leases.tasks, self._flow.meter
        if held != self._running.keys() or not meter.is_placed:
            doing = (
                f"runs task {', '.join(map(str, sorted(held)))} of {self._tasks}"
                if self._tasks > 1
                else "runs it"
            )
            log.info("flow %s: this worker %s", self._flow.name, doing if held else "stands by")
        # No last snapshot: the new owner is fencing these tasks already, and replays what they committed.
        await cancel_all([self._running.pop(number) for number in self._running.keys() - held])
        for number in held - self._running.keys():
            self._running[number] = asyncio.create_task(self._keep_running(number, stop))
        meter.rebalances += 1
        meter.is_placed, meter.is_connected, meter.expected_tasks = True, True, len(held)
        meter.fault = meter.fault if held else None

    async def _keep_running(self, number: int, stop: asyncio.Event) -> None:
        back_off = BackOff(self._flow, self._kafka)
        while await unless_stopped(self._leases.is_settled.wait(), stop) and not stop.is_set():
            try:
                async with AsyncExitStack() as stack:
                    opening = asyncio.create_task(self._open_task(stack, number))
                    if await unless_stopped(opening, stop):
                        await opening.result().run(stop)
                return
            except PartitionsChanged:
                raise
            except BrokerFault as fault:
                weakness = isinstance(fault, Unreachable) and self._watch.weakness(2 * WATCH_SECONDS)
                await back_off.after(BrokerFault(f"{fault}; {weakness}") if weakness else fault, stop)

    async def _open_task(self, stack: AsyncExitStack, number: int) -> Task:
        store = await stack.enter_async_context(
            open_store(self._flow, self._kafka, self._names, self._watch, number)
        )
        context = replace(self._context, store=store, number=number)
        gate = None
        if self._ownership:
            gate = OwnKeys(self._ownership, number, self._tasks, store.admin, lambda key: task.holds(key))
        task: Task = Task(context, self._budget, gate)
        return task
