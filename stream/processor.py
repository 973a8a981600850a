"""A flow's open sources and its steps: takes messages in a given order, whether they are new or logged."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import NamedTuple

import numpy as np

from streamcell.stream.batch import Rejection
from streamcell.stream.chain import Chain, Outcome, Work
from streamcell.stream.checkpoint import Checkpoint, PartitionName, Verdict
from streamcell.stream.contracts import Operator, TaskContext
from streamcell.stream.guard import Guard
from streamcell.stream.intake import Intake
from streamcell.stream.merge import Merge, Order
from streamcell.stream.recovery import input_is_lost
from streamcell.stream.state import KeyedState, States

# Larger batches of records outgrow the CPU cache, and run slower. Packed rows take a tenth of the memory.
LARGEST_BATCH, LARGEST_PACKED_BATCH = 1024, 8192
# Batches of slow records stay short, so that commits and shutdown are never far away.
_BATCH_SECONDS = 0.1


class Result(NamedTuple):
    """Of a run of messages that are all queries, or none."""

    outcomes: list[Outcome]
    rejections: list[Rejection]
    """The samples or queries that reached no step."""
    label_rejections: list[Rejection]
    samples: int
    """How many of them tell whether the flow is set up rightly."""


class Processor:
    def __init__(self, task: TaskContext, states: States, gate: Operator | None, largest_batch: int) -> None:
        """`gate` sees each batch before the flow's own steps, and keeps no state."""
        self._task = task
        self._flow = task.flow
        self._gate = gate
        self._gate_state = KeyedState(gate) if gate else None
        self._largest_batch = largest_batch
        self.chain = Chain(task.flow, states)
        self.batch_limit = 4
        self.seconds = 0.0
        """What running all this again would take."""

    async def open(
        self, stack: AsyncExitStack, states: States, positions: Mapping[PartitionName, int], has_started: bool
    ) -> None:
        partitions = []
        for feed in self._flow.feeds:
            source = feed.source
            own = {partition: offset for (name, partition), offset in positions.items() if name == feed.name}
            opened = await stack.enter_async_context(source.open(self._task, feed, own))
            codec = source.codec and await stack.enter_async_context(source.codec.open(source))
            intake = Intake(self._flow, feed, codec)
            partitions += [(intake, partition) for partition in opened]
            if has_started and feed.role == "samples" and not own.keys() <= {each.name for each in opened}:
                raise input_is_lost(self._flow, f"{source.identity} no longer starts as it did")
        self.merge = Merge(partitions)
        stack.push_async_callback(self.merge.close)
        self.guard = Guard(self._flow, self.chain, states.budget, self._task.count)
        stack.callback(self.guard.close)

    async def process(self, order: Order, logged: Mapping[Verdict, str] | None = None) -> list[Result]:
        start, results, decoding = time.monotonic(), [], 0.0
        largest = self._largest_batch
        for run in self.merge.split_at_queries(order) if self._flow.queries else [order]:
            batch, rejections, label_rejections, seconds = self.merge.pop(run)
            decoding += seconds
            if batch.fields.rows.is_packed:
                largest = max(largest, LARGEST_PACKED_BATCH)
            if logged is not None and batch.is_query:
                continue
            samples = 0 if batch.is_query else len(batch) + len(rejections)
            if self._task.number > 0:
                # Every task reads all labels and queries, and the first reports those that nobody can decode.
                rejections, label_rejections = [] if batch.is_query else rejections, []
            if self._gate and self._gate_state is not None:
                asked = time.monotonic()
                batch = await self._gate.process(
                    batch.copy(batch.ledger.blank(logged is not None)), self._gate_state
                )
                # It waits for the broker as long for one record as for many, which must not shrink the batches.
                start += time.monotonic() - asked
                # A key that belongs to another task shows that the settings work.
                samples += bool(batch.ledger.rejections)
                rejections = rejections + batch.ledger.rejections
            results.append(
                Result(await self.guard.run(Work(batch), logged), rejections, label_rejections, samples)
            )
        seconds = time.monotonic() - start
        self.seconds += seconds + decoding
        fitting = int(len(order) * _BATCH_SECONDS / max(seconds, 1e-6))
        self.batch_limit = max(1, min(largest, 4 * self.batch_limit, fitting))
        return results

    async def recover(self, commit: Checkpoint) -> None:
        """Run a commit's records again."""
        assert commit.order is not None
        numbers = {buffer.name: number for number, buffer in enumerate(self.merge.buffers)}
        names = list(commit.positions)
        if gone := [names[number][1] for number in np.unique(commit.order) if names[number] not in numbers]:
            raise input_is_lost(
                self._flow, f"recovery needs records from {gone[0]}, which it no longer reads"
            )
        logged = np.array([numbers.get(name, 0) for name in names], np.uint16)[commit.order]
        verdicts = dict.fromkeys(commit.set_aside, "")
        while len(logged):
            order = self.merge.by_log(logged[: self.batch_limit])
            # The next partition in the log is checked even while it has nothing, or recovery would wait for ever.
            for number in {logged[0], *np.unique(order)}:
                buffer = self.merge.buffers[number]
                last_offset = buffer.offset_of(max(int(np.count_nonzero(order == number)) - 1, 0))
                if buffer.has_ended or last_offset >= commit.positions[buffer.name]:
                    raise input_is_lost(
                        self._flow, f"records that recovery needs are gone from {buffer.partition.name}"
                    )
            if len(order):
                await self.process(order, verdicts)
                logged = logged[len(order) :]
                await asyncio.sleep(0)
            else:
                await self.merge.wait(1.0)
