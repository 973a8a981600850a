"""One task of a flow: recover, then read, process and commit until stopped."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

from streamcell.stream.batch import Batch, Ledger
from streamcell.stream.chain import Work
from streamcell.stream.checkpoint import Checkpoint
from streamcell.stream.commits import Committer, SnapshotAbandoned
from streamcell.stream.contracts import Operator, TaskContext
from streamcell.stream.edits import apply_edits, cannot_run_the_past, former_flow, identity_after
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow
from streamcell.stream.guard import MOST_FAILURES_IN_A_ROW
from streamcell.stream.merge import Order
from streamcell.stream.outputs import Outputs
from streamcell.stream.parts import released
from streamcell.stream.processor import LARGEST_BATCH, Processor, Result
from streamcell.stream.recovery import load_state
from streamcell.stream.startup import TRIAL_RECORDS, StartupCheck
from streamcell.stream.state import MemoryBudget, States
from streamcell.stream.threads import off_loop, unless_stopped

log = logging.getLogger("streamcell")

_OPENED_AT_START = 100


class Task:
    largest_batch = LARGEST_BATCH

    def __init__(self, context: TaskContext, budget: MemoryBudget, gate: Operator | None = None) -> None:
        """`gate` sees each batch before the flow's own steps."""
        self.context = context
        self._flow: Flow = context.flow
        self._gate = gate
        self.states = States(budget)

    @property
    def busy_since(self) -> float | None:
        """When the steps took the batch that they hold, by the monotonic clock. Waiting for a sink does not count."""
        return self._processor.guard.busy_since

    def holds(self, key: str) -> bool:
        """Whether any step, dormant ones included, has state for it."""
        return any(key in state for state in self.states.values())

    async def run(self, stop: asyncio.Event, keeps_states_open: bool = False) -> None:
        """Returns, after a last commit, when the sources end or `stop` is set."""
        async with AsyncExitStack() as stack:
            if not keeps_states_open:
                stack.callback(self.states.close)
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
                if self.merge.has_ended and self.startup.has_started and not self.committer.has_finished:
                    await self._finish_steps()
                    self.committer.finished_at = self.merge.positions
                if not self.startup.is_holding:
                    await self.committer.finish()
                elif self.merge.has_ended:
                    raise self.startup.failure()
            except SnapshotAbandoned:
                log.info(
                    "%s has committed, but had no time for a snapshot; the next run replays its log", self
                )

    async def catch_up(self) -> None:
        """Recover, apply any edit of the configuration, and snapshot, reading nothing new."""
        async with AsyncExitStack() as stack:
            stack.callback(self.states.close)
            await self._recover(stack)
            await self.committer.snapshot_now()

    async def _recover(self, stack: AsyncExitStack) -> None:
        flow, context = self._flow, self.context
        commits = await load_state(context, self.states)
        last = commits[-1] if commits else Checkpoint({})
        identity = identity_after(last, flow, context.count)
        is_edited = last.identity != identity
        if not any(commit.order is not None and len(commit.order) for commit in commits):
            commits = commits[-1:]
        elif is_edited and "order" in last.identity and (last.has_started or last.entries):
            await self._recover_as_it_was(commits)
            commits = commits[-1:]
        self._processor = processor = Processor(context, self.states, self._gate, self.largest_batch)
        if commits:
            edit = (last, flow, self.states, processor.chain.states)
            await off_loop(apply_edits, *edit) if is_edited else apply_edits(*edit)
        for state in processor.chain.states:
            for key in islice(state.keys(), _OPENED_AT_START):
                state.peek(key)
        await processor.open(stack, self.states, commits[0].positions if commits else {}, last.has_started)
        self.merge = processor.merge
        self.startup = StartupCheck(context, last.has_started)
        self.outputs = Outputs(context, self.startup)
        await self.outputs.open(stack, last.sink_positions)
        self.committer = Committer(context, identity, self.states, processor, self.outputs, self.startup)
        self.committer.finished_at = last.positions if last.has_finished else None
        for commit in commits[1:]:
            await processor.recover(commit)
        if last.has_started:
            log.info("%s goes on from its checkpoint", self)
        if is_edited or last.positions.keys() != self.merge.positions.keys():
            # Pins where new partitions and sinks start, before anything is read from or written to them.
            await self.committer.snapshot_now()

    async def _recover_as_it_was(self, commits: list[Checkpoint]) -> None:
        former = await off_loop(former_flow, self._flow, commits[-1].identity)
        try:
            for operator in former.operators:
                await off_loop(operator.warm_up)
        except (InputError, OSError) as error:
            raise cannot_run_the_past(self._flow, error) from error
        context = replace(self.context, flow=former, only_recovers=True)
        processor = Processor(context, self.states, self._gate, self.largest_batch)
        async with AsyncExitStack() as stack:
            await processor.open(stack, self.states, commits[0].positions, has_started=True)
            for commit in commits[1:]:
                await processor.recover(commit)

    async def _turn(self, stopping: asyncio.Future[Any]) -> None:
        limit = self._processor.batch_limit
        if not self.startup.has_started:
            limit = min(limit, TRIAL_RECORDS - self.startup.unusable)
        if failures := self._processor.guard.failures_in_a_row:
            limit = min(limit, max(1, MOST_FAILURES_IN_A_ROW - failures))
        order = self.merge.by_time(limit)
        if len(order):
            await self._process(order)
        elif self.startup.is_holding:
            self.startup.note(0)
            await self.outputs.write()
        patience = 1.0 if self.startup.is_holding else await self.committer.commit_if_due()
        if not (len(order) or self.merge.has_ended):
            for state in self.states.values():
                state.rebalance()
            in_flight = self.committer.in_flight
            await self.merge.wait(
                patience, [stopping, in_flight] if in_flight and not in_flight.done() else [stopping]
            )

    async def _process(self, order: Order) -> None:
        arrived, guard = self.merge.buffers[order[0]].arrived, self._processor.guard
        for result in await self._processor.process(order):
            await self._write(result)
        self.committer.note(order)
        self._flow.meter.records_in += len(order)
        self._flow.meter.observe_latency(time.monotonic() - arrived, len(order))
        if (
            guard.last_error
            and guard.failures_in_a_row >= MOST_FAILURES_IN_A_ROW
            and self.startup.has_started
        ):
            # They are committed, so that a mere run of bad records cannot stop every restart.
            await self.committer.finish()
            guard.last_error.add_note(
                f"{self} has stopped, for a step raised on {guard.failures_in_a_row} records in a row. They are "
                "dead letters; fix the step and run again"
            )
            raise guard.last_error
        # Steps and sinks may never have waited, and heartbeats and other flows share this loop.
        await asyncio.sleep(0)

    async def _write(self, result: Result) -> None:
        outcomes, meter = result.outcomes, self._flow.meter
        rejections = result.rejections + [each for outcome in outcomes for each in outcome.ledger.rejections]
        if not self.startup.has_started:
            problem = next(filter(None, (outcome.ledger.unusable for outcome in outcomes)), None)
            if rejections and len({rejection.place for rejection in rejections}) >= result.samples:
                problem = rejections[0].reason
            self.startup.note(
                result.samples, problem if result.samples else None, self._processor.guard.last_error
            )
        rejections += result.label_rejections
        for outcome in outcomes:
            rejections += outcome.label_rejections
        await self.outputs.write([write for outcome in outcomes for write in outcome.writes], rejections)
        for outcome in outcomes:
            meter.filtered += outcome.ledger.filtered
            for callback in outcome.ledger.callbacks:
                callback()
            for name, batch in outcome.outputs:
                for watch in meter.watchers:
                    watch(name, batch)

    async def _finish_steps(self) -> None:
        """Each step's timers are due, and then it gives up what it holds, before the next step does."""
        guard, event_time = self._processor.guard, self._processor.chain.event_time
        nothing = Batch.of([])
        nothing.ledger = ledger = Ledger(self._flow.validity, self._flow.key)
        for number, step in enumerate(self._flow.steps):
            name = step.operator.state_name
            for timer in event_time.pending(name) if event_time and step.operator.flushes_timers else ():
                await self._write(Result(await guard.run(Work(nothing, number + 1, timer)), [], [], 0))
            rest = step.operator.finish(self.states[name])
            guard.savepoint()
            if rest is not None:
                left = rest.ledger if isinstance(rest, Batch) else ledger
                outcomes = await guard.run(Work(released(name, rest, ledger), number + 1))
                outcomes.append(await self._processor.chain.take_over(left, number))
                await self._write(Result(outcomes, [], [], 0))

    def __str__(self) -> str:
        return f"flow {self._flow.name}" + (f" task {self.context.number}" if self.context.count > 1 else "")
