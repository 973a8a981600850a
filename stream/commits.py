"""When a task commits, and when a commit is a snapshot."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamcell.stream.checkpoint import Checkpoint, Entry, EntryName, PartitionName
from streamcell.stream.contracts import TaskContext
from streamcell.stream.merge import Order
from streamcell.stream.outputs import Outputs
from streamcell.stream.processor import Processor
from streamcell.stream.snapshot_policy import SinceSnapshot
from streamcell.stream.startup import StartupCheck
from streamcell.stream.state import States
from streamcell.stream.threads import off_loop, unless_stopped

_BACKLOG_RECORDS = 10_000
_PUT_GROUP_BYTES = 4 * 2**20


class SnapshotAbandoned(Exception):
    """All records are committed, but the store holds part of a snapshot and must commit nothing more."""


class Committer:
    """One commit is in flight at a time, and the task works on meanwhile."""

    def __init__(
        self,
        task: TaskContext,
        identity: dict[str, Any],
        states: States,
        processor: Processor,
        outputs: Outputs,
        startup: StartupCheck,
    ) -> None:
        self._task = task
        self._policy = task.store.snapshot_policy
        self._identity = identity
        self._states = states
        self._processor = processor
        self._merge = processor.merge
        self._outputs = outputs
        self._startup = startup
        self._can_replay = task.flow.can_replay
        # A dry run must leave the messages for the real one.
        self._acknowledges = task.stand_ins is None and any(f.source.acknowledges for f in task.flow.feeds)
        # What is acknowledged never comes again, so its effect on the state must be stored first.
        self._always_snapshots = self._acknowledges and not self._can_replay
        self._orders: list[Order] = []
        self._positions = self._merge.positions
        self._snapshot_seconds = 0.0
        self._snapshot_bytes = 0
        self._last_record = self._last_start = time.monotonic()
        self._is_out_of_time = asyncio.Event()
        self.last_commit = self.last_snapshot = time.monotonic()
        self.in_flight: asyncio.Future[None] | None = None
        self.finished_at: dict[PartitionName, int] | None = None

    @property
    def has_finished(self) -> bool:
        """Whether no record has come since the steps last finished. If asked again, they may give the same."""
        return self.finished_at == self._merge.positions

    def note(self, order: Order) -> None:
        """These messages were processed."""
        self._orders.append(order)
        self._last_record = time.monotonic()

    async def commit_if_due(self) -> float:
        """Returns how many seconds may pass before the next call."""
        if self.in_flight:
            if not self.in_flight.done():
                return 1.0
            await self.wait_for_commit()
        now = time.monotonic()
        if (wait := self._last_start + self._task.store.commit_interval - now) > 0:
            return wait
        wait = self._last_start + self._task.store.backlog_commit_interval - now
        if wait > 0 and self._merge.lag > _BACKLOG_RECORDS:
            return wait
        has_changes = self._changed_entries > 0
        if has_changes and (self._always_snapshots or self._policy.is_due(self._since_snapshot(now))):
            await self._snapshot()
        elif self._has_uncommitted:
            await self._commit(as_snapshot=not has_changes)
        return 1.0

    def hurry(self) -> None:
        """The task has been told to stop."""
        asyncio.get_running_loop().call_later(self._policy.last_seconds, self._is_out_of_time.set)

    async def finish(self) -> None:
        """The last commit. A snapshot spares the next run its replay, but is not worth waiting out an outage."""
        await self.wait_for_commit()
        if self._has_uncommitted or (self._changed_entries and self._task.flow.meter.is_connected):
            await self._snapshot()
            await self.wait_for_commit()

    async def snapshot_now(self) -> None:
        await self._commit(as_snapshot=True)
        await self.wait_for_commit()

    async def _snapshot(self) -> None:
        # What steps give up at the end is in no log, so it must commit together with their state.
        if (
            self._changed_entries <= self._policy.few_entries
            or self._merge.has_ended
            or self._always_snapshots
        ):
            await self._commit(as_snapshot=True)
            return
        # This may take many seconds. With the records committed first, neither their results nor a stop need wait.
        if self._has_uncommitted:
            await self._commit(as_snapshot=False)
            await self.wait_for_commit()
        if not await unless_stopped(self.snapshot_now(), self._is_out_of_time):
            raise SnapshotAbandoned

    async def _commit(self, *, as_snapshot: bool) -> None:
        await self.wait_for_commit()
        self._last_start = time.monotonic()
        self._positions = self._merge.positions
        checkpoint = Checkpoint(
            self._identity,
            self._positions,
            await self._outputs.flush(),
            entries=sum(map(len, self._states.values())),
            has_started=self._startup.has_started,
            steps_with_state=[name for name, state in self._states.items() if len(state)],
            has_finished=self.has_finished,
        )
        if as_snapshot:
            await self._put_entries()
        elif self._can_replay:
            checkpoint.order = np.concatenate([np.empty(0, np.uint16), *self._orders])
            checkpoint.set_aside = self._processor.guard.set_aside
        else:
            checkpoint.order = np.empty(0, np.uint16)
        self._orders, self._processor.guard.set_aside = [], []
        self.in_flight = self._task.store.commit(checkpoint)

    async def wait_for_commit(self) -> None:
        """Wait for the commit in flight, and raise its error."""
        if self.in_flight:
            await self.in_flight
            self.in_flight = None
            self.last_commit = time.monotonic()
            if self.last_snapshot >= self._last_start:
                self._snapshot_seconds = self.last_commit - self._last_start
            self._task.flow.meter.commits += 1
            for buffer in self._merge.buffers if self._acknowledges else ():
                await buffer.partition.acknowledge(self._positions[buffer.name])

    @property
    def _has_uncommitted(self) -> bool:
        return bool(self._orders) or self._positions != self._merge.positions

    @property
    def _changed_entries(self) -> int:
        return sum(state.changes for state in self._states.values()) * self._task.store.keeps_state

    def _since_snapshot(self, now: float) -> SinceSnapshot:
        return SinceSnapshot(
            now - self.last_snapshot,
            self._processor.seconds,
            now - self._last_record,
            self._can_replay,
            self._snapshot_seconds,
            self._snapshot_bytes,
        )

    async def _put_entries(self) -> None:
        store = self._task.store
        changed = ((name, key) for name, state in self._states.items() for key in state.changed_keys())
        old = dict.fromkeys(store.entries_to_rewrite())

        def each_once() -> Iterator[EntryName]:
            for name in changed:
                old.pop(name, None)
                yield name
            yield from old

        waiting = each_once()
        self._snapshot_bytes = 0

        def pack_some() -> list[Entry]:
            entries, size = [], 0
            while size < _PUT_GROUP_BYTES and (name := next(waiting, None)):
                entries.append(self._states[name[0]].entry(name[1]))
                size += len(entries[-1].data)
            self._snapshot_bytes += size
            return entries

        if self._changed_entries or old:
            self._task.flow.meter.snapshots += 1
            while entries := await off_loop(pack_some):
                for entry in entries:
                    await store.put(entry)
                if sum(len(entry.data) for entry in entries) < _PUT_GROUP_BYTES:
                    break
        for state in self._states.values():
            state.mark_stored()
        self.last_snapshot = time.monotonic()
        self._processor.seconds = 0.0
