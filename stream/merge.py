"""Puts the records of a task's lanes into one order: by time when reading, by the log when recovering."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.checkpoint import PartitionName
from streamcell.stream.contracts import Chunk, SourcePartition
from streamcell.stream.flow import FlowInput
from streamcell.stream.threads import cancel_all

Order = NDArray[np.uint16]
"""For each record in turn, the number of its lane."""


class Slice(NamedTuple):
    lane: int
    feed: FlowInput
    chunk: Chunk
    rows: slice


class Buffer:
    """One lane's chunk in hand, and the read of the next. That bounds what a lane holds in memory."""

    def __init__(self, feed: FlowInput, lane: SourcePartition) -> None:
        self.feed = feed
        self.lane = lane
        self.name: PartitionName = (feed.role, lane.name)
        self.position = lane.start
        # Until its first read, a lane that can have a backlog is taken to have one.
        self.chunk = Chunk("", (), [], lane.start, backlog=0 if feed.source.is_live else 1)
        self.arrived = time.monotonic()
        self.has_ended = False
        self.reading: asyncio.Task[Chunk | None] | None = None
        self._taken = 0
        self._times: NDArray[np.int64] | None = None

    @property
    def remaining(self) -> int:
        return len(self.chunk.values) - self._taken

    @property
    def backlog(self) -> int:
        return 0 if self.has_ended else self.chunk.backlog

    def refill(self) -> None:
        if self.reading and self.reading.done() and not self.remaining:
            chunk, self.reading = self.reading.result(), None
            if chunk is None:
                self.has_ended = True
            else:
                self.chunk, self._taken, self._times, self.arrived = chunk, 0, None, time.monotonic()
                self._advance(0)
        is_early = self.remaining and self.feed.source.is_live
        if not (self.reading or self.has_ended or is_early):
            self.reading = asyncio.create_task(self.lane.read())

    def next_times(self, count: int) -> NDArray[np.int64]:
        """Running maxima, so that sorting by them keeps the lane's own order."""
        if self._times is None:
            self._times = np.array(
                self.chunk.ranks or self.chunk.times or [0] * len(self.chunk.values), np.int64
            )
        return np.maximum.accumulate(self._times[self._taken : self._taken + count])

    def offset_of(self, ahead: int) -> int:
        """That of the record so far ahead in the chunk; with none left, where the next read starts."""
        return self.chunk.offsets[self._taken + ahead] if self.remaining else self.position

    def pop(self, count: int) -> slice:
        rows = slice(self._taken, self._taken + count)
        self._advance(count)
        return rows

    def _advance(self, count: int) -> None:
        self._taken += count
        if not self.remaining:
            self.position = self.chunk.end
        elif count:
            self.position = self.chunk.offsets[self._taken]


class Merge:
    def __init__(self, lanes: Iterable[tuple[FlowInput, SourcePartition]]) -> None:
        self.buffers = [Buffer(feed, lane) for feed, lane in lanes]

    @property
    def positions(self) -> dict[PartitionName, int]:
        return {buffer.name: buffer.position for buffer in self.buffers}

    @property
    def lag(self) -> int:
        return sum(buffer.remaining + buffer.backlog for buffer in self.buffers)

    @property
    def has_ended(self) -> bool:
        return all(buffer.has_ended for buffer in self.buffers)

    def by_time(self, limit: int) -> Order:
        """The next records, as far as no lane's unread backlog could come before them. Maybe none."""
        filled = []
        is_held_up = False
        for number, buffer in enumerate(self.buffers):
            buffer.refill()
            if buffer.remaining:
                filled.append(number)
            elif buffer.backlog:
                is_held_up = True
        if is_held_up or not filled:
            return np.empty(0, np.uint16)
        if len(filled) == 1:
            return np.full(min(limit, self.buffers[filled[0]].remaining), filled[0], np.uint16)
        times = [self.buffers[number].next_times(limit) for number in filled]
        lanes = np.repeat(np.array(filled, np.uint16), [len(lane_times) for lane_times in times])
        order = lanes[np.argsort(np.concatenate(times), kind="stable")][:limit]
        for number in filled:
            if (buffer := self.buffers[number]).backlog:
                places = np.flatnonzero(order == number)
                if len(places) == buffer.remaining:
                    order = order[: places[-1] + 1]
        return order

    def by_log(self, logged: Order) -> Order:
        """As much of a logged order as has been read. Maybe none."""
        for number, buffer in enumerate(self.buffers):
            buffer.refill()
            places = np.flatnonzero(logged == number)
            if len(places) > buffer.remaining:
                logged = logged[: places[buffer.remaining]]
        return logged

    def pop(self, order: Order) -> list[Slice]:
        counts = np.bincount(order).tolist() if len(self.buffers) > 1 else [len(order)]
        return [
            Slice(number, buffer.feed, buffer.chunk, buffer.pop(count))
            for number, (buffer, count) in enumerate(zip(self.buffers, counts, strict=False))
            if count
        ]

    async def wait(self, seconds: float, others: Sequence[asyncio.Future[Any]] = ()) -> None:
        """Until a lane that had run out has more, one of `others` is done, or the time has passed."""
        reads = [buffer.reading for buffer in self.buffers if buffer.reading and not buffer.remaining]
        await asyncio.wait([*reads, *others], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        await cancel_all([buffer.reading for buffer in self.buffers if buffer.reading])
