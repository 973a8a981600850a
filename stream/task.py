"""One task of a flow: recover, then read, process and commit until stopped."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from itertools import islice
from typing import Any

import numpy as np

from streamcell.stream.batch import Batch
from streamcell.stream.checkpoint import Checkpoint
from streamcell.stream.commits import Committer, SnapshotAbandoned
from streamcell.stream.contracts import Operator, TaskContext
from streamcell.stream.flow import Step
from streamcell.stream.intake import take_in
from streamcell.stream.merge import Merge, Order
from streamcell.stream.outputs import ANSWERS, TRIAL_RECORDS, Outputs
from streamcell.stream.recovery import input_is_lost, load_state
from streamcell.stream.state import KeyedState, MemoryBudget
from streamcell.stream.threads import unless_stopped

log = logging.getLogger("streamcell")

# Larger batches of records outgrow the CPU cache, and run slower.
LARGEST_BATCH = 1024
# Batches of slow records stay short, so that commits and shutdown are never far away.
_BATCH_SECONDS = 0.1
_OPENED_AT_START = 100


class Task:
    def __init__(self, context: TaskContext, budget: MemoryBudget, gate: Operator | None = None) -> None:
        """`gate` sees each batch before the flow's own steps."""
        self.context = context
        self._flow = context.flow
        self._budget = budget
        self._gate = gate
        self._steps: Sequence[Step] = [Step(gate), *self._flow.steps] if gate else self._flow.steps
        self._batch_limit = 4
        self.states: dict[str, KeyedState] = {}
        self.busy_since: float | None = None
        """When the running step took its batch, by the monotonic clock. Waiting for a sink does not count."""

    async def run(self, stop: asyncio.Event) -> None:
        """Returns, after a last commit, when the sources end or `stop` is set."""
        async with AsyncExitStack() as stack:
            if not await unless_stopped(self._recover(stack), stop):
                return
            self._flow.meter.tasks.append(self)
            stack.callback(self._flow.meter.tasks.remove, self)
            self._flow.meter.is_connected, self._flow.meter.fault = True, None
            stopping = asyncio.ensure_future(stop.wait())
            stack.callback(stopping.cancel)
            stopping.add_done_callback(lambda _: self.committer.hurry())
            try:
                while not (stop.is_set() or self.merge.has_ended):
                    await self._turn(stopping)
                if self.merge.has_ended and self.outputs.has_started:
                    await self._finish_steps()
                if not self.outputs.is_holding:
                    await self.committer.finish()
                elif self.merge.has_ended:
                    raise self.outputs.nothing_usable()
            except SnapshotAbandoned:
                log.info(
                    "%s has committed, but had no time for a snapshot; the next run replays its log", self
                )

    async def catch_up(self) -> None:
        """Recover and snapshot, reading nothing new."""
        async with AsyncExitStack() as stack:
            await self._recover(stack)
            await self.committer.snapshot_now()

    async def _recover(self, stack: AsyncExitStack) -> None:
        for step in self._steps:
            state = self.states[step.operator.state_name] = KeyedState(step.operator, self._budget)
            stack.callback(state.close)
        commits = await load_state(self.context, self.states)
        for state in self.states.values():
            for key in islice(state, _OPENED_AT_START):
                state.peek(key)
        last = commits[-1] if commits else Checkpoint({})
        positions = (last if self._flow.is_live or not commits else commits[0]).positions
        lanes = []
        for feed in self._flow.feeds:
            own = {lane: offset for (role, lane), offset in positions.items() if role == feed.role}
            opened = await stack.enter_async_context(feed.source.open(self.context, feed, own))
            lanes += [(feed, lane) for lane in opened]
            if (
                last.has_started
                and feed.role == "samples"
                and not own.keys() <= {lane.name for lane in opened}
            ):
                raise input_is_lost(self._flow, f"{feed.source.identity} no longer starts as it did")
        self.merge = Merge(lanes)
        stack.push_async_callback(self.merge.close)
        self.outputs = Outputs(self.context, last.has_started or self.context.has_started)
        await self.outputs.open(stack, last.marks)
        self.committer = Committer(self.context, self.states, self.merge, self.outputs)
        for commit in commits[1:]:
            await self._replay(commit)
        if last.has_started:
            log.info("%s goes on from its checkpoint", self)
        if (
            last.identity != self._flow.identity(self.context.count)
            or last.positions.keys() != self.merge.positions.keys()
        ):
            # Pins where new lanes and sinks start, before anything is read from or written to them.
            await self.committer.snapshot_now()

    async def _replay(self, commit: Checkpoint) -> None:
        assert commit.order is not None
        numbers = {buffer.name: number for number, buffer in enumerate(self.merge.buffers)}
        names = list(commit.positions)
        if gone := [names[lane][1] for lane in np.unique(commit.order) if names[lane] not in numbers]:
            raise input_is_lost(
                self._flow, f"recovery needs records from {gone[0]}, which it no longer reads"
            )
        logged = np.array([numbers.get(name, 0) for name in names], np.uint16)[commit.order]
        while len(logged):
            order = self.merge.by_log(logged[: self._batch_limit])
            # The next lane in the log is checked even while it has nothing, or recovery would wait for ever.
            for lane in {logged[0], *np.unique(order)}:
                buffer = self.merge.buffers[lane]
                last_offset = buffer.offset_of(max(int(np.count_nonzero(order == lane)) - 1, 0))
                if buffer.has_ended or last_offset >= commit.positions[buffer.name]:
                    raise input_is_lost(
                        self._flow, f"records that recovery needs are gone from {buffer.lane.name}"
                    )
            if len(order):
                await self._process(order, is_replay=True)
                logged = logged[len(order) :]
            else:
                await self.merge.wait(1.0)

    async def _turn(self, stopping: asyncio.Future[Any]) -> None:
        limit = self._batch_limit
        if not self.outputs.has_started:
            limit = min(limit, TRIAL_RECORDS - self.outputs.unusable)
        order = self.merge.by_time(limit)
        if len(order):
            await self._process(order, is_replay=False)
        elif self.outputs.is_holding:
            await self.outputs.judge(0, None)
        patience = 1.0 if self.outputs.is_holding else await self.committer.commit_if_due()
        if not (len(order) or self.merge.has_ended):
            for state in self.states.values():
                state.settle()
            in_flight = self.committer.in_flight
            await self.merge.wait(
                patience, [stopping, in_flight] if in_flight and not in_flight.done() else [stopping]
            )

    async def _process(self, order: Order, *, is_replay: bool) -> None:
        arrived = self.merge.buffers[order[0]].arrived
        seconds = 0.0
        for run in self._split_at_queries(order):
            start = time.monotonic()
            batch = take_in(self.merge.pop(run), run, self._flow.added_fields)
            batch.is_replay = is_replay
            seconds += time.monotonic() - start
            if not (is_replay and batch.is_query):
                seconds += await self._pass_steps(batch)
        self.committer.note(None if is_replay else order, seconds)
        if not is_replay:
            self._flow.meter.records_in += len(order)
            self._flow.meter.observe_latency(time.monotonic() - arrived, len(order))
        fitting = int(len(order) * _BATCH_SECONDS / max(seconds, 1e-6))
        self._batch_limit = max(1, min(LARGEST_BATCH, 4 * self._batch_limit, fitting))
        # Steps and sinks may never have waited, and heartbeats and other flows share this loop.
        await asyncio.sleep(0)

    async def _pass_steps(self, batch: Batch, first: int = 0) -> float:
        """Returns the seconds that the steps took."""
        samples = 0 if batch.is_query else len(batch) + len(batch.rejections)
        labels, rejections = batch.labels, batch.rejections
        is_query, is_replay = batch.is_query, batch.is_replay
        undecoded = len(rejections)
        is_claimed_elsewhere = False
        if self.context.number > 0:
            # Every task reads all labels and queries, and the first reports those that nobody can decode.
            for shared in (labels, batch if is_query else None):
                if shared is not None:
                    shared.rejections.clear()
        seconds = 0.0
        problem = None
        for step in self._steps[first:]:
            name = step.operator.state_name
            self.busy_since = time.monotonic()
            batch = await step.operator.process(batch, self.states[name])
            self.states[name].settle()
            seconds += time.monotonic() - self.busy_since
            self.busy_since = None
            problem = problem or batch.unusable
            is_claimed_elsewhere |= step.operator is self._gate and len(rejections) > undecoded
            if not (is_replay or is_query):
                for watch in self._flow.meter.watchers:
                    watch(name, batch)
                await self.outputs.write(name, batch)
        if is_query:
            await self.outputs.write(ANSWERS, batch)
        if not is_replay:
            await self.outputs.write_dead_letters(
                rejections + (labels.rejections if labels is not None else [])
            )
            if not self.outputs.has_started:
                if samples and len(rejections) >= samples and not is_claimed_elsewhere:
                    problem = rejections[0].reason
                await self.outputs.judge(samples, problem if samples else None)
        return seconds

    async def _finish_steps(self) -> None:
        for number, step in enumerate(self._steps):
            name = step.operator.state_name
            if rest := step.operator.finish(self.states[name]):
                await self.outputs.write(name, rest)
                await self._pass_steps(rest, first=number + 1)

    def _split_at_queries(self, order: Order) -> list[Order]:
        if not self._flow.queries:
            return [order]
        is_query = np.array([buffer.feed.role == "queries" for buffer in self.merge.buffers])[order]
        return np.split(order, np.flatnonzero(is_query[1:] != is_query[:-1]) + 1)

    def __str__(self) -> str:
        return f"flow {self._flow.name}" + (f" task {self.context.number}" if self.context.count > 1 else "")
