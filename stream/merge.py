"""Puts the messages of a task's partitions into one order: by time when reading, by the log when recovering."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.batch import Batch, Ledger, Rejection
from streamcell.stream.checkpoint import PartitionName
from streamcell.stream.contracts import Chunk, SourcePartition
from streamcell.stream.fields import Fields
from streamcell.stream.intake import Decoded, Intake
from streamcell.stream.quality import GOOD
from streamcell.stream.threads import cancel_all

Order = NDArray[np.uint16]
"""For each message in turn, the number of its partition."""


class Taken(NamedTuple):
    batch: Batch
    """Samples with their labels, or queries. It may be the chunk's own, so nothing may change it."""
    rejections: list[Rejection]
    label_rejections: list[Rejection]
    seconds: float
    """What decoding them took."""


class Buffer:
    """One partition's chunk in hand, and the read of the next. That bounds what it holds in memory."""

    def __init__(self, intake: Intake, partition: SourcePartition) -> None:
        self.intake, self.feed = intake, intake.feed
        self.partition = partition
        self.name: PartitionName = (self.feed.name, partition.name)
        self.position = partition.start
        # Until its first read, a partition that can have a backlog is taken to have one.
        self.chunk = Chunk("", (), [], partition.start, backlog=int(self.feed.source.can_replay))
        self.decoded = intake.empty(self.chunk)
        self.remaining = 0
        self.arrived = time.monotonic()
        self.has_ended = False
        self.reading: asyncio.Task[Decoded | None] | None = None
        self._is_live = self.feed.source.is_live
        self._taken = 0
        self._ranks: NDArray[np.int64] | None = None

    @property
    def backlog(self) -> int:
        return 0 if self.has_ended else self.chunk.backlog

    def refill(self) -> None:
        if self.reading and self.reading.done() and not self.remaining:
            decoded, self.reading = self.reading.result(), None
            if decoded is None:
                self.has_ended = True
            else:
                self.decoded, self.chunk, self.remaining = decoded, decoded.chunk, len(decoded.chunk.values)
                self._taken, self._ranks, self.arrived = 0, None, time.monotonic()
                self._advance(0)
        is_early = self.remaining and self._is_live
        if not (self.reading or self.has_ended or is_early):
            self.reading = asyncio.create_task(self._read())

    def next_ranks(self, count: int) -> NDArray[np.int64]:
        """Running maxima, so that sorting by them keeps the partition's own order."""
        if self._ranks is None:
            self._ranks = self.intake.ranks(self.decoded)
        return np.maximum.accumulate(self._ranks[self._taken : self._taken + count])

    def offset_of(self, ahead: int) -> int:
        """That of the message so far ahead in the chunk; with none left, where the next read starts."""
        return self.chunk.offsets[self._taken + ahead] if self.remaining else self.position

    def pop(self, count: int) -> slice:
        messages = slice(self._taken, self._taken + count)
        self._advance(count)
        return messages

    async def _read(self) -> Decoded | None:
        chunk = await self.partition.read()
        return None if chunk is None else await self.intake.decode(chunk)

    def _advance(self, count: int) -> None:
        self._taken += count
        self.remaining -= count
        if not self.remaining:
            self.position = self.chunk.end
        elif count:
            self.position = self.chunk.offsets[self._taken]


class Merge:
    def __init__(self, partitions: Iterable[tuple[Intake, SourcePartition]]) -> None:
        self.buffers = [Buffer(intake, partition) for intake, partition in partitions]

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
        """The next messages, as far as no partition's unread backlog could come before them. Maybe none."""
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
        ranks = [self.buffers[number].next_ranks(limit) for number in filled]
        numbers = np.repeat(np.array(filled, np.uint16), list(map(len, ranks)))
        order = numbers[np.argsort(np.concatenate(ranks), kind="stable")][:limit]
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

    def split_at_queries(self, order: Order) -> list[Order]:
        is_query = np.array([buffer.feed.role == "queries" for buffer in self.buffers])[order]
        return np.split(order, np.flatnonzero(is_query[1:] != is_query[:-1]) + 1)

    def pop(self, order: Order) -> Taken:
        """The records of these messages, which are queries only or none."""
        counts = np.bincount(order).tolist() if len(self.buffers) > 1 else [len(order)]
        numbers = [number for number, count in enumerate(counts) if count]
        batches: tuple[list[Batch], list[Batch]] = ([], [])
        rejected: tuple[list[Rejection], list[Rejection]] = ([], [])
        seconds = 0.0
        for number in numbers:
            buffer = self.buffers[number]
            messages = buffer.pop(counts[number])
            batch, rejections = buffer.decoded.part(messages)
            seconds += buffer.decoded.seconds * counts[number] / len(buffer.chunk.values)
            if len(numbers) > 1:
                places, batch = np.flatnonzero(order == number), batch.copy()
                batch.places = places[batch.places - messages.start]
                rejections = [
                    r._replace(place=int(places[int(r.place) - messages.start])) for r in rejections
                ]
            batches[buffer.feed.role == "labels"].append(batch)
            rejected[buffer.feed.role == "labels"].extend(rejections)
        samples, labels = batches
        batch = _interleaved(samples) if samples else buffer.intake.empty(buffer.chunk).batch
        if labels:
            batch.labels = _interleaved(labels)
            batch.labels_due = np.searchsorted(batch.places, batch.labels.places)
        return Taken(batch, *rejected, seconds)

    async def wait(self, seconds: float, others: Sequence[asyncio.Future[Any]] = ()) -> None:
        """Until a partition that had run out has more, one of `others` is done, or the time has passed."""
        reads = [buffer.reading for buffer in self.buffers if buffer.reading and not buffer.remaining]
        await asyncio.wait([*reads, *others], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        await cancel_all([buffer.reading for buffer in self.buffers if buffer.reading])


def _interleaved(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    ledger: Ledger = batches[0].ledger
    joined = Batch(
        Fields.joined([batch.fields for batch in batches]),
        list(chain.from_iterable(batch.keys for batch in batches)),
        list(chain.from_iterable(batch.message_keys for batch in batches)),
        np.concatenate([batch.places for batch in batches]),
        ledger,
    )
    for name in dict.fromkeys(chain.from_iterable(batch.qualities for batch in batches)):
        parts = [batch.qualities.get(name, np.full(len(batch), GOOD)) for batch in batches]
        joined.qualities[name] = np.concatenate(parts)
    return joined.select(np.argsort(joined.places, kind="stable").tolist())
